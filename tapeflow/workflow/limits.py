"""How large a workflow may grow, and the refusal past that."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tapeflow.errors import Span, TapeflowError, abridged

MAX_REALIZATIONS = 1_000_000
MAX_GATHERED = 20_000_000  # the values that globs hand to realizations, all told
MAX_SEQUENCE_BRANCHES = 2_000_000  # in all of a workflow's sequences
MAX_CHAIN = 5_000  # tasks or globals, each of which refers to the next
_FRAMES_PER_LINK = 12


def check_count(widths: Mapping[str, int], span: Span) -> None:
    """Refuse the cross product of branch points with this many branches each, if it is too large."""
    if math.prod(widths.values()) > MAX_REALIZATIONS:
        raise too_many(f"{MAX_REALIZATIONS:,} realizations", widths, span)


def too_many(limit: str, widths: Mapping[str, int], span: Span) -> TapeflowError:
    widest = sorted((point for point in widths if widths[point] > 1), key=lambda point: (-widths[point], point))
    blamed = abridged([f"{point} ({widths[point]:,} branches)" for point in widest])
    hint = "Select fewer of their branches in a plan. A glob gathers them all, unless tapeflow_globs=plan is set."
    return TapeflowError(f"this selects more than the limit of {limit}, because of {blamed}", span, hint)


@contextmanager
def long_chains() -> Iterator[None]:
    """Room to follow references by recursion. Calls between Python functions take up none of the C stack."""
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(usual + MAX_CHAIN * _FRAMES_PER_LINK)
    try:
        yield
    except RecursionError:
        raise TapeflowError(f"tasks or globals refer to one another in a chain longer than {MAX_CHAIN:,}") from None
    finally:
        sys.setrecursionlimit(usual)
