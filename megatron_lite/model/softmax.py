"""The passes over a chunk of logits that the loss needs, in two forms. Both overwrite the logits.

`normalize` gives what `gradient` needs, and each row's log-sum-exp as a column. `gradient` gives
exp(logits - normalizer) * scale, where `normalizer` may cover more of the vocabulary than these logits do.
"""

import torch
from torch import Tensor

from megatron_lite.layout import ALIGNMENT, round_up
from megatron_lite.model.cpu import matmul


class EagerSoftmax:
    """One pass of torch's softmax, which keeps a row in the cache, and one to scale it."""

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        if hidden.is_cpu:
            return matmul(hidden, weight.T)
        # cuBLAS's fast kernels need aligned rows, and vocabularies come in any size.
        rows = hidden.new_empty(len(hidden), round_up(len(weight), ALIGNMENT))
        return torch.mm(hidden, weight.T, out=rows[:, : len(weight)])

    def normalize(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        precise = logits.float().contiguous()
        largest = precise.amax(1, keepdim=True)
        torch.softmax(precise, 1, out=precise)
        return precise, largest - precise.amax(1, keepdim=True).log()

    def gradient(self, kept: Tensor, own_normalizer: Tensor, normalizer: Tensor, scale: Tensor) -> Tensor:
        return kept.mul_((own_normalizer - normalizer).exp() * scale)


class FusedSoftmax(EagerSoftmax):
    """Two compiled kernels, which widen each logit to fp32 in registers only."""

    def __init__(self) -> None:
        self._log_sum_exp, self._scaled_exp = torch.compile(log_sum_exp), torch.compile(scaled_exp)

    def normalize(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits, self._log_sum_exp(logits)

    def gradient(self, kept: Tensor, own_normalizer: Tensor, normalizer: Tensor, scale: Tensor) -> Tensor:
        self._scaled_exp(kept, normalizer, scale)
        return kept


def log_sum_exp(logits: Tensor) -> Tensor:
    precise = logits.float()
    # Written as the compiler's pattern for a softmax in one pass.
    largest = precise.amax(1, keepdim=True)
    return (precise - largest).exp().sum(1, keepdim=True).log() + largest


def scaled_exp(logits: Tensor, normalizer: Tensor, scale: Tensor) -> None:
    logits.copy_((logits.float() - normalizer).exp() * scale)
