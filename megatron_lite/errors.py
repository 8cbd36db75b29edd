"""The errors that are shown as a message rather than a traceback."""

import difflib
import sys
from collections.abc import Iterable

_CHOICES_SHOWN = 30


class UserError(Exception):
    """A mistake in flags, a recipe or an input file. The message says what, where and how to fix it."""

    exit_status = 2


class RunError(UserError):
    """The input was fine, but the work failed: a full disk, a diverged run, a failed check."""

    exit_status = 1


def from_os_error(error: OSError) -> UserError:
    """A wrong path is the user's to fix; anything else, such as a full disk, is failed work."""
    wrong_path = FileNotFoundError | FileExistsError | IsADirectoryError | NotADirectoryError | PermissionError
    where = f"{error.filename}: " if error.filename else ""
    return (UserError if isinstance(error, wrong_path) else RunError)(f"{where}{error.strerror or error}")


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or else lists them."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean '{close[0]}'?"
    more = f" and {len(names) - _CHOICES_SHOWN} more" if len(names) > _CHOICES_SHOWN else ""
    return f"Choose from: {', '.join(names[:_CHOICES_SHOWN])}{more}." if names else "There is nothing to choose from."


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)
