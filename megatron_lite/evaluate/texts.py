"""A model's loss on held-out text, document by document."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator

from megatron_lite.evaluate.results import TextScores
from megatron_lite.evaluate.scorer import Query, Scorer

_DOCUMENTS_AT_A_TIME = 512


def score_text(scorer: Scorer, documents: Iterable[str]) -> TextScores:
    digest = hashlib.sha256()
    nats: list[float] = []
    tokens: list[int] = []
    sizes: list[int] = []
    remaining = iter(documents)
    while texts := list(itertools.islice(remaining, _DOCUMENTS_AT_A_TIME)):
        windows = [list(_windows(scorer, ids)) for ids in scorer.tokenizer.encode_batch(texts)]
        losses = iter(scorer.nats([query for queries in windows for query in queries]))
        for text, queries in zip(texts, windows, strict=True):
            content = text.encode()
            digest.update(b"%d:%b" % (len(content), content))
            nats.append(sum(next(losses) for _ in queries))
            tokens.append(sum(query.scored for query in queries))
            sizes.append(len(content))
    return TextScores(digest=digest.hexdigest()[:32], nats=nats, tokens=tokens, bytes=sizes)


def _windows(scorer: Scorer, ids: list[int]) -> Iterator[Query]:
    """Every token of the text is scored once. The first follows the tokenizer's BOS, or else an end of document."""
    if not scorer.opening or ids[: len(scorer.opening)] != scorer.opening:
        ids = [scorer.tokenizer.eod, *ids]
    for start in range(0, len(ids) - 1, scorer.seq_length):
        window = ids[start : start + scorer.seq_length + 1]
        yield Query(window, len(window) - 1)
