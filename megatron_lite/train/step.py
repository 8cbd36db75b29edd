"""A model spread over ranks, behind one object: load it, train it a step, evaluate it, take its state.

Every method but `state` and `describe` is collective. Rows of tokens are those of the caller's data-parallel rank.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple, get_args

import msgspec
import numpy as np
import torch
from torch import Tensor

from megatron_lite.architecture import Architecture, Shape
from megatron_lite.errors import UserError
from megatron_lite.layout import Kind, Piece, tensor_share
from megatron_lite.model import cpu
from megatron_lite.model.batch import Batcher, MicroBatch
from megatron_lite.model.initial import Read, derive_seed
from megatron_lite.model.kernels import choose_kernels
from megatron_lite.parallel import pipeline
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.stage import Stage, Trace
from megatron_lite.parallel.vocabulary import Head
from megatron_lite.settings import StepSettings, TensorRole
from megatron_lite.train.optimizer import Optimizer

Finish = Callable[[Head, Tensor, MicroBatch], Tensor]


class StepResult(NamedTuple):
    # Cross-entropy alone, without the z-loss.
    loss: float
    # Before clipping.
    grad_norm: float
    skipped: bool
    z_loss: float
    log_normalizer: float


class ParallelModel:
    def __init__(
        self, architecture: Architecture, groups: Groups, settings: StepSettings, trainable: bool = True
    ) -> None:
        _check(architecture, groups, settings)
        if not trainable:
            settings = msgspec.structs.replace(settings, frozen=get_args(TensorRole), compile=False, recompute="none")
        self.architecture, self.groups, self.settings = architecture, groups, settings
        self.kernels = choose_kernels(architecture, settings, groups.device, groups.tp.handle)
        if not all(tensor_share(architecture, groups.tp.size, rank).heads for rank in range(groups.tp.size)):
            # Empty tensors do not order a graph, so the compiler swaps two collectives on a rank that has no head.
            self.kernels.compiles_blocks = False
        self.stage = Stage(architecture, groups, settings, self.kernels)
        self.optimizer = Optimizer(self.stage.buckets, settings, self.kernels)
        multiple = groups.tp.size * self.kernels.token_multiple
        self.batcher = Batcher(
            settings, architecture.vocab_size, groups.device, multiple, groups.dp.size, self.kernels.flash
        )
        if groups.device.type == "cpu" and trainable:
            cpu.tune_allocator()

    @property
    def updates(self) -> int:
        """How many updates the Adam moments have seen."""
        return self.optimizer.updates

    def describe(self) -> list[str]:
        """Lines that say how the steps will be computed."""
        device, settings = self.groups.device, self.settings
        if device.type == "cuda":
            where = f"{torch.cuda.get_device_name(device)} over NCCL"
        else:
            link = "shared memory and gloo" if self.groups.tp.memory or self.groups.dp.memory else "gloo"
            where = f"the CPU over {link}, {torch.get_num_threads()} thread(s) a rank"
        layers = sum(settings.recompute_for(layer) != "none" for layer in range(self.architecture.layers))
        recomputed = [f"recomputation: {settings.recompute}, in {layers} layers"] if layers else []
        return [f"layout: {self.groups.layout} on {where}", *self.kernels.describe(), *recomputed]

    def load(self, read: Read, updates: int = 0) -> None:
        """Where `read` gives None, master weights come from the weights, the average from those, and moments are 0."""
        self.optimizer.load(read, updates)
        self.stage.fetch_weights()

    def state(self) -> Iterator[tuple[Kind, Piece, Tensor]]:
        """Each element comes from exactly one rank. The tensors are views, which the next step changes."""
        return self.optimizer.state()

    def train_step(
        self, tokens: np.ndarray, loss_mask: np.ndarray | None = None, *, learning_rate: float, step: int
    ) -> StepResult:
        """`tokens` is [rows, length + 1], as many on each rank; `loss_mask` is [rows, length]; `step` seeds dropout."""
        # The only time in a step that the host waits for the device: it reads the numbers that are logged.
        weight, loss, normalizer, z_loss, squared_norm = self.find_gradients(tokens, loss_mask, step).tolist()
        scale = 1 / weight if weight else 1.0
        norm = math.sqrt(squared_norm) * scale
        skipped = not math.isfinite(norm)
        if not skipped:
            clipping = min(1.0, self.settings.clip / (norm + 1e-6)) if self.settings.clip else 1.0
            self.optimizer.update(learning_rate, scale * clipping)
        return StepResult(loss * scale, norm, skipped, self.settings.z_loss * z_loss * scale, normalizer * scale)

    def find_gradients(self, tokens: np.ndarray, loss_mask: np.ndarray | None, step: int) -> Tensor:
        """Gives the head's four sums and the squared gradient norm, over all ranks."""
        batches, stage, groups = self.batcher.cut(tokens, loss_mask), self.stage, self.groups
        sums = torch.zeros(5, dtype=torch.float64, device=groups.device)
        in_flight: dict[int, tuple[Tensor, Trace]] = {}

        def compute(current: pipeline.Pass, received: Tensor | None) -> Tensor | None:
            index, last = current.micro_batch, current.micro_batch == len(batches) - 1
            if current.kind == "forward":
                seed = derive_seed(self.settings.seed, step, index, groups.dp.rank, groups.tp.rank)
                in_flight[index] = stage.forward(batches[index], received, seed)
                return in_flight[index][0]
            if current.kind == "weights":
                stage.backlog.do_oldest()
                return None
            hidden, trace = in_flight.pop(index)
            if received is None:
                received, terms = stage.loss_backward(batches[index], hidden, last)
                if groups.tp.rank == 0:
                    sums[:4] += terms
            with stage.backlog.putting_off() if current.kind == "inputs" else nullcontext():
                return stage.backward(trace, received, last)

        stage.modules.train()
        self.optimizer.zero_gradients()
        self._run(batches, compute, training=True)
        stage.finish_reductions()
        sums[4] = self.optimizer.squared_gradient_norm()
        return groups.world.sum(sums)

    def evaluate(self, tokens: np.ndarray, loss_mask: np.ndarray | None = None, ema: bool = False) -> float:
        """The mean loss over the rows of all data-parallel ranks, which may be any number, or NaN if there are none."""
        batches = self.batcher.cut(tokens, loss_mask)
        sums = torch.zeros(2, dtype=torch.float64, device=self.groups.device)
        losses = self._infer(batches, lambda head, hidden, batch: head.losses(hidden, batch.labels), ema)
        for batch, loss in zip(batches, losses, strict=False):
            sums += torch.stack([(loss * batch.weights).sum(), batch.weights.sum()]) * len(tokens)
        total, weight = self.groups.world.sum(sums).tolist()
        return total / weight if weight else math.nan

    def token_losses(self, tokens: np.ndarray) -> Tensor:
        """[rows, length + 1] tokens give [rows, length] losses, in fp32 on every rank's CPU."""
        return self._per_token(tokens, lambda head, hidden, batch: head.losses(hidden, batch.labels).cpu(), ())

    def logits(self, tokens: np.ndarray) -> Tensor:
        """[rows, length] tokens give [rows, length, vocabulary] logits, in fp32 on every rank's CPU."""
        labelled, shape = np.pad(tokens, ((0, 0), (0, 1))), (self.architecture.vocab_size,)
        return self._per_token(labelled, lambda head, hidden, batch: head.logits(hidden).cpu(), shape)

    def weight_norm(self, roles: tuple[TensorRole, ...] | None = None) -> float:
        """Of the tensors with these roles, or of all."""
        return math.sqrt(self.groups.world.sum(self.optimizer.squared_weight_norm(roles)).item())

    def _per_token(self, tokens: np.ndarray, finish: Finish, shape: Shape) -> Tensor:
        batches, length = self.batcher.cut(tokens, None), tokens.shape[1] - 1
        result = torch.empty(len(tokens), length, *shape)
        found = self._infer(batches, finish, ema=False)
        for rows, some in zip(result.split(self.settings.micro_batch_size), found, strict=False):
            rows.copy_(some.unflatten(0, (len(rows), -1))[:, :length])
        return self.groups.pp.broadcast(result, self.groups.pp.size - 1)

    def _infer(self, batches: list[MicroBatch], finish: Finish, ema: bool) -> list[Tensor]:
        """What `finish` makes of each micro-batch, on the last stage; on the others, nothing."""
        results = []

        def compute(current: pipeline.Pass, received: Tensor | None) -> Tensor:
            hidden = self.stage.infer(batches[current.micro_batch], received)
            if self.stage.head is not None:
                results.append(finish(self.stage.head, hidden, batches[current.micro_batch]))
            return hidden

        self.stage.modules.eval()
        with self.optimizer.averaged_weights() if ema else nullcontext(), torch.no_grad():
            self.stage.fetch_weights()
            self._run(batches, compute, training=False)
        return results

    def _run(self, batches: list[MicroBatch], compute: Callable, training: bool) -> None:
        def make_buffer(index: int) -> Tensor:
            shape = (len(batches[index].inputs) // self.groups.tp.size, self.architecture.hidden_size)
            return torch.empty(shape, dtype=self.kernels.dtype, device=self.groups.device)

        stages = self.groups.pp
        passes = pipeline.schedule(stages.size, stages.rank, len(batches), training, self.stage.backward_in_halves)
        pipeline.run(passes, stages, make_buffer, compute)


def _check(architecture: Architecture, groups: Groups, settings: StepSettings) -> None:
    if groups.tp.size > (most := min(architecture.ffn_size, architecture.vocab_size)):
        raise UserError(f"TP={groups.tp.size} is more than this model can be cut into. Use at most TP={most}.")
    if settings.eod_token is None and (settings.document_attention or settings.reset_positions):
        raise UserError(
            "keeping documents apart needs the token that ends one. Name a tokenizer that has such a token."
        )
