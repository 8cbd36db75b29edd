"""One run at a time in a checkpoint folder. Two would replace and remove each other's saves."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from megatron_lite.errors import UserError, warn

# The lock is the kernel's, so it ends with its process however that ends. The text only names the holder.
LOCK = ".training.lock"
# A run that was just stopped may still be saving.
PATIENCE_SECONDS = 120


@contextmanager
def exclusive_use(root: Path) -> Iterator[None]:
    path = root / LOCK
    file = _acquire(path)
    if file is None:
        yield
        return
    with file:
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def _acquire(path: Path) -> TextIO | None:
    """None where no lock can be had."""
    deadline, said = time.monotonic() + PATIENCE_SECONDS, False
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("a+", errors="replace")
        except OSError:
            # A finished run needs no writing, and any other is told of the folder before its first step.
            return None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed this file since it was opened.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                _sign(file)
                return file
        except FileNotFoundError:
            pass
        except BlockingIOError:
            file.seek(0)
            busy = f"another run ({file.read(200) or 'just starting'}) saves in {path.parent}"
            if time.monotonic() >= deadline:
                file.close()
                raise UserError(f"{busy}. Stop it, or give this run its own folder.") from None
            if not said:
                warn(f"{busy}. Waiting up to {PATIENCE_SECONDS} seconds for it to end")
                said = True
            time.sleep(0.2)
        except OSError as error:
            file.close()
            warn(f"cannot lock {path} ({error.strerror}), so nothing keeps a second run out of that folder")
            return None
        file.close()


def _sign(file: TextIO) -> None:
    # Past the buffer, so that a full disk is not met again on closing.
    with suppress(OSError):
        os.ftruncate(file.fileno(), 0)
        os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
