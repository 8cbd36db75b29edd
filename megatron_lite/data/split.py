"""Megatron's `--split`: which documents of a corpus are for training, validation and test."""

import math
from typing import Literal

from megatron_lite.errors import UserError

Part = Literal["train", "validation", "test", "all"]

_PARTS = ("train", "validation", "test")


def _shares(split: str) -> list[float]:
    try:
        shares = [float(share) for share in split.replace("/", ",").split(",")]
    except ValueError:
        shares = []
    if not (0 < len(shares) <= len(_PARTS) and min(shares) >= 0 and 0 < sum(shares) < math.inf):
        raise UserError(f"the split '{split}' is not up to three shares. Write it like 969,30,1.")
    return [share / sum(shares) for share in [*shares, 0, 0][: len(_PARTS)]]


def has_share(split: str, part: Part) -> bool:
    return part == "all" or _shares(split)[_PARTS.index(part)] > 0


def split_bounds(split: str, count: int) -> list[int]:
    """The four boundaries among `count` documents. Training absorbs the rounding error."""
    _, validation, test = (round(share * count) for share in _shares(split))
    return [0, max(0, count - validation - test), count - test, count]


def part_range(split: str | None, part: Part, count: int) -> tuple[int, int]:
    """With no split, everything is for training."""
    if part == "all":
        return 0, count
    bounds, number = split_bounds(split or "1", count), _PARTS.index(part)
    return bounds[number], bounds[number + 1]
