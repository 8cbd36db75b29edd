"""The 1F1B pipeline: a schedule that is plain data, and the loop that follows it. One stage takes the same path."""

from collections import deque
from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor

from megatron_lite.parallel.collectives import Group


class Pass(NamedTuple):
    """A stage receives from `source`, works on a micro-batch, and sends to `target`. None is nobody.

    A backward pass is either whole, or comes in two halves: the gradient of the inputs, and later of the weights.
    """

    kind: Literal["forward", "backward", "inputs", "weights"]
    micro_batch: int
    source: int | None = None
    target: int | None = None


def schedule(stages: int, stage: int, micro_batches: int, training: bool = True, halves: bool = False) -> list[Pass]:
    """A stage runs ahead by the number of stages after it, then alternates, so it holds few micro-batches at a time.

    With `halves`, the weights' gradients, which no stage waits for, lag by the number of stages before this one. They
    fill the time in which those finish, and no stage holds more micro-batches than the first. This is ZB-H1, from
    "Zero Bubble Pipeline Parallelism" by Qi, Wan, Huang and Lin.
    """
    before, after = stage - 1 if stage else None, stage + 1 if stage + 1 < stages else None
    forwards = [Pass("forward", index, before, after) for index in range(micro_batches)]
    if not training:
        return forwards
    ahead = stages - stage - 1
    passes = forwards[:ahead]
    lagging: deque[Pass] = deque()
    for index in range(micro_batches):
        passes += forwards[ahead + index : ahead + index + 1]
        if halves and stage:
            passes.append(Pass("inputs", index, after, before))
            lagging.append(Pass("weights", index))
            if len(lagging) > stage:
                passes.append(lagging.popleft())
        else:
            passes.append(Pass("backward", index, after, before))
    return [*passes, *lagging]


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
    group.finish_sends()
