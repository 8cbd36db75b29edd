"""The file that `eval` writes, and `compare` and `ladder --fit` read.

Format version 1 is one JSON object, `Results`. Scores are kept per document and per question, because comparing two
models item by item gives far tighter intervals than comparing their means.
"""

import math
from pathlib import Path

import msgspec

from megatron_lite.errors import UserError
from megatron_lite.files import format_version, read_text, write_atomically

RESULTS_VERSION = 1


class TextScores(msgspec.Struct, frozen=True, kw_only=True):
    """One entry per document in each list. `digest` identifies the text, whatever the tokenizer."""

    digest: str
    nats: list[float]
    tokens: list[int]
    bytes: list[int]

    def __post_init__(self) -> None:
        if not len(self.nats) == len(self.tokens) == len(self.bytes) or min(sum(self.tokens), sum(self.bytes)) < 1:
            raise ValueError("a set needs tokens, and the same number of entries in each list")

    @property
    def loss(self) -> float:
        return sum(self.nats) / sum(self.tokens)

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    @property
    def bits_per_byte(self) -> float:
        return sum(self.nats) / sum(self.bytes) / math.log(2)


class TaskScores(msgspec.Struct, frozen=True, kw_only=True):
    """One score per question for each of the task's metrics. `digest` identifies the questions."""

    digest: str
    metrics: dict[str, list[float]]


class Results(msgspec.Struct, frozen=True, kw_only=True):
    version: int = RESULTS_VERSION
    model: str
    # Without the input embedding, with the output head.
    parameters: int
    trained_tokens: int
    seq_length: int
    texts: dict[str, TextScores] = {}
    tasks: dict[str, TaskScores] = {}


def write_results(path: Path, results: Results) -> None:
    write_atomically(path, msgspec.json.encode(results) + b"\n")


def read_results(path: Path) -> Results:
    text = read_text(path)
    try:
        if (version := format_version(text)) != RESULTS_VERSION:
            raise UserError(f"{path} has format version {version}, and this release reads 1. Upgrade tapeflow.")
        return msgspec.json.decode(text, type=Results)
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is not a file from `megatron-lite eval --to`: {error}.") from None
