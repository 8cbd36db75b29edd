"""The GPU's way of running a step, tried on the CPU: compiled blocks, NCCL's calls, and their order."""

from collections import deque
from functools import partial

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend

from megatron_lite.layout import Layout
from megatron_lite.model.kernels import Kernels
from megatron_lite.parallel import collectives, pipeline
from megatron_lite.parallel.stage import Stage
from tests.support import steps
from tests.support.ranks import run_ranks

TOKENS = steps.batches(steps=2)


@pytest.mark.parametrize(
    ("family", "layout", "changes"),
    [
        ("olmo2", Layout(tp=2), {"recompute": "selective"}),
        ("gemma", Layout(), {"frozen": ("matrix",)}),
    ],
)
def test_compiled_blocks_share_one_unbroken_graph_and_train_alike(family, layout, changes):
    model, architecture, weights = steps.start(family)
    settings = steps.settings(compile=True, **changes)

    def run(groups):
        counter = CompileCounterWithBackend("aot_eager")
        torch.compile = partial(torch.compile, backend=counter, fullgraph=True)
        outcome = steps.train(groups, architecture, weights, settings, TOKENS)
        # All blocks, the final norm, and the two passes of the loss.
        assert counter.frame_count == 4
        return outcome

    steps.assert_follows(steps.train_reference(model, settings, TOKENS), architecture, run_ranks(layout, run))


def record_calls(groups, log):
    """Of torch.distributed, which then carries all that shared memory would."""
    groups.tp.memory = groups.dp.memory = None

    def spy(owner, name, group_at):
        original = getattr(owner, name)

        def call(*arguments, **options):
            group = options["group"] if "group" in options else arguments[group_at]
            log.append((name, tuple(dist.get_process_group_ranks(group)), arguments[0].numel()))
            return original(*arguments, **options)

        setattr(owner, name, call)

    def note(owner, name):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: (log.append((name, None, None)), original(*arguments))[1])

    spy(dist, "all_reduce", None)
    spy(collectives, "_all_gather", 2)
    spy(collectives, "_reduce_scatter", None)
    note(Kernels, "add_weight_gradient")
    note(Stage, "_run")


def as_on_nccl(groups, architecture, weights):
    collectives.between_cpus, log = lambda tensor: False, []
    pipeline.schedule = lambda *arguments, whole=pipeline.schedule: whole(*arguments[:4], halves=False)
    record_calls(groups, log)
    return steps.train(groups, architecture, weights, steps.settings(), TOKENS), log


@pytest.fixture(scope="module")
def traced():
    """One KV head for two ranks, a norm across heads, and a tied table."""
    model, architecture, weights = steps.start("olmo2", num_key_value_heads=1, tie_word_embeddings=True)
    outcomes, logs = zip(*run_ranks(Layout(2, 2, 2), as_on_nccl, architecture, weights), strict=True)
    return model, architecture, outcomes, logs


def test_nccls_calls_give_the_same_gradients(traced):
    model, architecture, outcomes, _ = traced
    steps.assert_follows(steps.train_reference(model, steps.settings(), TOKENS), architecture, outcomes)


def test_all_ranks_agree_on_one_order_of_collectives(traced):
    """Even if each call blocked its rank, whatever its group, none would wait for ever."""
    queues = [deque(call for call in log if call[1]) for log in traced[3]]
    assert all(len(queue) > 50 for queue in queues)
    while any(queues):
        fronts = [queue[0] if queue else None for queue in queues]
        ready = {call for call in fronts if call and all(fronts[rank] == call for rank in call[1])}
        assert ready, fronts
        for rank in (rank for call in ready for rank in call[1]):
            queues[rank].popleft()


def test_collectives_start_before_the_work_that_hides_them(traced):
    codes = {("_reduce_scatter", (0, 1)): "s", ("_all_gather", (0, 1)): "g", ("add_weight_gradient", None): "w"}
    codes |= {("_reduce_scatter", (0, 2)): "R", ("_all_gather", (0, 2)): "G", ("_run", None): "f"}
    order = "".join(codes.get(call[:2], "") for call in traced[3][0])
    # Each sublayer backward: the narrowing layer; then the widening one, whose sum starts before its weight's gradient.
    block = "gw" + "gsw" + "gw" + "gsw"
    assert order.endswith(f"{block}R{block}RgR")
    # In the next step, the weights of a unit travel while the one before it runs.
    assert "RGGfsGf" in order


def test_on_a_cpu_a_block_gathers_its_inputs_once():
    deep, shallow = (steps.start("llama2", num_hidden_layers=layers)[1:] for layers in (2, 1))

    def gathers(groups, start):
        log = []
        record_calls(groups, log)
        steps.train(groups, *start, steps.settings(), TOKENS[:1, :2])
        return sum(call[0] == "_all_gather" for call in log)

    # Each sublayer gathers its inputs, and the gradient of its outputs.
    assert run_ranks(Layout(tp=2), lambda groups: gathers(groups, deep) - gathers(groups, shallow)) == [4, 4]
