"""Steering and watching workflows while they run, by files and conditions rather than by the clock."""

import json
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.workflows import Project

# For bodies: `await NAME` waits for a file in the project's folder, and `say WORDS` adds a line to its log.
_HELPERS = """
await() { until [[ -e FOLDER/$1 ]]; do sleep 0.02; done; }
say() { echo "$*" >>FOLDER/log; }
"""


def wait_until(condition: Callable[[], object], seconds: float = 180, pause: float = 0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return result


class LiveProject(Project):
    def __init__(self, folder: Path, text: str):
        super().__init__(folder, text)
        self._engines: list[subprocess.Popen] = []

    def log(self) -> list[str]:
        """What the bodies have said."""
        path = self.folder / "log"
        return path.read_text().splitlines() if path.exists() else []

    def hear(self, *lines: str) -> None:
        wait_until(lambda: set(lines) <= set(self.log()))

    def allow(self, name: str) -> None:
        (self.folder / name).touch()

    def engine(self, *arguments, **options) -> subprocess.Popen:
        """`tapeflow run` in the background; `said()` has its output."""
        with open(self.folder / "engines.log", "a") as log:
            self._engines.append(self.start("run", *arguments, stdout=log, stderr=log, **options))
        return self._engines[-1]

    def said(self) -> str:
        return (self.folder / "engines.log").read_text()

    def see(self, text: str) -> None:
        wait_until(lambda: text in self.said())

    def read(self, task: str, name: str = "out", realization: str = "Baseline.baseline") -> str:
        return (self.out / task / realization / name).read_text()

    def status(self) -> dict[str, dict]:
        """By task for a baseline, and otherwise by `Task/Realization`."""
        rows = json.loads(self("status", "--json").out)
        return {f"{row['task']}/{row['realization']}".removesuffix("/Baseline.baseline"): row for row in rows}

    def states(self) -> dict[str, str]:
        return {key: row["state"] for key, row in self.status().items()}

    def processes(self) -> list[psutil.Process]:
        """Those of the project's tasks."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd().startswith(f"{self.out}/"):
                    found.append(process)
        return found

    def end(self) -> None:
        for engine in self._engines:
            engine.kill()
            engine.wait()
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()


@pytest.fixture
def live(tmp_path, monkeypatch):
    """Makes a LiveProject from a workflow's text. Nothing of it outlives the test."""
    helpers = tmp_path / "helpers.sh"
    helpers.write_text(_HELPERS.replace("FOLDER", str(tmp_path)))
    monkeypatch.setenv("BASH_ENV", str(helpers))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    projects = []

    def make(text: str) -> LiveProject:
        projects.append(LiveProject(tmp_path, text))
        return projects[-1]

    yield make
    for project in projects:
        project.end()
