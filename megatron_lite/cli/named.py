"""Command-line words of the form NAME=PATH."""

from collections.abc import Iterable
from pathlib import PurePath

from megatron_lite.errors import UserError


def paths_by_name(words: Iterable[str]) -> dict[str, list[str]]:
    """Without `NAME=`, the name is that of the file, less its endings. Only a written name can be shared."""
    paths: dict[str, list[str]] = {}
    guessed = set()
    for word in words:
        name, equals, path = word.partition("=")
        if not (equals and name):
            name, path = PurePath(word).name.partition(".")[0] or word, word
            guessed.add(name)
        if name in guessed and name in paths:
            raise UserError(f"{paths[name][0]} and {path} would both be named '{name}'. Write each as NAME=FILE.")
        paths.setdefault(name, []).append(path)
    return paths
