"""Amounts as people write them: `2.5B tokens`, `1000 steps`, `1 epoch`, `2xC`, `10%`."""

import re
from fractions import Fraction
from typing import Literal, NamedTuple

Unit = Literal["steps", "samples", "tokens", "epochs", "xC", "%"]

CHINCHILLA_TOKENS_PER_PARAMETER = 20
DURATION_EXAMPLES = "'1000 steps', '512 samples', '2.5B tokens', '1 epoch', '2xC' or '10%'"

_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_NUMBER = r"(?P<number>\d[\d_]{0,30}(?:\.\d{1,30})?(?:e[+-]?\d{1,2})?)\s*(?P<multiple>[kmbt]?)"
_UNITS: dict[str, Unit] = {
    "step": "steps",
    "sample": "samples",
    "token": "tokens",
    "epoch": "epochs",
    "ep": "epochs",
    "xc": "xC",
    "c": "xC",
    "%": "%",
}
_COUNT = re.compile(_NUMBER)
_DURATION = re.compile(rf"{_NUMBER}\s*(?P<unit>{'|'.join(_UNITS)})s?")


class Duration(NamedTuple):
    amount: Fraction
    unit: Unit


def _amount(match: re.Match[str]) -> Fraction:
    return Fraction(match["number"].replace("_", "")) * _MULTIPLES[match["multiple"]]


def parse_duration(text: str) -> Duration:
    """Raises ValueError. A bare number is refused: steps taken for samples have spoilt real runs."""
    match = _DURATION.fullmatch(text.strip().lower())
    if not match:
        raise ValueError(f"'{text}' is not a number with a unit. Write it like {DURATION_EXAMPLES}")
    duration = Duration(_amount(match), _UNITS[match["unit"]])
    if duration.unit == "steps" and duration.amount.denominator != 1:
        raise ValueError(f"'{text}' is not a whole number of steps")
    return duration


def parse_count(count: int | str) -> int:
    """A whole number, which may be written like `3.8T`. Raises ValueError."""
    if isinstance(count, int):
        return count
    match = _COUNT.fullmatch(count.strip().lower())
    if not match:
        raise ValueError(f"'{count}' is not a count. Write it like 250000, '190M' or '3.8T'")
    return round(_amount(match))


def format_count(count: float) -> str:
    for suffix, size in reversed(_MULTIPLES.items()):
        if suffix and count >= size:
            return f"{count / size:.4g}{suffix.upper()}"
    return f"{count:.0f}"
