"""The 1F1B schedule, played through without processes."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.layout import Layout
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.pipeline import run, schedule
from tests.support.ranks import run_ranks


class Recorder:
    def __init__(self, stage):
        self.stage, self.exchanges = stage, []

    def exchange(self, sends, receives):
        messages = {(self.stage, peer, int(tensor)) for peer, tensor in sends}
        self.exchanges.append(messages | {(peer, self.stage, int(tensor)) for peer, tensor in receives})


@given(st.integers(1, 8), st.integers(0, 12), st.booleans())
def test_no_deadlock_even_if_a_send_waits_for_its_receiver(stages, micro_batches, training):
    recorders = [Recorder(stage) for stage in range(stages)]
    for recorder in recorders:
        passes = schedule(stages, recorder.stage, micro_batches, training)
        run(passes, recorder, torch.tensor, lambda current, received: torch.tensor(current.micro_batch))
    waiting = [recorder.exchanges for recorder in recorders]
    while any(waiting):
        fronts = [exchanges[0] if exchanges else set() for exchanges in waiting]
        met = {message for front in fronts for message in front if all(message in fronts[at] for at in message[:2])}
        finished = [exchanges for exchanges in waiting if exchanges and exchanges[0] <= met]
        assert met or finished, fronts
        for front in fronts:
            front -= met
        for exchanges in finished:
            exchanges.pop(0)


@pytest.mark.parametrize("micro_batches", [1, 3, 9])
@pytest.mark.parametrize("stage", range(4))
def test_a_stage_holds_no_more_micro_batches_than_stages_remain(stage, micro_batches):
    passes = schedule(4, stage, micro_batches)
    for forward in (True, False):
        assert [each.micro_batch for each in passes if each.forward == forward] == list(range(micro_batches))
    held = list(accumulate(1 if each.forward else -1 for each in passes))
    assert (min(held), max(held)) == (0, min(4 - stage, micro_batches))


def test_neighbours_open_both_directions_at_once_before_any_step(monkeypatch):
    """With one micro-batch, a stage would open two directions while its peer opens one, which hangs NCCL."""
    calls, exchange = [], Group.exchange

    def noted(group, *messages):
        calls.append([[peer for peer, _ in some] for some in messages])
        exchange(group, *messages)

    monkeypatch.setattr(Group, "exchange", noted)
    assert run_ranks(Layout(pp=3), lambda groups: calls) == [[[peers, peers]] for peers in ([1], [0, 2], [1])]
