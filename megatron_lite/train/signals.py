"""Stopping on request: a signal asks for a save at the end of the step, and the run then exits with status 75."""

import os
import signal
from types import FrameType
from typing import Any, Self

from megatron_lite.errors import RunError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Stopped(RunError):
    """An unfinished run must not look like a finished one to whatever started it."""

    exit_status = os.EX_TEMPFAIL


class StopRequest:
    """Until `listen` there is nothing to save, so a signal ends the process as usual."""

    def __init__(self) -> None:
        self._signalled = False
        self._interrupted = False
        self._previous: dict[int, Any] = {}
        self._torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def listen(self) -> None:
        self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}

    @property
    def made(self) -> bool:
        """A rank outlives torchrun, which dies of SIGUSR1 or SIGKILL without a word; nobody could stop it later."""
        return self._signalled or (self._torchrun is not None and self._torchrun != os.getppid())

    def _note(self, number: int, _frame: FrameType | None) -> None:
        # Under torchrun one Ctrl-C can arrive twice, so only a lone process takes the second as "now".
        if number == signal.SIGINT and self._interrupted and self._torchrun is None:
            raise KeyboardInterrupt
        self._interrupted |= number == signal.SIGINT
        self._signalled = True
