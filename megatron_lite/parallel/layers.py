"""Tensor-parallel layers, with sequence parallelism.

Between sublayers each rank holds its own run of the tokens. A widening layer gathers all tokens and computes its own
outputs; a narrowing layer computes a partial result for all tokens, and each rank gets the sum for its own.

Whatever communicates is an operator, which the compiler does not look into: a compiled block runs the same
collectives in the same order as a plain one, with the same overlap. Nor does selective recomputation look into one,
which demands that both passes make the very same calls.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.architecture import Architecture
from megatron_lite.layout import tensor_share
from megatron_lite.model.cpu import matmul
from megatron_lite.model.kernels import Kernels
from megatron_lite.parallel import collectives
from megatron_lite.parallel.backlog import Backlog
from megatron_lite.parallel.collectives import Group, find_group

# Takes the gradient of a layer's outputs, and its inputs.
WeightGradient = Callable[[Tensor, Tensor], None]

# Stands in for the group where inputs hold all tokens already.
_ALONE = Group(None)


def _project(inputs: Tensor, weight: Tensor, widens: bool, key: str) -> Tensor:
    group = find_group(key)
    if widens:
        return matmul(group.start_gather(inputs)(), weight.T)
    return group.start_scatter_sum(matmul(inputs, weight.T))()


def _project_back(
    gradient: Tensor, inputs: Tensor, weight: Tensor, widens: bool, group: Group, take: WeightGradient | None
) -> Tensor:
    if not widens:
        gradient = group.start_gather(gradient)()
        if take:
            take(gradient, inputs)
        return matmul(gradient, weight)
    # Each collective runs during the product that does not need it.
    gathered = (_ALONE if len(inputs) == len(gradient) else group).start_gather(inputs) if take else None
    summed = group.start_scatter_sum(matmul(gradient, weight))
    if take and gathered:
        take(gradient, gathered())
    return summed()


def _project_back_in_graph(
    gradient: Tensor, inputs: Tensor, weight: Tensor, widens: bool, key: str, trained: bool
) -> list[Tensor]:
    found: list[Tensor] = []
    take = (lambda gradient, inputs: found.append(matmul(gradient.T, inputs))) if trained else None
    return [_project_back(gradient, inputs, weight, widens, find_group(key), take), *found]


def _projected_shape(inputs: Tensor, weight: Tensor, widens: bool, key: str) -> Tensor:
    ranks = find_group(key).size
    return inputs.new_empty(inputs.shape[0] * ranks if widens else inputs.shape[0] // ranks, weight.shape[0])


def _gradient_shapes(
    gradient: Tensor, inputs: Tensor, weight: Tensor, widens: bool, key: str, trained: bool
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in ([inputs, weight] if trained else [inputs])]


def _gathered(part: Tensor, key: str) -> Tensor:
    return find_group(key).start_gather(part)()


def _gathered_shape(part: Tensor, key: str) -> Tensor:
    return part.new_empty(part.shape[0] * find_group(key).size, *part.shape[1:])


def _summed(tensor: Tensor, key: str) -> Tensor:
    return find_group(key).sum(tensor.clone())


def _operator(name: str, function: Callable, shapes: Callable) -> Callable:
    """Unlike `torch.library.custom_op`, this does not import the compiler into runs that never compile."""
    qualified = f"megatron_lite::{name}"
    torch.library.define(qualified, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(qualified, "default", function)
    torch.library.register_fake(qualified, shapes)
    return getattr(torch.ops.megatron_lite, name).default


PROJECT = _operator("project", _project, _projected_shape)
PROJECT_BACK = _operator("project_back", _project_back_in_graph, _gradient_shapes)
GATHER = _operator("gather", _gathered, _gathered_shape)
SUM = _operator("sum", _summed, lambda tensor, key: torch.empty_like(tensor))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, widens: bool, key: str, take: WeightGradient | None
    ) -> Tensor:
        ctx.widens, ctx.key, ctx.take, ctx.trained = widens, key, take, weight.requires_grad
        if widens and take is not None and find_group(key).size > 1 and collectives.between_cpus(inputs):
            # A CPU cannot hide a second gather behind a product, so it keeps the result of the first.
            inputs, key = GATHER(inputs, key), _ALONE.key
        ctx.save_for_backward(inputs, weight)
        return PROJECT(inputs, weight, widens, key)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        if ctx.take is not None:
            found = _project_back(gradient, inputs, weight, ctx.widens, find_group(ctx.key), ctx.take)
            return found, None, None, None, None
        both = PROJECT_BACK(gradient, inputs, weight, ctx.widens, ctx.key, ctx.trained)
        return both[0], both[1] if ctx.trained else None, None, None, None


class _Sum(torch.autograd.Function):
    """Each rank uses the sum for outputs of its own, so its gradient is a sum too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, key: str) -> Tensor:
        ctx.key = key
        return SUM(tensor, key)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return SUM(gradient.contiguous(), ctx.key), None


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool, widens: bool, group: Group, add: Callable) -> None:
        """`add` takes what `Kernels.add_weight_gradient` takes."""
        super().__init__()
        self.widens, self.key, self.add = widens, group.key, add
        self.weight = nn.Parameter(torch.empty(outputs, inputs, device="meta"))
        self.bias = nn.Parameter(torch.empty(outputs, device="meta")) if bias else None

    def forward(self, inputs: Tensor) -> Tensor:
        # The weight's gradient goes straight into its fp32 total, unless a graph must return it.
        direct = not torch.compiler.is_compiling() and self.weight.requires_grad
        take = partial(self.add, self.weight.main_grad) if direct else None  # type: ignore[attr-defined]
        outputs = _Project.apply(inputs, self.weight, self.widens, self.key, take)
        return outputs if self.bias is None else outputs + self.bias


class ShardedParts:
    """One tensor-parallel rank's layers for a block."""

    def __init__(self, architecture: Architecture, group: Group, kernels: Kernels, backlog: Backlog) -> None:
        self.architecture, self.group, self.kernels = architecture, group, kernels
        self._add = partial(backlog.do, kernels.add_weight_gradient)
        share = tensor_share(architecture, group.size, group.rank)
        self.heads, self.kv_heads, self.ffn_size = len(share.heads), len(share.kv_heads), len(share.ffn)
        self.kv_copies = share.kv_copies

    def widen(self, outputs: int, bias: bool) -> nn.Module:
        return self._linear(self.architecture.hidden_size, outputs, bias, widens=True)

    def narrow(self, inputs: int) -> nn.Module:
        return self._linear(inputs, self.architecture.hidden_size, False, widens=False)

    def norm(self, size: int) -> nn.Module:
        return self.kernels.norm(size)

    def fuse(self, function: Callable) -> Callable:
        return self.kernels.fuse(function)

    def sum_over_heads(self, of_queries: Tensor, of_keys: Tensor) -> tuple[Tensor, Tensor]:
        if self.group.size == 1:
            return of_queries, of_keys
        both = _Sum.apply(torch.stack([of_queries, of_keys / self.kv_copies]), self.group.key)
        return both[0], both[1]

    def _linear(self, inputs: int, outputs: int, bias: bool, widens: bool) -> nn.Module:
        theirs = self.kernels.linear(inputs, outputs, bias, widens)
        return theirs or Linear(inputs, outputs, bias, widens, self.group, self._add)
