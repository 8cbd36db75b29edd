"""What a project's output folder holds, and what a run did to it."""

import json

from tests.support.workflows import Project


def short(key: str) -> str:
    return key.removesuffix("/Baseline.baseline")


def ran(project: Project, *arguments, status: int = 0) -> set[str]:
    """Run the workflow, and give the realizations whose bodies were started. A baseline is just `Task`."""
    attempts = project.out / ".tapeflow/attempts"
    before = set(attempts.glob("*/*/*"))
    result = project("run", "-y", *arguments)
    assert result.status == status, result.out + result.err
    started = [path for path in set(attempts.glob("*/*/*")) - before if "\nstarted " in path.read_text()]
    return {short(str(path.parent.relative_to(attempts))) for path in started}


def _rows(project: Project, arguments) -> dict[str, dict]:
    result = project("status", "--json", *arguments)
    assert result.status == 0, result.err
    return {short(f"{row['task']}/{row['realization']}"): row for row in json.loads(result.out)}


def states(project: Project, *arguments) -> dict[str, str]:
    return {key: row["state"] for key, row in _rows(project, arguments).items()}


def reasons(project: Project, key: str, *arguments) -> list[str]:
    return _rows(project, arguments)[key]["reasons"]


def output(project: Project, key: str, name: str = "out"):
    return project.out / (key if "/" in key else f"{key}/Baseline.baseline") / name


def snapshot(folder) -> dict:
    """Every path under a folder, with the bytes of the files."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
