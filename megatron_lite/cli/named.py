"""Command-line words of the form NAME=PATH."""

from pathlib import PurePath


def split_named(word: str) -> tuple[str, str]:
    """Without `NAME=`, the name is that of the file, less its endings."""
    name, equals, path = word.partition("=")
    return (name, path) if equals and name else (PurePath(word).name.partition(".")[0] or word, word)
