"""Writing files so that no reader sees half of one, and reading text as editors save it."""

import codecs
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from megatron_lite.errors import UserError

SMALL_TEXT_LIMIT = 64 * 2**20

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_output(path: Path) -> None:
    """A Path reads s3://bucket as a local folder named `s3:`, and a rename would replace a pipe or a device."""
    if re.match(r"\w+:/", str(path)):
        raise UserError(f"the output {str(path).replace(':/', '://', 1)} is a URL. Write a local file and upload it.")
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name the file to write.")
    if (path.exists() and not path.is_file()) or path.parent == Path("/dev"):
        raise UserError(f"{path} is a pipe or a device. Name a file to write.")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Give a temporary name beside `path`; what is written there becomes `path` if the block succeeds."""
    check_output(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_file(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def detect_encoding(head: bytes) -> str:
    """The codec for a text file that begins with these bytes. It drops a byte order mark."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    if len(head) >= 2 and (head[0] == 0) != (head[1] == 0):
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def read_text(path: Path) -> str:
    """A small file that a person wrote, such as a recipe or a mix file, with plain line ends."""
    try:
        with path.open("rb") as file:
            content = file.read(SMALL_TEXT_LIMIT + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > SMALL_TEXT_LIMIT:
        raise UserError(f"{path} is larger than {SMALL_TEXT_LIMIT // 2**20} MiB. Is it the file that you meant?")
    try:
        text = content.decode(detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: the text is not valid {error.encoding.upper()}. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _Versioned(msgspec.Struct):
    version: int


def format_version(content: bytes | str) -> int:
    """Of one of our JSON files. It is read alone, since the rest of a newer file may not decode."""
    return msgspec.json.decode(content, type=_Versioned).version
