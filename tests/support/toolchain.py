"""Run `megatron-lite` inside the test's process, which saves importing torch again."""

import contextlib
import io
from typing import NamedTuple

from megatron_lite.cli.main import main


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str


def megatron_lite(*arguments, status=0):
    stdout, stderr = io.StringIO(), io.StringIO()
    found = 0
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            found = stop.code or 0
    assert found == status, f"exit status {found}\n{stdout.getvalue()}\n{stderr.getvalue()}"
    return Result(found, stdout.getvalue(), stderr.getvalue())
