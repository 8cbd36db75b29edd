"""Rows of tokens, cut into micro-batches and laid end to end on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_lite.errors import UserError
from megatron_lite.layout import round_up
from megatron_lite.model.attention import Spans
from megatron_lite.settings import StepSettings


@dataclass(frozen=True)
class MicroBatch:
    """Each tensor has one element per token."""

    inputs: Tensor
    labels: Tensor
    # The token's share in the loss of the whole step, where no token is masked.
    weights: Tensor
    positions: Tensor
    spans: Spans


@dataclass(frozen=True)
class Batcher:
    settings: StepSettings
    vocab_size: int
    device: torch.device
    # A micro-batch has a multiple of this many tokens. Rows grow at their end, where no real token looks.
    multiple: int
    replicas: int
    flash: bool

    def cut(self, tokens: np.ndarray, loss_mask: np.ndarray | None) -> list[MicroBatch]:
        """`tokens` is [rows, length + 1]; `loss_mask` is [rows, length]."""
        tokens = np.asarray(tokens, dtype=np.int64)
        self._check(tokens)
        mask = np.ones_like(tokens[:, 1:], np.float32) if loss_mask is None else np.asarray(loss_mask, np.float32)
        size, share = self.settings.micro_batch_size, 1 / max(mask.size * self.replicas, 1)
        return [
            self._micro_batch(tokens[at : at + size], mask[at : at + size], share) for at in range(0, len(mask), size)
        ]

    def _check(self, tokens: np.ndarray) -> None:
        outside = tokens[(tokens < 0) | (tokens >= self.vocab_size)]
        if outside.size:
            raise UserError(
                f"the data holds token {outside[0]}, but the model's vocabulary has {self.vocab_size} tokens. "
                "Tokenize the data with the model's tokenizer, or grow the vocabulary."
            )

    def _micro_batch(self, tokens: np.ndarray, mask: np.ndarray, share: float) -> MicroBatch:
        if self.settings.average_over == "micro_batches" and mask.any():
            share *= mask.size / float(mask.sum())
        rows, length = mask.shape
        if mask.size % self.multiple:
            growth = ((0, 0), (0, round_up(length, self.multiple) - length))
            tokens, mask, length = np.pad(tokens, growth), np.pad(mask, growth), round_up(length, self.multiple)

        row_starts = np.broadcast_to(np.arange(length) == 0, (rows, length))
        document_starts = row_starts.copy()
        document_starts[:, 1:] |= tokens[:, :-2] == self.settings.eod_token
        index = np.arange(rows * length)
        restarts = document_starts if self.settings.reset_positions else row_starts
        positions = index - np.maximum.accumulate(index * restarts.ravel())
        edges = np.append(
            np.flatnonzero(document_starts if self.settings.document_attention else row_starts), index.size
        )
        sent = self._send(edges.astype(np.int32)) if self.flash else None
        spans = Spans(rows, self.settings.document_attention, np.diff(edges).tolist(), sent)
        inputs, labels, weights = map(self._send, (tokens[:, :-1], tokens[:, 1:], mask * share))
        return MicroBatch(inputs, labels, weights, self._send(positions), spans)

    def _send(self, array: np.ndarray) -> Tensor:
        """From pinned memory the copy is only queued, behind the previous step's update."""
        tensor = torch.from_numpy(array.flatten())
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)
