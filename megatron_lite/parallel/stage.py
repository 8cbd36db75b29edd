"""One rank's stretch of the model, run unit by unit.

Each unit has an autograd graph of its own. So the order of collectives is plain to see, a bucket is known to be
complete without any hook, and recomputing a block is just running it again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from megatron_lite.architecture import EMBEDDING, FINAL_NORM, Architecture
from megatron_lite.layout import Piece, rank_pieces, shared_tensors, stage_layers
from megatron_lite.model import rope
from megatron_lite.model.batch import MicroBatch
from megatron_lite.model.initial import derive_seed
from megatron_lite.model.kernels import Kernels
from megatron_lite.model.transformer import Block, Context
from megatron_lite.parallel.backlog import Backlog
from megatron_lite.parallel.buckets import Bucket, Slot
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.layers import PROJECT, SUM, ShardedParts
from megatron_lite.parallel.vocabulary import Head, Table, embed
from megatron_lite.settings import StepSettings, tensor_role

Forward = Callable[[Tensor, Context], Tensor]


@dataclass(frozen=True)
class Unit:
    """The embedding, a block or the final norm."""

    name: str
    forward: Forward
    # The same for training, where it may be compiled or keep less.
    train: Forward
    buckets: list[Bucket]
    recomputed: bool = False


@dataclass
class Trace:
    """What a micro-batch's backward pass needs of its forward pass."""

    context: Context
    seed: int
    # Each unit's input, and its output unless it is to be recomputed.
    tensors: list[tuple[Tensor, Tensor | None]]


class Stage:
    def __init__(self, architecture: Architecture, groups: Groups, settings: StepSettings, kernels: Kernels) -> None:
        self.architecture, self.groups, self.settings, self.kernels = architecture, groups, settings, kernels
        self.modules = nn.ModuleList()
        self.buckets: list[Bucket] = []
        self.units: list[Unit] = []
        self.head: Head | None = None
        # Gradients that are complete as soon as the head has run.
        self.head_buckets: list[Bucket] = []
        self.embedding_buckets: list[Bucket] = []
        self.backlog = Backlog()
        # A compiled block finds both gradients at once, and putting one off would keep what recomputation drops.
        self.backward_in_halves = kernels.device.type == "cpu" and not kernels.compiles and settings.recompute == "none"
        self._frequencies = rope.frequencies(architecture).to(groups.device)
        self._shared = shared_tensors(architecture, groups.tp.size)
        self._build()

    def _build(self) -> None:
        model, groups = self.architecture, self.groups
        pieces = rank_pieces(model, groups.layout, groups.tp.rank, groups.pp.rank)
        named = {piece.name: piece for piece in pieces}
        parts, table = ShardedParts(model, groups.tp, self.kernels, self.backlog), Table(model, groups.tp)
        if groups.pp.rank == 0:
            self.embedding_buckets = self._place(table, {"weight": [named[EMBEDDING]]})
            look_up = partial(_embed, table, self.settings.hidden_dropout)
            self.units.append(Unit("embedding", look_up, look_up, self.embedding_buckets))
        for layer in stage_layers(model, groups.layout, groups.pp.rank):
            self._add_block(Block(model, layer, parts, self.settings), layer, named)
        if groups.pp.rank == groups.pp.size - 1:
            norm = parts.norm(model.hidden_size)
            buckets = self._place(norm, {"weight": [named[FINAL_NORM]]})
            self.units.append(Unit("norm", partial(_norm, norm), partial(self._compiled(_norm), norm), buckets))
            if groups.pp.size > 1 or not model.tied_embeddings:
                table = Table(model, groups.tp)
                self.head_buckets = self._place(table, {"weight": [pieces[-1]]})
            self.head = Head(table, self.kernels)

    def _add_block(self, block: Block, layer: int, named: dict[str, Piece]) -> None:
        stacks = block.sources().items()
        buckets = self._place(
            block, {path: [named[f"model.layers.{layer}.{n}"] for n in names] for path, names in stacks}
        )
        recompute = self.settings.recompute_for(layer)
        train = partial(self._compiled(_keep_products if recompute == "selective" else _keep_all), block)
        self.units.append(Unit(f"layer {layer}", block, train, buckets, recomputed=recompute == "full"))

    def _compiled(self, function: Callable) -> Callable:
        """The module is an argument, so that all blocks share one graph."""
        return torch.compile(function) if self.kernels.compiles_blocks else function

    def _place(self, module: nn.Module, stacks: dict[str, list[Piece]]) -> list[Bucket]:
        slots: dict[bool, list[Slot]] = {}
        for path, pieces in stacks.items():
            trained = tensor_role(pieces[0].name) not in self.settings.frozen
            slots.setdefault(trained, []).append(Slot(module, path, pieces))
        buckets = [
            Bucket(some, trained, self.kernels.dtype, self.groups, self._shared) for trained, some in slots.items()
        ]
        self.modules.append(module)
        self.buckets += buckets
        return buckets

    def fetch_weights(self) -> None:
        """`infer` leaves this to its caller, since some data-parallel ranks may have no rows to infer."""
        for bucket in self.buckets:
            bucket.start_gather()
            bucket.wait()

    def infer(self, batch: MicroBatch, hidden: Tensor | None) -> Tensor:
        context, hidden = self._context(batch), batch.inputs if hidden is None else hidden
        for unit in self.units:
            hidden = unit.forward(hidden, context)
        return hidden

    def forward(self, batch: MicroBatch, hidden: Tensor | None, seed: int) -> tuple[Tensor, Trace]:
        trace, hidden = Trace(self._context(batch), seed, []), batch.inputs if hidden is None else hidden
        with self.kernels.forward_context():
            for unit in self._fetched_units():
                inputs = hidden.requires_grad_(hidden.is_floating_point())
                with torch.set_grad_enabled(not unit.recomputed):
                    outputs = self._run(unit, inputs, trace)
                trace.tensors.append((inputs, None if unit.recomputed else outputs))
                hidden = outputs.detach()
        return hidden, trace

    def loss_backward(self, batch: MicroBatch, hidden: Tensor, last: bool) -> tuple[Tensor, Tensor]:
        assert self.head is not None
        with torch.no_grad():
            found = self.head.backward(hidden, batch.labels, batch.weights, self.settings.z_loss)
        self._close(self.head_buckets, last)
        return found

    def backward(self, trace: Trace, gradient: Tensor | None, last: bool) -> Tensor | None:
        """`last` says that no other micro-batch follows in this step."""
        for unit in reversed(self.units):
            inputs, outputs = trace.tensors.pop()
            if outputs is None:
                with self.kernels.forward_context():
                    outputs = self._run(unit, inputs, trace)
            if outputs.requires_grad:
                outputs.backward(gradient)
            gradient, inputs.grad = inputs.grad, None
            self._close(unit.buckets, last)
        return gradient

    def finish_reductions(self) -> None:
        for bucket in self.buckets:
            bucket.wait()
        if self.architecture.tied_embeddings:
            for bucket in self.embedding_buckets + self.head_buckets:
                if bucket.trained:
                    self.groups.ends.sum(self.groups.dp.own(bucket.gradients))

    def _close(self, buckets: list[Bucket], last: bool) -> None:
        for bucket in buckets:
            # Never put off: autograd would add the next micro-batch's gradients to these in bf16.
            bucket.collect()
            if last:
                self.backlog.do(bucket.start_reduction)

    def _fetched_units(self) -> Iterator[Unit]:
        """Each unit once its weights are up to date. The next one's arrive while it runs, and in the end the head's."""
        groups = [*(unit.buckets for unit in self.units), self.head_buckets]
        for index, unit in enumerate(self.units):
            for bucket in groups[index] + groups[index + 1]:
                bucket.start_gather()
            for bucket in unit.buckets:
                bucket.wait()
            yield unit
        for bucket in self.head_buckets:
            bucket.wait()

    def _context(self, batch: MicroBatch) -> Context:
        return Context(*rope.angles(batch.positions, self._frequencies), batch.spans)

    def _run(self, unit: Unit, inputs: Tensor, trace: Trace) -> Tensor:
        if self.settings.hidden_dropout or self.settings.attention_dropout:
            # Masks follow from where and when they are drawn, so neither recomputing nor resuming needs saved state.
            torch.manual_seed(derive_seed(trace.seed, unit.name))
        return unit.train(inputs, trace.context)


def _embed(table: Table, dropout: float, tokens: Tensor, context: Context) -> Tensor:
    return embed(table, tokens, dropout)


def _norm(norm: nn.Module, hidden: Tensor, context: Context) -> Tensor:
    return norm(hidden)


def _keep_all(block: Block, hidden: Tensor, context: Context) -> Tensor:
    return block(hidden, context)


def _keep_products(block: Block, hidden: Tensor, context: Context) -> Tensor:
    """Keep the results of the linear layers and collectives, and recompute all that lies between them."""
    return checkpoint(block, hidden, context, use_reentrant=False, context_fn=_products_only)


def _products_only() -> tuple:
    return create_selective_checkpoint_contexts([PROJECT, SUM])
