"""The gated activation of the feed-forward layer. Its input holds the gates' columns, then the values'."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.model.cpu import is_eager_fp32

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "linear": torch.clone,
}


def gate(both: Tensor, activation: str) -> Tensor:
    gates, values = both.chunk(2, dim=1)
    if activation == "silu" and is_eager_fp32(both):
        # Without a gradient too, it is rounded as in `_CpuSwiGlu`, so that recomputing changes no bit.
        return _CpuSwiGlu.apply(both) if both.requires_grad else gates.sigmoid().mul_(gates).mul_(values)
    return ACTIVATIONS[activation](gates) * values


class _CpuSwiGlu(torch.autograd.Function):
    """Finds the derivatives along with the result, so that the backward pass is one product with no exponential."""

    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        derivatives = torch.empty_like(both)
        (gates, values), (by_gates, by_values) = both.chunk(2, dim=1), derivatives.chunk(2, dim=1)
        sigmoid = torch.sigmoid(gates, out=by_gates)
        gated = torch.mul(gates, sigmoid, out=by_values) * values
        # With s = sigmoid(g), the derivative of g s v by g is (1 - s) g s v + s v.
        torch.lerp(gated, values, sigmoid, out=by_gates)
        ctx.save_for_backward(derivatives)
        return gated

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (derivatives,) = ctx.saved_tensors
        return derivatives.unflatten(1, (2, -1)).mul_(gradient[:, None]).flatten(1)
