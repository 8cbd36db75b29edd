"""The errors that are shown as a message rather than a traceback."""

import difflib
import sys
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in flags, a recipe or an input file. The message says what, where and how to fix it."""

    exit_status = 2


class RunError(UserError):
    """The input was fine, but the work failed: a full disk, a diverged run, a failed check."""

    exit_status = 1


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or else lists them."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There is nothing to choose from."


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)
