"""Causal attention with grouped heads, windows and separate documents, never through a mask of length x length.

Queries are [tokens, heads, head size]; keys and values are [tokens, KV heads, head size].
"""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_lite.model.bands import BandedAttention, band_mask, bands
from megatron_lite.model.cpu import is_eager_fp32, prefers_onednn

# torch 2.11 takes grouped heads as they come; later releases want to be told.
_GROUPED_HEADS: dict[str, Any] = {"enable_gqa": True} if torch.__version__ >= "2.12" else {}
# The shortest stretch for which our own bands beat torch's fused kernel, and the queries in a band of that kernel.
_BANDED_FROM, _FUSED_BAND = 256, 512
_FOR_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# cuDNN is the fastest, but takes up to a second to plan each new shape. The switch is torch's own.
USES_CUDNN = os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
_FOR_ONE_SHAPE = [SDPBackend.CUDNN_ATTENTION, *_FOR_ANY_SHAPE] if USES_CUDNN else _FOR_ANY_SHAPE


@dataclass(frozen=True)
class Spans:
    """The stretches of a micro-batch that attention does not cross: its rows, or else its documents."""

    rows: int
    by_document: bool
    lengths: list[int]
    # Where each stretch starts, and where the last one ends, as int32 on the device. Given if flash attention can run.
    edges: Tensor | None


def flash_can_run(device: torch.device, dtype: torch.dtype, head_size: int, dropout: float) -> bool:
    """Whether torch's variable-length flash attention applies. The meta device stands for a recent GPU."""
    recent = device.type == "meta" or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0))
    return recent and dtype == torch.bfloat16 and head_size <= 256 and not dropout


def attend(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, window: int | None, dropout: float, training: bool = True
) -> Tensor:
    if query.shape[1] == 0:
        # More ranks than heads. The gradient must still pass, or this rank would miss the collectives behind it.
        return query + key[:, :0] + value[:, :0]
    length = query.shape[0] // spans.rows
    window = window if window is not None and window < length else None
    if not spans.by_document and window is None and not _banded_is_faster(query, length, dropout):
        query, key, value = (part.unflatten(0, (spans.rows, length)) for part in (query, key, value))
        return _attend_rows(query, key, value, None, dropout, same_shapes=training)
    if spans.edges is not None:
        return _attend_flash(query, key, value, spans.edges, length, window)
    if len(spans.lengths) == 1:
        return _attend_stretch(query, key, value, window, dropout)
    stretches = (part.split(spans.lengths) for part in (query, key, value))
    return torch.cat([_attend_stretch(q, k, v, window, dropout) for q, k, v in zip(*stretches, strict=True)])


def _attend_rows(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, same_shapes: bool = False
) -> Tensor:
    """Takes a leading dimension of rows, and gives [tokens, heads, head size]."""
    group = query.shape[2] // key.shape[2]
    if group > 1 and query.is_cuda and (query.dtype == torch.float32 or mask is not None):
        # The fused kernel that takes fp32 and masks has no grouped heads, and the fallback would store all scores.
        key, value, group = key.repeat_interleave(group, 2), value.repeat_interleave(group, 2), 1
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    backends = _FOR_ONE_SHAPE if same_shapes else _FOR_ANY_SHAPE
    with nullcontext() if query.is_cpu else sdpa_kernel(backends, set_priority=True):
        mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout, mask is None, enable_gqa=group > 1)
    return mixed.transpose(1, 2).flatten(0, 1)


def _attend_flash(query: Tensor, key: Tensor, value: Tensor, edges: Tensor, longest: int, window: int | None) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # It imports the compiler, which takes seconds.

    size = query.shape[2]
    if size % 8:
        # The kernel needs a multiple of 8, and zeros change no score.
        query, key, value = (F.pad(part, (0, -size % 8)) for part in (query, key, value))
    options = {"scale": size**-0.5, "window_size": (-1 if window is None else window - 1, 0)} | _GROUPED_HEADS
    mixed = varlen_attn(query, key, value, edges, edges, longest, longest, **options)
    assert isinstance(mixed, Tensor)
    return mixed[:, :, :size]


def _banded_is_faster(query: Tensor, length: int, dropout: float) -> bool:
    return is_eager_fp32(query) and not dropout and length >= _BANDED_FROM and prefers_onednn()


def _attend_stretch(query: Tensor, key: Tensor, value: Tensor, window: int | None, dropout: float) -> Tensor:
    if _banded_is_faster(query, len(query), dropout):
        return BandedAttention.apply(query, key, value, window)
    if window is None or len(query) <= window:
        return _attend_rows(query[None], key[None], value[None], None, dropout)
    mixed = []
    for rows, columns in bands(len(query), window, _FUSED_BAND):
        mask = band_mask(query, rows, columns, window)
        mixed.append(_attend_rows(query[None, rows], key[None, columns], value[None, columns], mask, dropout))
    return torch.cat(mixed)
