"""Finding a value in a record, under its key as people really write it."""

import math
import re
from collections.abc import Sequence
from typing import Any

MISSING: Any = object()

_KEYS_TO_LIST = 20


class BadRecord(Exception):
    """What is wrong with one record, and the fix. The reader adds the file and the line."""


def find(record: Any, key: str) -> Any:
    """The value, or MISSING. Case and outer spaces count only to tell keys apart; `a.b` looks inside `a`."""
    if not isinstance(record, dict):
        return MISSING
    if key in record:
        return record[key]
    alike = [name for name in record if name.strip().lower() == key.lower()]
    if len(alike) > 1:
        raise BadRecord(f"the key '{key}' could be any of {', '.join(map(repr, alike))}. Spell it exactly")
    if alike:
        return record[alike[0]]
    outer, _, inner = key.partition(".")
    return find(find(record, outer), inner) if inner else MISSING


def first_key(record: dict[str, Any], keys: Sequence[str]) -> str | None:
    return next((key for key in keys if find(record, key) is not MISSING), None)


def no_such_key(record: dict[str, Any], wanted: str, fix: str) -> BadRecord:
    keys = []
    for name, value in record.items():
        keys += [f"{name}.{inner}" for inner in value] if isinstance(value, dict) else [name]
    listed = ", ".join(repr(key[:40]) for key in keys[:_KEYS_TO_LIST]) + ", ..." * (len(keys) > _KEYS_TO_LIST)
    return BadRecord(f"the record has no {wanted}. Its keys are: {listed or 'none'}. {fix}")


def text_at(record: dict[str, Any], key: str) -> str:
    """A null is an empty text."""
    if type(value := record.get(key)) is str:
        return value
    value = find(record, key)
    if value is MISSING:
        raise no_such_key(record, f"key '{key}'", "Name the one that holds the text")
    if value is not None and not isinstance(value, str):
        raise BadRecord(f"'{key}' holds {repr(value)[:40]}, which is not text. Name the key that holds the text")
    return value or ""


def number_at(record: dict[str, Any], key: str) -> float:
    value = written = find(record, key)
    # A decimal comma, unless it might separate thousands.
    if isinstance(value, str) and not re.fullmatch(r"\s*[1-9]\d{0,2},\d{3}\s*", value):
        value = value.replace(",", ".")
    try:
        if not isinstance(value, bool) and not math.isnan(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRecord(f"'{key}' holds {repr(written)[:40]}, which is not clearly a number. Write it like 1234.5")
