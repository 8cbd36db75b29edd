"""Parameters in flat buffers, so that one collective serves a whole block and its ranks can share it evenly."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from megatron_lite.architecture import Shape
from megatron_lite.layout import ALIGNMENT, Box, Piece, box_shape, box_slices, round_up
from megatron_lite.parallel.collectives import Pending
from megatron_lite.parallel.groups import Groups


@dataclass(frozen=True)
class Slot:
    """A parameter of a module, and the pieces that are stacked in its rows."""

    module: nn.Module
    path: str
    pieces: list[Piece]


class Bucket:
    """Moves the given parameters into one buffer. If trained, each gets an fp32 gradient as `main_grad`."""

    def __init__(
        self, slots: list[Slot], trained: bool, dtype: torch.dtype, groups: Groups, shared: dict[str, Shape]
    ) -> None:
        """`shared` has the shapes of the logical tensors that tensor-parallel ranks hold in more than one copy."""
        self.groups, self.trained = groups, trained
        sizes = [round_up(sum(piece.size for piece in slot.pieces), ALIGNMENT) for slot in slots]
        total = round_up(max(sum(sizes), 1), ALIGNMENT * groups.dp.size)
        self.weights = torch.zeros(total, dtype=dtype, device=groups.device)
        self.gradients = torch.zeros(total if trained else 0, device=groups.device)
        self.parameters: list[nn.Parameter] = []
        self.places: list[tuple[Piece, int]] = []
        for index, slot in enumerate(slots):
            self._adopt(slot, sum(sizes[:index]))
        self._shared = [(piece, start, shared[piece.name]) for piece, start in self.places if piece.name in shared]
        self._pending: Pending | None = None
        # Whether the data-parallel ranks have changed their parts of the weights since they last exchanged them.
        self.stale = False

    def _adopt(self, slot: Slot, start: int) -> None:
        shape = slot.module.get_parameter(slot.path).shape
        span = slice(start, start + shape.numel())
        parameter = nn.Parameter(self.weights[span].view(shape), requires_grad=self.trained)
        if self.trained:
            # Transformer Engine looks for this very name.
            parameter.main_grad = self.gradients[span].view(shape)  # type: ignore[attr-defined]
        owner, _, leaf = slot.path.rpartition(".")
        setattr(slot.module.get_submodule(owner), leaf, parameter)
        self.parameters.append(parameter)
        for piece in slot.pieces:
            self.places.append((piece, start))
            start += piece.size

    def own_pieces(self) -> Iterator[tuple[Piece, slice]]:
        """What lies in this data-parallel rank's part of the buffer, and where in that part."""
        size = len(self.weights) // self.groups.dp.size
        first = size * self.groups.dp.rank
        for piece, start in self.places:
            at = max(first, start)
            for box in flat_boxes(piece.box, at - start, min(first + size - start, piece.size)):
                count = math.prod(box_shape(box))
                yield Piece(piece.name, box, piece.owned), slice(at - first, at - first + count)
                at += count

    def collect(self) -> None:
        """Add to the totals whatever gradients autograd has left on the parameters."""
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.main_grad.add_(parameter.grad)  # type: ignore[attr-defined]
                parameter.grad = None

    def start_reduction(self) -> None:
        """Call it once the step's last micro-batch has passed. It runs while earlier blocks do their backward pass."""
        if self.trained:
            self._sum_shared()
            self._pending = self.groups.dp.start_scatter_sum_in_place(self.gradients)

    def start_gather(self) -> None:
        if self.stale:
            self._pending, self.stale = self.groups.dp.start_gather_in_place(self.weights), False

    def wait(self) -> None:
        if self._pending is not None:
            self._pending()
            self._pending = None

    def _sum_shared(self) -> None:
        """Each copy of a norm saw only some tokens, and each copy of a KV head only some queries."""
        if not self._shared:
            return
        sizes = [math.prod(shape) for _, _, shape in self._shared]
        wholes = self.gradients.new_zeros(sum(sizes))
        pairs = [
            (whole.view(shape)[box_slices(piece.box)], self.gradients[start : start + piece.size].view(piece.shape))
            for (piece, start, shape), whole in zip(self._shared, wholes.split(sizes), strict=True)
        ]
        for within_whole, own in pairs:
            within_whole.copy_(own)
        self.groups.tp.sum(wholes)
        for within_whole, own in pairs:
            own.copy_(within_whole)


def flat_boxes(box: Box, start: int, stop: int) -> list[Box]:
    """Elements `start` to `stop` of a vector or matrix as boxes: the end of a row, whole rows, the start of a row."""
    if start >= stop:
        return []
    if len(box) == 1:
        return [((box[0][0] + start, box[0][0] + stop),)]
    (top, _), (left, right) = box
    width = right - left
    row, column = divmod(start, width)
    if column == 0 and (rows := (stop - start) // width):
        return [((top + row, top + row + rows), (left, right)), *flat_boxes(box, start + rows * width, stop)]
    count = min(width - column, stop - start)
    return [((top + row, top + row + 1), (left + column, left + column + count)), *flat_boxes(box, start + count, stop)]
