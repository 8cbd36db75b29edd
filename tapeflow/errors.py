"""Mistakes that are shown as a message rather than a traceback, and the places in a file that they point at."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from itertools import islice

from msgspec import Struct

_EXCERPT_WIDTH = 110
_CHOICES_SHOWN = 12
_PROBLEMS_SHOWN = 30
_CANDIDATES = 2000
_ENDLESS_WORD = re.compile(r"(?<!\S)(\S{500})\S{100,}")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Source(Struct, frozen=True, eq=False):
    """A text that was parsed."""

    name: str  # as messages show it: a path, or `--set`
    text: str
    folder: str  # absolute; what relative paths in the text start from

    def __repr__(self) -> str:
        return f"Source({self.name!r})"


class Span(Struct, frozen=True, gc=False):
    """A stretch of a source. `str(span)` is `file:line:column`."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """The span's first line, cut to a terminal's width, with carets beneath."""
        text = self.source.text
        first = max(self.start - self.column + 1, self.start - _EXCERPT_WIDTH * 3 // 4)
        shown = text[first : first + _EXCERPT_WIDTH].partition("\n")[0].replace("\t", " ")
        before = printable(shown[: self.start - first])
        marked = printable(shown[self.start - first : self.end - first])
        number = str(self.line)
        return f"  {number} | {printable(shown)}\n  {' ' * len(number)} | {' ' * len(before)}{'^' * (len(marked) or 1)}"


class TapeflowError(Exception):
    """A mistake in a workflow, its inputs or the command line: what is wrong, where, and how to fix it."""

    exit_status = 2

    def __init__(self, message: str, span: Span | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.span = span
        self.hint = hint

    def __str__(self) -> str:
        return self.render()

    def render(self, severity: str = "error") -> str:
        lines = [printable(f"{self.span}: " if self.span else "") + f"{severity}: {printable(self.message)}"]
        if self.span:
            lines.append(self.span.excerpt())
        if self.hint:
            lines.append(f"  hint: {printable(self.hint)}")
        return _ENDLESS_WORD.sub(r"\1...", "\n".join(lines))


class RunError(TapeflowError):
    """The workflow was fine, but the work failed: a full disk, a package that does not build."""

    exit_status = 1


class Problems(TapeflowError):
    """Several mistakes that were found in one pass."""

    def __init__(self, errors: Sequence[TapeflowError]) -> None:
        super().__init__(errors[0].message, errors[0].span, errors[0].hint)
        self.errors = list(errors)

    def render(self, severity: str = "error") -> str:
        rest = len(self.errors) - _PROBLEMS_SHOWN
        more = [f"... and {rest:,} more"] if rest > 0 else []
        return "\n".join([error.render(severity) for error in self.errors[:_PROBLEMS_SHOWN]] + more)


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal. Tabs and line breaks stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def closest(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """The known name that `name` is most likely a slip for."""
    import difflib

    by_lowercase = {candidate.lower(): candidate for candidate in islice(known, _CANDIDATES)}
    matches = difflib.get_close_matches(name.lower()[:300], by_lowercase, n=1, cutoff=likeness)
    return by_lowercase[matches[0]] if matches else None


def suggest(name: str, known: Iterable[str], listing: bool = True) -> str | None:
    """A hint that offers the closest known name, or else lists them."""
    names = list(known)
    if match := closest(name, names):
        return f"Did you mean '{match}'?"
    return f"Choose from: {abridged(names)}." if names and listing else None


def abridged(names: Sequence[str]) -> str:
    """A list for a message, however many names there are."""
    rest = len(names) - _CHOICES_SHOWN
    return ", ".join(names[:_CHOICES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def short_path(path: str) -> str:
    """A path for a message: relative where it lies under the current folder."""
    return path.removeprefix(os.getcwd() + os.sep)


def warn(message: str, span: Span | None = None, hint: str | None = None) -> None:
    print(TapeflowError(message, span, hint).render("warning"), file=sys.stderr, flush=True)
