"""Atomic outputs that may be terabytes large, so that a killed run must not leave its hidden part on the disk."""

import fcntl
import glob
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from megatron_lite.errors import warn
from megatron_lite.files import atomic_file, check_output

# What a scheduler or a closed terminal sends. Unlike Ctrl-C, these end Python without running its `finally` blocks.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

_unfinished: set[Path] = set()
os.register_at_fork(after_in_child=_unfinished.clear)  # They are not a worker's to remove.


@contextmanager
def large_file(path: Path) -> Iterator[Path]:
    """An `atomic_file` whose part is removed on a stop signal, or else by the next run that writes `path`."""
    check_output(path)
    _remove_abandoned(path)
    with ExitStack() as until_renamed, atomic_file(path) as partial:
        until_renamed.enter_context(_removed_on_signal(partial))
        lock = until_renamed.enter_context(partial.open("wb"))
        with suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield partial


def _remove_abandoned(path: Path) -> None:
    """A part is abandoned if no process holds its lock."""
    for part in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        try:
            with part.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            part.unlink()
        except FileNotFoundError:
            pass
        except OSError:
            warn(f"{part} belongs to another run. Remove it if that run has ended")


@contextmanager
def _removed_on_signal(partial: Path) -> Iterator[None]:
    may_listen = threading.current_thread() is threading.main_thread()
    taken = [number for number in _STOP_SIGNALS if may_listen and signal.getsignal(number) == signal.SIG_DFL]
    _unfinished.add(partial)
    for number in taken:
        signal.signal(number, _remove_and_stop)
    try:
        yield
    finally:
        _unfinished.discard(partial)
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _remove_and_stop(number: int, frame: object) -> None:
    """Unwinding by an exception instead would wait for workers, which the same signal may have caught mid-message."""
    try:
        for partial in list(_unfinished):
            partial.unlink(missing_ok=True)
    finally:
        os._exit(128 + number)
