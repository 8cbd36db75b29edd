"""The two ends of the model, each split over the vocabulary: the embedding, and the head with its loss.

The loss works through the tokens in chunks and finds each chunk's gradients at once, so it never holds all logits.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.architecture import Architecture
from megatron_lite.costs import loss_chunk
from megatron_lite.layout import tensor_share
from megatron_lite.model.cpu import matmul
from megatron_lite.model.kernels import Kernels
from megatron_lite.model.softmax import EagerSoftmax, FusedSoftmax
from megatron_lite.parallel.collectives import Group


class Table(nn.Module):
    """This rank's rows of a matrix with one row per token."""

    def __init__(self, architecture: Architecture, group: Group) -> None:
        super().__init__()
        self.architecture, self.group = architecture, group
        self.tokens = tensor_share(architecture, group.size, group.rank).vocabulary
        self.weight = nn.Parameter(torch.empty(len(self.tokens), architecture.hidden_size, device="meta"))

    def find(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row, and whether it is here at all, as a column. Row 0 stands in for one that is not."""
        here = (tokens >= self.tokens.start) & (tokens < self.tokens.stop)
        return (tokens - self.tokens.start) * here, here[:, None]


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, table: Table) -> Tensor:
        ctx.table, (ctx.rows, ctx.here) = table, table.find(tokens)
        return table.group.start_scatter_sum(F.embedding(ctx.rows, weight).masked_fill_(~ctx.here, 0))()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        gradient = ctx.table.group.start_gather(gradient)()
        ctx.table.weight.main_grad.index_add_(0, ctx.rows, gradient.float() * ctx.here)
        return None, None, None


def embed(table: Table, tokens: Tensor, dropout: float) -> Tensor:
    hidden = _LookUp.apply(table.weight, tokens, table)
    if table.architecture.scale_embeddings:
        # Gemma rounds the factor to the weights' precision first.
        hidden = hidden * hidden.new_full((), table.architecture.hidden_size**0.5)
    return F.dropout(hidden, dropout) if dropout and table.training else hidden


class Head:
    """Takes this rank's run of the final hidden states, and labels and weights for all tokens."""

    def __init__(self, table: Table, kernels: Kernels) -> None:
        self.table, self.group, self.kernels = table, table.group, kernels
        self.softmax = FusedSoftmax() if kernels.compiles else EagerSoftmax()
        self.chunk = loss_chunk(table.architecture, self.group.size, on_cpu=kernels.device.type == "cpu")

    def logits(self, hidden: Tensor) -> Tensor:
        hidden, tokens = self.group.start_gather(hidden)(), self.table.tokens
        logits = hidden.new_zeros(len(hidden), self.table.architecture.vocab_size, dtype=torch.float32)
        logits[:, tokens.start : tokens.stop] = matmul(hidden, self.table.weight.T)
        return self.group.sum(logits)

    def losses(self, hidden: Tensor, labels: Tensor) -> Tensor:
        chunks = zip(self.group.start_gather(hidden)().split(self.chunk), labels.split(self.chunk), strict=True)
        scores = (self._score(inputs, *self.table.find(wanted))[2:] for inputs, wanted in chunks)
        return torch.cat([(normalizer - target).flatten() for normalizer, target in scores])

    def backward(self, hidden: Tensor, labels: Tensor, weights: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
        """The gradient of `hidden`, and weighted sums of: 1, the loss, the log normalizer and its square."""
        hidden = self.group.start_gather(hidden)()
        gradients, sums = [], hidden.new_zeros(4, dtype=torch.float64)
        for inputs, wanted, weight in zip(*(part.split(self.chunk) for part in (hidden, labels, weights)), strict=True):
            gradient, terms = self._chunk_backward(inputs, wanted, weight[:, None], z_loss)
            gradients.append(gradient)
            sums += (terms * weight[:, None]).sum(0, dtype=torch.float64)
        return self.group.start_scatter_sum(torch.cat(gradients))(), sums

    def _chunk_backward(self, inputs: Tensor, labels: Tensor, weight: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
        rows, here = self.table.find(labels)
        kept, own_normalizer, normalizer, target = self._score(inputs, rows, here)
        scale = weight * (1 + 2 * z_loss * normalizer)
        of_logits = self.softmax.gradient(kept, own_normalizer, normalizer, scale).to(inputs.dtype)
        # Near certainty this is a small difference of large numbers, so it is taken before any rounding.
        at_label = ((target - normalizer).exp() * scale - weight).to(inputs.dtype)
        of_logits.scatter_(1, rows[:, None], torch.where(here, at_label, of_logits[:, :1]))
        if self.table.weight.requires_grad:
            self.kernels.add_weight_gradient(self.table.weight.main_grad, of_logits, inputs)  # type: ignore[attr-defined]
        terms = torch.cat([torch.ones_like(target), normalizer - target, normalizer, normalizer.square()], dim=1)
        return matmul(of_logits, self.table.weight), terms

    def _score(self, inputs: Tensor, rows: Tensor, here: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """What the softmax keeps; then, as columns: this rank's log normalizer, the whole one, the label's logit."""
        logits = self.softmax.logits(inputs, self.table.weight)
        target = torch.where(here, logits.gather(1, rows[:, None]).float(), 0)
        kept, own_normalizer = self.softmax.normalize(logits)
        if self.group.size == 1:
            return kept, own_normalizer, own_normalizer, target
        everyone = self.group.start_gather(torch.stack([own_normalizer, target])[None])()
        return kept, own_normalizer, everyone[:, 0].logsumexp(0), everyone[:, 1].sum(0)
