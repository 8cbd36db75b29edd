"""Tables, aligned for a terminal or as CSV."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from tapeflow.errors import printable
from tapeflow.report.terminal import Part, has_colour, paint
from tapeflow.report.text import one_line

_NUMBER = re.compile(r"[-+]?(\d[\d,]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[Part]], indent: str = "", stream: TextIO | None = None
) -> None:
    """Print aligned columns, numbers to the right. With no headers there is no header line.

    Cells are never wrapped or cut, so that a name can be copied into the next command.
    """
    stream = stream or sys.stdout
    colour = has_colour(stream)
    heading: list[Sequence[Part]] = [[(header, "bold") for header in headers]] if headers else []
    columns = [_align(column, len(heading), colour) for column in zip(*heading, *rows, strict=True)]
    stream.writelines(f"{indent}{'  '.join(cells)}".rstrip() + "\n" for cells in zip(*columns, strict=True))


def write_csv(headers: Sequence[str], rows: Iterable[Sequence[str]], stream: TextIO | None = None) -> None:
    """Write CSV in which no cell is a formula to a spreadsheet."""
    writer = csv.writer(stream or sys.stdout, lineterminator="\n")
    writer.writerows([_csv_cell(cell) for cell in row] for row in (headers, *rows))


def _align(column: Sequence[Part], header_rows: int, colour: bool) -> list[str]:
    texts = [one_line(cell if isinstance(cell, str) else cell[0]) for cell in column]
    widths = [_width(text) for text in texts]
    widest = max(widths)
    numeric = all(text in ("", "-") or _NUMBER.fullmatch(text) for text in texts[header_rows:])
    aligned = []
    for cell, text, width in zip(column, texts, widths, strict=True):
        shown = text if isinstance(cell, str) else paint((text, cell[1]), colour)
        padding = " " * (widest - width)
        aligned.append(padding + shown if numeric else shown + padding)
    return aligned


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _csv_cell(text: str) -> str:
    is_formula = text.lstrip(" ").startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(text.strip(" "))
    return ("'" if is_formula else "") + printable(text)
