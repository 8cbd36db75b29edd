"""Rotary position embeddings, pairing element i of a head with element i + size/2, as Hugging Face does."""

import math
from typing import Any

import torch
from torch import Tensor

from megatron_lite.architecture import Architecture
from megatron_lite.model.cpu import is_eager_fp32


def frequencies(architecture: Architecture) -> Tensor:
    size, scaling = architecture.head_size, architecture.rope_scaling
    plain = 1.0 / architecture.rope_theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    if scaling is None:
        return plain
    if scaling.kind == "linear":
        return plain / scaling.factor
    turns = scaling.original_max_positions / (2 * math.pi / plain)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return (1 - kept) * plain / scaling.factor + kept * plain


def angles(positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [tokens, 1, head size / 2] in fp32."""
    angle = positions.float()[:, None, None] * frequencies
    return angle.cos(), angle.sin()


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if is_eager_fp32(heads):
        return _CpuRotation.apply(heads, cos, sin)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


class _CpuRotation(torch.autograd.Function):
    """Without temporaries. The gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(gradient, cos, sin, -1), None, None


def _turn(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    turned = heads.new_empty(heads.shape)
    (first, second), (new_first, new_second) = heads.chunk(2, dim=-1), turned.chunk(2, dim=-1)
    torch.mul(first, cos, out=new_first).addcmul_(second, sin, value=-direction)
    torch.mul(second, cos, out=new_second).addcmul_(first, sin, value=direction)
    return turned
