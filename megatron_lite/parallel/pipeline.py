"""The 1F1B pipeline: a schedule that is plain data, and the loop that follows it. One stage takes the same path."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from megatron_lite.parallel.collectives import Group


class Pass(NamedTuple):
    """A stage receives from `source`, runs a micro-batch one way, and sends to `target`. None is nobody."""

    forward: bool
    micro_batch: int
    source: int | None
    target: int | None


def schedule(stages: int, stage: int, micro_batches: int, training: bool = True) -> list[Pass]:
    """A stage runs ahead by the number of stages after it, then alternates, so it holds few micro-batches at a time."""
    before, after = stage - 1 if stage else None, stage + 1 if stage + 1 < stages else None
    forwards = [Pass(True, index, before, after) for index in range(micro_batches)]
    if not training:
        return forwards
    ahead = stages - stage - 1
    passes = forwards[:ahead]
    for index in range(micro_batches):
        passes += [*forwards[ahead + index : ahead + index + 1], Pass(False, index, after, before)]
    return passes


def run(
    passes: list[Pass],
    group: Group,
    make_buffer: Callable[[int], Tensor],
    compute: Callable[[Pass, Tensor | None], Tensor | None],
) -> None:
    """What one pass sends travels together with what the next one receives."""
    sends: list[tuple[int, Tensor]] = []
    for current in passes:
        receives = [] if current.source is None else [(current.source, make_buffer(current.micro_batch))]
        group.exchange(sends, receives)
        result = compute(current, receives[0][1] if receives else None)
        sends = [] if current.target is None or result is None else [(current.target, result.detach().contiguous())]
    group.exchange(sends, [])
