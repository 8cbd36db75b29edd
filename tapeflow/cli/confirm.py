"""Asking before a command changes what cannot be had again for free."""

import sys

from tapeflow.errors import TapeflowError


def confirm(question: str, yes: bool) -> None:
    """Return only if the user agrees, or has done so with -y."""
    if yes:
        return
    sys.stdout.flush()
    if not (sys.stdin and sys.stdin.isatty()):
        raise TapeflowError(f'there is no terminal on which to ask "{question}"', hint="Add -y to agree.")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise TapeflowError("not confirmed, so nothing was changed")
