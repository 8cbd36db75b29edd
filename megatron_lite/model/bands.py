"""Attention over one stretch of tokens, a band of queries at a time. A band meets only the keys in its reach."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from megatron_lite.model.cpu import matmul

# A smaller band computes less that the mask then hides, but each product costs some 30 microseconds to set up.
_BAND = 192
# A band that meets at most this many keys keeps its weights for the backward pass. Others find them again, so that
# memory grows with the number of tokens and not with its square.
_KEPT_KEYS = 512


def bands(length: int, window: int | None, size: int) -> Iterator[tuple[slice, slice]]:
    """The queries of each band, and its keys."""
    for start in range(0, length, size):
        stop = min(start + size, length)
        yield slice(start, stop), slice(max(start - (window or length) + 1, 0), stop)


def band_mask(like: Tensor, rows: slice, columns: slice, window: int | None) -> Tensor:
    """What to add to a band's scores."""
    hidden = like.new_full((rows.stop - rows.start, columns.stop - columns.start), -math.inf)
    own = rows.start - columns.start
    return hidden.triu(own + 1) if window is None else hidden.triu(own + 1) + hidden.tril(own - window)


class BandedAttention(torch.autograd.Function):
    """For CPUs where `matmul` is twice as fast as the library inside torch's fused attention.

    All the query heads of a KV head form the rows of one product.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        ctx.window, ctx.scale = window, query.shape[2] ** -0.5
        queries, keys, values = (_by_kv_head(part, key.shape[1]) for part in (query, key, value))
        keys = (keys * ctx.scale)[:, :, 0]
        mixed, kept = query.new_empty(len(query), len(keys), *queries.shape[2:]), []
        for rows, columns in bands(len(query), window, _BAND):
            for head, weights in enumerate(_weights(queries, keys, rows, columns, window)):
                mixed[rows, head] = matmul(weights, values[head, columns, 0]).view(-1, *mixed.shape[2:])
                if _is_kept(columns):
                    kept.append(weights)
        ctx.save_for_backward(queries, keys, values, *kept)
        return mixed.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        kept = iter(ctx.saved_tensors)
        queries, keys, values = islice(kept, 3)
        of_mixed = _by_kv_head(gradient, len(keys))
        of_queries = gradient.new_empty(len(gradient), len(keys), *queries.shape[2:])
        # Transposed, since a product copies a left side that is not contiguous, and so the small sides are copied.
        of_keys, of_values = (keys.new_zeros(len(keys), keys.shape[2], keys.shape[1]) for _ in range(2))
        for rows, columns in bands(len(gradient), ctx.window, _BAND):
            found = islice(kept, len(keys)) if _is_kept(columns) else _weights(queries, keys, rows, columns, ctx.window)
            for head, weights in enumerate(found):
                of_band = of_mixed[head, rows].flatten(0, 1)
                of_values[head, :, columns].add_(matmul(of_band.T, weights))
                of_scores = matmul(of_band, values[head, columns, 0].T)
                torch.ops.aten._softmax_backward_data.out(of_scores, weights, 1, weights.dtype, grad_input=of_scores)
                of_queries[rows, head] = matmul(of_scores, keys[head, columns]).view(-1, *of_queries.shape[2:])
                of_keys[head, :, columns].add_(matmul(queries[head, rows].flatten(0, 1).T, of_scores))
        return of_queries.flatten(1, 2), _by_token(of_keys.mul_(ctx.scale)), _by_token(of_values), None


def _is_kept(columns: slice) -> bool:
    return columns.stop - columns.start <= _KEPT_KEYS


def _weights(queries: Tensor, keys: Tensor, rows: slice, columns: slice, window: int | None) -> Iterator[Tensor]:
    """A band's attention weights, for each KV head."""
    # Without a window, the band sees all the keys before its own.
    masked = rows if window is None else columns
    mask = band_mask(queries, rows, masked, window)[:, None]
    for query, key in zip(queries[:, rows], keys[:, columns], strict=True):
        scores = matmul(query.flatten(0, 1), key.T)
        scores.view(*query.shape[:2], -1)[:, :, masked.start - columns.start :].add_(mask)
        yield torch.softmax(scores, 1, out=scores)


def _by_kv_head(heads: Tensor, kv_heads: int) -> Tensor:
    """[tokens, heads, size] as [KV heads, tokens, heads of each, size]."""
    return heads.unflatten(1, (kv_heads, -1)).transpose(0, 1).contiguous()


def _by_token(transposed: Tensor) -> Tensor:
    """[KV heads, size, tokens] as [tokens, KV heads, size]."""
    return transposed.flatten(0, 1).T.contiguous().unflatten(1, transposed.shape[:2])
