"""Plain tables for a terminal or a log."""

from collections.abc import Iterable, Sequence


def printable(cell: object) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(cell))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Columns of numbers are aligned on the right. Control characters in a cell are shown, not obeyed."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    for index, column in enumerate(zip(*lines, strict=True)):
        width = max(map(len, column))
        numeric = all(not cell or cell[0] in "0123456789+-" for cell in column[1:])
        for line in lines:
            line[index] = line[index].rjust(width) if numeric else line[index].ljust(width)
    return "\n".join("  ".join(line).rstrip() for line in lines)
