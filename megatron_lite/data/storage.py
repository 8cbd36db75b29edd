"""Finding files and reading byte ranges of them, on a local disk or behind an fsspec URL."""

import glob
import hashlib
import io
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from megatron_lite.data.cache import Cache
from megatron_lite.errors import RunError, UserError

T = TypeVar("T")
Range = tuple[int, int]  # Offset and length.

BLOCK_BYTES = 128 * 2**10
# Seconds before each new attempt. A run of weeks should outlast an outage of minutes.
RETRY_WAITS = (0.1, 0.5, 2, 5, 15, 30, 60, 120)
# A wrong address should be reported while the user is still watching.
_ATTEMPTS_WHILE_OPENING = 3
_FEWEST_ITEMS_TO_MAP = 2**18  # Each mapping holds a file open.
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class Blob(ABC):
    """A file that does not change while we read it. Safe to share between threads."""

    def __init__(self, path: str, size: int) -> None:
        self.path, self.size = path, size

    @abstractmethod
    def read(self, ranges: Iterable[Range]) -> bytes:
        """The bytes of the ranges, joined."""

    @abstractmethod
    def array(self, offset: int, dtype: str, count: int) -> np.ndarray:
        """A long stretch, which is mapped rather than read where that is possible."""

    def head(self, length: int) -> bytes:
        return self.read([(0, min(length, self.size))])

    def _changed(self) -> RunError:
        return RunError(f"{self.path} changed while it was being read. Put the first version back, or start again.")


class _LocalBlob(Blob):
    def read(self, ranges: Iterable[Range]) -> bytes:
        # Opened for each read, since a mix may have more files than a process may hold open.
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            if os.fstat(descriptor).st_size != self.size:
                raise self._changed()
            return b"".join([os.pread(descriptor, length, offset) for offset, length in ranges])
        finally:
            os.close(descriptor)

    def array(self, offset: int, dtype: str, count: int) -> np.ndarray:
        if count < _FEWEST_ITEMS_TO_MAP:
            return np.frombuffer(self.read([(offset, count * np.dtype(dtype).itemsize)]), dtype)
        return np.asarray(np.memmap(self.path, dtype, "r", offset, (count,)))


class _RemoteBlob(Blob):
    def __init__(self, url: str, cache: Cache) -> None:
        self._system, self._key = _file_system(url)
        self._cache = cache
        info = _retry(url, lambda: self._system.info(self._key), _ATTEMPTS_WHILE_OPENING)
        if info["type"] != "file":
            raise FileNotFoundError(url)
        if info["size"] is None:
            raise UserError(f"the server does not tell the size of {url}. Download the file and name the copy.")
        super().__init__(url, info["size"])
        marks = [info.get(mark) for mark in ("ETag", "etag", "generation", "LastModified", "mtime", "created")]
        self._version = hashlib.sha256(f"{url} {self.size} {next(filter(None, marks), '')}".encode()).hexdigest()

    def read(self, ranges: Iterable[Range]) -> bytes:
        parts = []
        for offset, length in ranges:
            first, skipped = divmod(offset, BLOCK_BYTES)
            blocks = range(first, (offset + length - 1) // BLOCK_BYTES + 1)
            parts.append(b"".join(map(self._block, blocks))[skipped : skipped + length])
        return b"".join(parts)

    def array(self, offset: int, dtype: str, count: int) -> np.ndarray:
        return np.frombuffer(self._fetch(offset, offset + count * np.dtype(dtype).itemsize) if count else b"", dtype)

    def _block(self, number: int) -> bytes:
        start = number * BLOCK_BYTES
        return self._cache.block(self._version, number, lambda: self._fetch(start, min(start + BLOCK_BYTES, self.size)))

    def _fetch(self, start: int, end: int) -> bytes:
        content: bytes = _retry(self.path, lambda: self._system.cat_file(self._key, start=start, end=end))
        if len(content) == self.size != end - start:
            raise UserError(f"the server of {self.path} ignores byte ranges. Download the file and name the copy.")
        if len(content) != end - start:
            raise self._changed()
        return content


class RemoteStream(io.RawIOBase):
    """A remote file that is read from end to end, with retries and no cache."""

    def __init__(self, url: str) -> None:
        system, key = _file_system(url)
        self._url, self._file = url, _retry(url, lambda: system.open(key, "rb"), _ATTEMPTS_WHILE_OPENING)
        self.size: int | None = getattr(self._file, "size", None)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return bool(self._file.seekable())

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        return int(_retry(self._url, lambda: self._file.readinto(buffer)))


def is_remote(path: str) -> bool:
    return "://" in path


def _file_system(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path within it."""
    import fsspec

    try:
        return fsspec.url_to_fs(url)
    except ImportError as error:
        extra = _EXTRAS.get(url.partition("://")[0])
        raise UserError(f"cannot read {url}: " + (f"install 'tapeflow[{extra}]'." if extra else f"{error}")) from None
    except ValueError as error:
        raise UserError(f"cannot read {url}: {error}. Check the part before '://'.") from None


def open_blob(path: str, cache: Cache) -> Blob | None:
    """None if there is no such file."""
    if not is_remote(path):
        return _LocalBlob(path, os.path.getsize(path)) if os.path.isfile(path) else None
    try:
        return _RemoteBlob(path, cache)
    except FileNotFoundError:
        return None


def find_files(pattern: str) -> list[str]:
    """The files that a path, folder or wildcard names, sorted. Hidden files are found only by their name."""
    if is_remote(pattern):
        return _retry(pattern, lambda: _find_remote(pattern), _ATTEMPTS_WHILE_OPENING)
    pattern = os.path.expanduser(pattern)
    found = set()
    for match in [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True):
        if not os.path.isdir(match):
            found.add(match)
        for folder, folders, names in os.walk(match, onerror=_raise_unless_file, followlinks=True):
            folders[:] = [name for name in folders if not name.startswith(".")]
            found.update(os.path.join(folder, name) for name in names if not name.startswith("."))
    return sorted(found)


def _raise_unless_file(error: OSError) -> None:
    if not isinstance(error, NotADirectoryError):
        raise error


def _find_remote(pattern: str) -> list[str]:
    system, key = _file_system(pattern)
    # The listing of a web address is the links on its page.
    if pattern.startswith(("http://", "https://")):
        return [pattern] if system.exists(key) else []
    found: set[str] = set()
    for match, info in system.glob(key, detail=True).items():
        inside = [match] if info["type"] == "file" else system.find(match)
        found.update(name for name in inside if "/." not in name.removeprefix(match))
    outer = pattern.partition("::")[2]
    return [system.unstrip_protocol(name) + (f"::{outer}" if outer else "") for name in sorted(found)]


def _retry(url: str, request: Callable[[], T], attempts: int | None = None) -> T:
    waits = iter(RETRY_WAITS[: attempts and attempts - 1])
    while True:
        try:
            return request()
        except (FileNotFoundError, UserError):
            raise
        except PermissionError as error:
            raise UserError(f"cannot read {url}: {error}. Check your credentials.") from None
        except ValueError as error:
            raise UserError(f"cannot read {url}: {error}") from None
        except Exception as error:  # Each storage client has its own family of errors.
            if (wait := next(waits, None)) is None:
                raise RunError(f"cannot read {url}, in several attempts: {error}") from None
            time.sleep(wait)
