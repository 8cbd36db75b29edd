"""A recipe's source, opened: its files, its size, and its row of samples."""

import hashlib

from megatron_lite.data.cache import Cache
from megatron_lite.data.samples import EpochSamples, MegatronSamples, span_of
from megatron_lite.data.split import Part, part_range
from megatron_lite.data.token_files import AbsentTokens, open_token_files
from megatron_lite.errors import UserError
from megatron_lite.progress import Order
from megatron_lite.recipe.spec import Data, Source


class TokenSet:
    """One part of a source's split. Opening it reads a few kilobytes of each file.

    `samples` is the number in one pass.
    """

    def __init__(self, name: str, source: Source, data: Data, part: Part = "train", cache: Cache | None = None) -> None:
        self.name, self._data, self._part, self._cache = name, data, part, cache or Cache(data.cache)
        self._orders: dict[int, EpochSamples | MegatronSamples] = {}
        if not source.paths:
            raise AbsentTokens(f"the source '{name}' has no `path`. Give it one, or set `data.root`.")
        paths = [_remapped(path, data.remap) for path in source.paths]
        self.files = open_token_files(paths, source.dtype, self._cache)
        if data.order == "megatron" and (len(self.files) > 1 or self.files[0].index is None):
            raise UserError(
                f"Megatron's order needs the source '{name}' to be one .bin/.idx pair. "
                "Merge its pairs, or train from a recipe with `data.order = 'epochs'`."
            )
        self._spans = [span_of(file, data.split, part) for file in self.files]
        self.tokens = sum(span.tokens for span in self._spans)
        self.samples = sum(span.tokens // data.seq_length for span in self._spans)

    @property
    def is_empty(self) -> bool:
        """Megatron's order repeats a short text until it fills a sample."""
        return not (self.tokens if self._data.order == "megatron" else self.samples)

    def order(self, planned: int) -> Order:
        spans = [(span.file.content, span.first, span.tokens) for span in self._spans]
        return Order(
            content=hashlib.sha256(" ".join("{} {} {}".format(*span) for span in spans).encode()).hexdigest()[:32],
            seq_length=self._data.seq_length,
            seed=self._data.seed,
            planned=max(planned, 1) if self._data.order == "megatron" else 0,
        )

    def in_order(self, order: Order) -> EpochSamples | MegatronSamples:
        if order.planned not in self._orders:
            self._orders[order.planned] = self._arrange(order)
        return self._orders[order.planned]

    def _arrange(self, order: Order) -> EpochSamples | MegatronSamples:
        file = self.files[0]
        if not order.planned or file.index is None:
            return EpochSamples(self._spans, order.seq_length, order.seed)
        sequences = part_range(self._data.split, self._part, file.index.sequences)
        return MegatronSamples(file, sequences, order.seq_length, order.seed, order.planned, self._cache)


def _remapped(path: str, remap: dict[str, str]) -> str:
    """The longest of the prefixes that end at a folder's or file's whole name wins."""
    for old in sorted(remap, key=len, reverse=True):
        if f"{path}/".startswith(f"{old.rstrip('/')}/"):
            return remap[old].rstrip("/") + path.removeprefix(old.rstrip("/"))
    return path
