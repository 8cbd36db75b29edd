"""Writing files so that no reader sees half of one, and removing them without following a link."""

import contextlib
import os
import stat

_CHUNK = 1 << 16


def read_bytes(path: str) -> bytes | None:
    """A whole file, or None if there is none. Twice as fast as `open` for the small files read once per realization."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        chunks = [os.read(descriptor, _CHUNK)]
        while len(chunks[-1]) == _CHUNK:
            chunks.append(os.read(descriptor, _CHUNK))
        return b"".join(chunks)
    finally:
        os.close(descriptor)


def write_file(path: str, content: bytes | str, durable: bool = False) -> None:
    """Write in place. With `durable`, wait until the content has reached the disk."""
    try:
        with open(path, "wb") as file:
            file.write(os.fsencode(content))
            if durable:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        error.filename = path  # a full disk does not say which
        raise


def write_atomically(path: str, content: bytes | str, durable: bool = False) -> None:
    """Replace `path` in one step."""
    folder, name = os.path.split(path)
    partial = os.path.join(folder, f".{name}.{new_token()}.partial")
    try:
        write_file(partial, content, durable)
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def new_token() -> str:
    """A name that no other process will pick."""
    return os.urandom(8).hex()


def list_names(folder: str) -> list[str]:
    """What a folder holds; nothing if there is no such folder."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove(path: str) -> None:
    """Remove a file, a link or a whole folder, if it is there. What a link points to is never touched."""
    try:
        mode = os.lstat(path).st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISDIR(mode):
        os.unlink(path)
        return
    if mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(path, mode | stat.S_IRWXU)  # tools such as Go leave read-only folders
    for name in os.listdir(path):
        remove(os.path.join(path, name))
    os.rmdir(path)


def disk_usage(path: str) -> int:
    """The bytes that `remove` would free."""
    status = os.lstat(path)
    if not stat.S_ISDIR(status.st_mode):
        return status.st_size
    return sum(disk_usage(os.path.join(path, name)) for name in os.listdir(path))
