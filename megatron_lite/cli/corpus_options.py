"""The flags that the commands which read a corpus share."""

from typing import Annotated

import typer

from megatron_lite.data.corpus import Corpus
from megatron_lite.data.records import Format
from megatron_lite.errors import UserError
from megatron_lite.recipe.units import parse_count

Inputs = Annotated[
    list[str], typer.Argument(help="Files, folders, wildcards, URLs, or dataset:NAME[:CONFIG[:SPLIT]] on the hub.")
]
GivenFormat = Annotated[Format | None, typer.Option("--format", help="By default told from each file.")]
Columns = Annotated[str | None, typer.Option(help="Names for the columns of a CSV or TSV file with no header: en,de.")]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Leave out and count malformed records.")]


def open_corpus(inputs: list[str], format: Format | None, columns: str | None, skip_bad: bool) -> Corpus:
    return Corpus(inputs, format=format, columns=columns.split(",") if columns else (), skip_bad=skip_bad)


def count_of(flag: str, text: str) -> int:
    try:
        return parse_count(text)
    except ValueError as error:
        raise UserError(f"{flag}: {error}.") from None
