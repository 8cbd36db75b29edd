"""RMSNorm, rounded as each family rounds it."""

import torch
from torch import Tensor, nn

from megatron_lite.architecture import Architecture


class Norm(nn.Module):
    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__()
        self.epsilon, self.style = architecture.norm_epsilon, architecture.norm_style
        self.weight = nn.Parameter(torch.empty(size, device="meta"))

    def forward(self, hidden: Tensor, mean_square: Tensor | None = None) -> Tensor:
        """`mean_square` is given where `hidden` is only a part of what is normed together."""
        precise = hidden.float()
        if mean_square is None:
            mean_square = precise.square().mean(-1, keepdim=True)
        normed = precise * torch.rsqrt(mean_square + self.epsilon)
        if self.style == "llama":
            return self.weight * normed.to(hidden.dtype)
        gain = 1 + self.weight.float() if self.style == "gemma" else self.weight
        return (gain * normed).to(hidden.dtype)
