"""RMSNorm, rounded as each family rounds it."""

from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.architecture import Architecture
from megatron_lite.model.cpu import is_eager_fp32


class Norm(nn.Module):
    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__()
        self.epsilon, self.style = architecture.norm_epsilon, architecture.norm_style
        self.weight = nn.Parameter(torch.empty(size, device="meta"))

    def forward(self, hidden: Tensor, mean_square: Tensor | None = None) -> Tensor:
        """`mean_square` is given where `hidden` is only a part of what is normed together."""
        if mean_square is None and is_eager_fp32(hidden):
            return _CpuNorm.apply(hidden, 1 + self.weight if self.style == "gemma" else self.weight, self.epsilon)
        precise = hidden.float()
        if mean_square is None:
            mean_square = precise.square().mean(-1, keepdim=True)
        normed = precise * torch.rsqrt(mean_square + self.epsilon)
        if self.style == "llama":
            return self.weight * normed.to(hidden.dtype)
        gain = 1 + self.weight.float() if self.style == "gemma" else self.weight
        return (gain * normed).to(hidden.dtype)


class _CpuNorm(torch.autograd.Function):
    """In half of autograd's passes, and keeping no copy of the input."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        scale = hidden.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, gain, scale)
        return (hidden * scale).mul_(gain)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, gain, scale = ctx.saved_tensors
        scaled = gradient * scale
        weighted = scaled * hidden
        through_scale = (weighted @ gain[:, None]).mul_(scale.square() / -len(gain))
        return scaled.mul_(gain).addcmul_(hidden, through_scale), weighted.flatten(0, -2).sum(0), None
