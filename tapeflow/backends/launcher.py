"""The first process of an attempt, which waits at a gate until the attempt is claimed and its folder is ready.

It is started before the claim, so that the claim can name it. If the engine dies in between, the gate closes and the
process exits. So "the launcher is dead" always means that nothing of the attempt will start any more.
"""

import os
import resource
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

_SCRIPTS = os.path.dirname(__file__)
# Python ignores the first two, and a shell makes its background commands ignore the others.
_DEFAULT_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT)
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def script_path(name: str) -> str:
    return f"{_SCRIPTS}/{name}"


class Launcher:
    """Runs `command` in a session of its own, which neither Ctrl-C nor a lost login reaches."""

    def __init__(self, command: Sequence[str], environment: Mapping[bytes, bytes], leases: Sequence[int] = ()) -> None:
        self._gate, far_end = socket.socketpair()
        files = [
            (os.POSIX_SPAWN_DUP2, far_end.fileno(), 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        with far_end:
            _set_inheritable(leases, True)
            try:
                self.pid = os.posix_spawn(
                    command[0], list(command), environment, file_actions=files, setsid=True, setsigdef=_DEFAULT_SIGNALS
                )
            finally:
                _set_inheritable(leases, False)

    def fileno(self) -> int:
        """Becomes readable when the process exits."""
        return self._gate.fileno()

    def open_gate(self) -> None:
        with suppress(ConnectionError):  # somebody has killed it, which the journal will show
            self._gate.send(b"\n")

    def wait(self) -> int:
        """Close the gate and wait for the exit. Gives the peak memory of its largest process in bytes, or 0."""
        self._gate.close()
        try:
            peak = os.wait4(self.pid, 0)[2].ru_maxrss
        except ChildProcessError:  # our caller ignores SIGCHLD
            return 0
        # A child's figure starts at its parent's, so only a higher one is its own.
        return peak * _RSS_UNIT if peak > _own_peak() else 0

    def abandon(self) -> None:
        """Let it run on by itself."""
        self._gate.close()


def _own_peak() -> int:
    """In the unit of ru_maxrss, which would also count whatever started this process, such as a notebook."""
    with suppress(OSError, IndexError), open("/proc/self/status", "rb") as status:
        return int(status.read().partition(b"VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _set_inheritable(descriptors: Sequence[int], inheritable: bool) -> None:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, inheritable)
