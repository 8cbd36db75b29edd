"""The 1F1B schedule, played through without processes."""

import time
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.layout import Layout
from megatron_lite.model import cpu
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.pipeline import run, schedule
from tests.support import steps
from tests.support.ranks import run_ranks


class Recorder:
    def __init__(self, stage):
        self.stage, self.exchanges = stage, []

    def exchange(self, sends, receives):
        messages = {(self.stage, peer, int(tensor)) for peer, tensor in sends}
        self.exchanges.append(messages | {(peer, self.stage, int(tensor)) for peer, tensor in receives})

    def finish_sends(self):
        pass


@given(st.integers(1, 8), st.integers(0, 12), st.booleans(), st.booleans())
def test_no_deadlock_even_if_a_send_waits_for_its_receiver(stages, micro_batches, training, halves):
    recorders = [Recorder(stage) for stage in range(stages)]
    for recorder in recorders:
        passes = schedule(stages, recorder.stage, micro_batches, training, halves)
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
    for kind in ("forward", "backward"):
        assert [each.micro_batch for each in passes if each.kind == kind] == list(range(micro_batches))
    held = list(accumulate(1 if each.kind == "forward" else -1 for each in passes))
    assert (min(held), max(held)) == (0, min(4 - stage, micro_batches))


@given(st.integers(2, 8), st.integers(1, 12), st.data())
def test_in_halves_no_stage_holds_more_than_the_first(stages, micro_batches, data):
    passes = schedule(stages, data.draw(st.integers(1, stages - 1)), micro_batches, halves=True)
    for index in range(micro_batches):
        assert [each.kind for each in passes if each.micro_batch == index] == ["forward", "inputs", "weights"]
    assert [each.micro_batch for each in passes if each.kind == "weights"] == list(range(micro_batches))
    held = accumulate({"forward": 1, "inputs": 0, "weights": -1}[each.kind] for each in passes)
    assert max(held) == min(stages, micro_batches)


def duration(stages, micro_batches, halves):
    """Of a step in which a forward pass, and each half of a backward pass, takes one unit of time."""
    waiting = [schedule(stages, stage, micro_batches, halves=halves) for stage in range(stages)]
    clocks, sent = [0] * stages, {}
    while any(waiting):
        for stage, passes in enumerate(waiting):
            while passes and (passes[0].source is None or (passes[0].source, stage, passes[0].micro_batch) in sent):
                kind, index, source, target = passes.pop(0)
                start = max(clocks[stage], sent.get((source, stage, index), 0))
                clocks[stage] = sent[stage, target, index] = start + 1 + (kind == "backward")
    return max(clocks)


@given(st.integers(1, 8), st.integers(8, 20))
def test_halves_leave_a_third_of_the_idle_time(stages, micro_batches):
    idle = [duration(stages, micro_batches, halves) - 3 * micro_batches for halves in (False, True)]
    assert idle == [3 * (stages - 1), stages - 1]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_halves_change_no_bit_of_the_result(precision, monkeypatch):
    monkeypatch.setattr(cpu, "has_native_bf16", lambda: True)
    start, tokens = steps.start("qwen2", num_hidden_layers=3, tie_word_embeddings=True)[1:], steps.batches(steps=1)

    def run(groups, halves):
        model = steps.loaded(groups, *start, steps.settings(micro_batch_size=1, precision=precision))
        assert model.stage.backward_in_halves
        model.stage.backward_in_halves = halves
        result = model.train_step(steps.own_rows(groups, tokens[0]), learning_rate=steps.RATE, step=0)
        return result, [values.tobytes() for _, _, values in steps.snapshot(model)]

    assert all(run_ranks(Layout(pp=3, dp=2), lambda groups: run(groups, True) == run(groups, False)))


def test_a_stage_does_not_leave_before_a_slow_neighbour_has_all_it_sent():
    def follow(groups):
        def compute(current, received):
            if received is not None:
                time.sleep(0.02)
                arrived.append(int(received))
            return torch.tensor([current.micro_batch])

        arrived = []
        run(schedule(2, groups.pp.rank, 9, training=False), groups.pp, lambda index: torch.tensor([-1]), compute)
        return arrived, len(groups.pp._unfinished_sends)

    assert run_ranks(Layout(pp=2), follow) == [([], 0), (list(range(9)), 0)]


def test_neighbours_open_both_directions_at_once_before_any_step(monkeypatch):
    """With one micro-batch, a stage would open two directions while its peer opens one, which hangs NCCL."""
    calls, exchange = [], Group.exchange

    def noted(group, *messages):
        calls.append([[peer for peer, _ in some] for some in messages])
        exchange(group, *messages)

    monkeypatch.setattr(Group, "exchange", noted)
    assert run_ranks(Layout(pp=3), lambda groups: calls) == [[[peers, peers]] for peers in ([1], [0, 2], [1])]
