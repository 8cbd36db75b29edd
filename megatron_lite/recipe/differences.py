"""The settings in which two recipes differ, defaults included."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec


class Difference(NamedTuple):
    key: str
    old: Any
    new: Any
    place: str = ""

    def __str__(self) -> str:
        return f"{self.key}{self.place}: {_shown(self.old)} -> {_shown(self.new)}"

    def is_under(self, *keys: str) -> bool:
        """Whether this is one of these dotted keys, or lies in one of these tables."""
        return any(self.key == key or self.key.startswith(f"{key}.") for key in keys)


def differences(old: object, new: object, key: str = "") -> list[Difference]:
    """Of two recipes, or two of their tables under `key`. Tables are compared key by key, and lists whole."""
    return list(_compare(_plain(old), _plain(new), key))


def _plain(value: object) -> Any:
    """A recipe that was stored has lists where a fresh one has tuples."""
    return msgspec.json.decode(msgspec.json.encode(value))


def _compare(old: Any, new: Any, key: str) -> Iterator[Difference]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _compare(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield Difference(key, old, new)


def _shown(value: Any) -> str:
    return "none" if value is None else json.dumps(_without_blanks(value))


def _without_blanks(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_blanks(item) for name, item in value.items() if item not in (None, {})}
    return [_without_blanks(item) for item in value] if isinstance(value, list) else value
