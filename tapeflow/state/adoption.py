"""Reading the folders that ducttape wrote.

ducttape records nothing to compare with, so what it finished is taken to match the workflow as it is now. Where its
copy of the script shows otherwise, the result is still kept, with a note. Two things do make it stale: a link that
shows another baseline, and an input that has been made again since.
"""

import os
import re
from contextlib import suppress

import msgspec

from tapeflow.files import list_names, read_bytes
from tapeflow.state.fingerprint import Known, restated
from tapeflow.state.paths import EXIT_CODE_FILE, SCRIPT_FILE, STDERR_FILE, STDOUT_FILE
from tapeflow.state.record import Fingerprint
from tapeflow.state.staleness import UNRECORDED, Assessment
from tapeflow.workflow.graph import Node

ADOPTED = "adopted from ducttape"

_TOKEN_PREFIX = "ducttape-"
_EXPORT = re.compile(r'^export (\w+)="(.*)"$', re.MULTILINE)


def exit_code(folder: str) -> str | None:
    content = read_bytes(f"{folder}/{EXIT_CODE_FILE}")
    return None if content is None else content.decode(errors="replace").strip()


def has_finished(folder: str) -> bool:
    """ducttape's own test, but for the outputs and the mark of invalidation."""
    return exit_code(folder) == "0" and all(os.path.exists(f"{folder}/{log}") for log in (STDOUT_FILE, STDERR_FILE))


def token_and_end(folder: str) -> tuple[str, float]:
    """A token that every process agrees on, and when the task ended."""
    status = os.stat(f"{folder}/{EXIT_CODE_FILE}")
    return f"{_TOKEN_PREFIX}{status.st_mtime_ns}", status.st_mtime


def as_ducttape_ran(current: Fingerprint, node: Node, known: Known, aliases: list[dict[str, str]]) -> Fingerprint:
    """The best guess at the fingerprint of a finished folder. `aliases` are the branches that links to it spell."""

    def as_it_was(name: str, parent: Assessment, output: str, identity: str) -> str:
        record = parent.record
        if not record or not record.lineage.startswith(_TOKEN_PREFIX) or output not in record.outputs:
            return UNRECORDED
        return identity if identity.startswith("lineage:") else record.outputs[output].identity

    branches = dict(node.branches)
    for alias in aliases:
        branches |= {point: branch for point, branch in alias.items() if branch != node.branches.get(point, branch)}
    return msgspec.structs.replace(restated(current, node, known, as_it_was), branches=branches)


def find_aliases(task_folder: str, delimiter: str) -> dict[str, list[dict[str, str]]]:
    """For each folder of a task, the branches that the links to it spell out."""
    found: dict[str, list[dict[str, str]]] = {}
    for name in list_names(task_folder):
        with suppress(OSError):  # not a link
            target = os.readlink(f"{task_folder}/{name}")
            found.setdefault(target, []).append(dict(term.partition(".")[::2] for term in name.split(delimiter)))
    return found


def discrepancies(folder: str, node: Node, untracked: frozenset[str]) -> list[str]:
    """Where ducttape's copy of the script differs from the workflow."""
    content = read_bytes(f"{folder}/{SCRIPT_FILE}")
    if content is None:
        return []
    script = content.decode(errors="replace")
    exported = dict(reversed(_EXPORT.findall(script)))  # the first counts: the body may export the name too
    found = [
        f"ducttape ran it with {name}={exported[name]}, not {value}"
        for name, value in node.params.items()
        if name in exported and name not in untracked and "\n" not in value
        if sorted(exported[name].split()) != sorted(value.split())  # its globs come in another order
    ]
    if " ".join(node.task.body.split()) not in " ".join(script.split()):
        found.append("ducttape ran it with another body")
    return found
