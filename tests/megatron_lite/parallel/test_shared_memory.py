"""Collectives through shared memory against their definitions, and gloo where memory cannot be shared."""

import errno
import os
import random
import socket
import time

import pytest
import torch

from megatron_lite.layout import Layout
from megatron_lite.parallel import shared_memory
from megatron_lite.train.failures import _PEER_GONE
from tests.support import steps
from tests.support.ranks import run_ranks


def terms(ranks, rows, dtype, seed):
    """What each rank contributes."""
    return torch.randn(ranks, ranks * rows, 5, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize("ranks", [2, 3])
def test_any_run_of_collectives_gives_the_defined_results(ranks, monkeypatch):
    """Up to dozens of rounds each, several under way at once, and ranks that dawdle at different moments."""
    monkeypatch.setattr(shared_memory, "_OUTBOX_BYTES", 256)
    # As in conda's Python.
    monkeypatch.delattr(os, "memfd_create", raising=False)

    def run(groups):
        group, common, own, started = groups.tp, random.Random(0), random.Random(groups.tp.rank), []
        assert group.memory
        for seed in range(300):
            dtype = common.choice([torch.float32, torch.bfloat16, torch.float64])
            everyone = terms(ranks, common.choice([0, 1, 4, 23]), dtype, seed)
            mine, total = everyone[group.rank].clone(), everyone.double().sum(0).to(dtype)
            parts = torch.cat([tensor.chunk(ranks)[rank] for rank, tensor in enumerate(everyone)])
            start, expected = common.choice(
                [
                    (group.start_gather, everyone.flatten(0, 1)),
                    (group.start_gather_in_place, parts),
                    (group.start_scatter_sum, group.own(total)),
                    (group.start_scatter_sum_in_place, group.own(total)),
                    (lambda tensor: group.sum(tensor).clone, total),
                ]
            )
            time.sleep(own.choice([0, 0, 0, 0.002]))
            started.append((start(mine), expected))
            while started and (own.random() < 0.5 or seed == 299):
                pending, expected = started.pop(own.randrange(len(started)))
                torch.testing.assert_close(pending(), expected, atol=1e-6, rtol=0)
        return len(started)

    assert run_ranks(Layout(tp=ranks), run) == [0] * ranks


def test_ranks_that_disagree_on_a_size_fail():
    with pytest.raises(RuntimeError, match="ranks disagree on a collective"):
        run_ranks(Layout(tp=2), lambda groups: groups.tp.start_gather(torch.zeros(4 + groups.tp.rank))())


@pytest.mark.parametrize("delay", [0, 0.3], ids=["while waiting", "before posting"])
def test_a_rank_that_dies_is_noticed_at_once(delay):
    def run(groups):
        if groups.tp.rank:
            time.sleep(0.3 - delay)
            os._exit(0)
        time.sleep(delay)
        groups.tp.start_gather(torch.zeros(4))()

    with pytest.raises(RuntimeError, match=_PEER_GONE):
        run_ranks(Layout(tp=2), run)


@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [
        (socket.socket, "connect", errno.ECONNREFUSED),
        (os, "ftruncate", errno.EFBIG),
        (socket, "recv_fds", errno.EMFILE),
    ],
    ids=["on another machine", "with no memory to share", "out of file descriptors"],
)
def test_a_group_with_one_such_rank_trains_alike_over_gloo(owner, name, number, monkeypatch):
    original = getattr(owner, name)

    def failing(*arguments):
        if os.environ["RANK"] == "0":
            raise OSError(number, os.strerror(number))
        return original(*arguments)

    def run(groups):
        outcome = steps.train(groups, architecture, weights, steps.settings(), tokens)
        return outcome, (groups.tp.memory is not None, groups.dp.memory is not None)

    (model, architecture, weights), tokens = steps.start("olmo2"), steps.batches(steps=2)
    monkeypatch.setattr(owner, name, failing)
    outcomes, shared = zip(*run_ranks(Layout(tp=2, dp=2), run), strict=True)
    assert shared == ((False, False), (False, True), (True, False), (True, True))
    steps.assert_follows(steps.train_reference(model, steps.settings(), tokens), architecture, outcomes)
