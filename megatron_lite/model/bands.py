"""Attention over one stretch of tokens, a band of queries at a time. A band meets only the keys in its reach."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_lite.model.cpu import matmul

BAND = 128


def bands(query: Tensor, window: int | None, size: int = BAND) -> Iterator[tuple[slice, slice, Tensor]]:
    """The queries of each band, its keys, and the mask to add to its scores."""
    reach = window or len(query)
    for start in range(0, len(query), size):
        first, stop = max(start - reach + 1, 0), min(start + size, len(query))
        hidden = query.new_full((stop - start, stop - first), -math.inf)
        mask = hidden.triu(start - first + 1)
        yield (
            slice(start, stop),
            slice(first, stop),
            mask if window is None else mask + hidden.tril(start - first - reach),
        )


class BandedAttention(torch.autograd.Function):
    """For CPUs where `matmul` is twice as fast as the library inside torch's fused attention.

    Scores are recomputed in the backward pass. All the query heads of a KV head form the rows of one product.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        ctx.window, ctx.scale = window, query.shape[2] ** -0.5
        queries, keys, values = (_by_kv_head(part, key.shape[1]) for part in (query * ctx.scale, key, value))
        mixed = torch.empty_like(queries)
        for rows, columns, mask in bands(query, window):
            for head in range(len(keys)):
                weights = _weights(queries[head, rows], keys[head, columns, 0], mask)
                mixed[head, rows].flatten(0, 1).copy_(matmul(weights, values[head, columns, 0]))
        ctx.save_for_backward(queries, keys, values)
        return _by_token(mixed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        queries, keys, values = ctx.saved_tensors
        of_mixed, of_queries = _by_kv_head(gradient, len(keys)), torch.empty_like(queries)
        # Transposed, since a product copies a left side that is not contiguous, and so the small sides are copied.
        of_keys, of_values = (keys.new_zeros(len(keys), keys.shape[3], keys.shape[1]) for _ in range(2))
        for rows, columns, mask in bands(gradient, ctx.window):
            for head in range(len(keys)):
                query, key, of_band = queries[head, rows], keys[head, columns, 0], of_mixed[head, rows].flatten(0, 1)
                weights = _weights(query, key, mask)
                of_values[head, :, columns].add_(matmul(of_band.T, weights))
                of_weights = matmul(of_band, values[head, columns, 0].T)
                of_scores = torch.ops.aten._softmax_backward_data(of_weights, weights, 1, weights.dtype)
                of_queries[head, rows].flatten(0, 1).copy_(matmul(of_scores, key))
                of_keys[head, :, columns].add_(matmul(query.flatten(0, 1).T, of_scores))
        return _by_token(of_queries.mul_(ctx.scale)), of_keys.permute(2, 0, 1), of_values.permute(2, 0, 1), None


def _weights(query: Tensor, key: Tensor, mask: Tensor) -> Tensor:
    scores = matmul(query.flatten(0, 1), key.T)
    scores.unflatten(0, query.shape[:2]).add_(mask[:, None])
    return torch.softmax(scores, 1, out=scores)


def _by_kv_head(heads: Tensor, kv_heads: int) -> Tensor:
    """[tokens, heads, size] as [KV heads, tokens, heads of each, size]."""
    return heads.unflatten(1, (kv_heads, -1)).transpose(0, 1).contiguous()


def _by_token(grouped: Tensor) -> Tensor:
    return grouped.transpose(0, 1).flatten(1, 2)
