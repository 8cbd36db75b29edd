"""Real model sizes on the meta device, which takes the GPU's branches without memory or arithmetic."""

import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_lite.costs import flops_per_token, memory_per_rank
from megatron_lite.families import new_architecture
from megatron_lite.layout import Layout
from megatron_lite.parallel import collectives
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.groups import Groups
from megatron_lite.settings import StepSettings
from megatron_lite.train.step import ParallelModel

COMMON = {"head_size": 128, "vocab_size": 32_000}
LLAMA_7B = new_architecture("llama2", layers=32, hidden_size=4096, ffn_size=11_008, heads=32, kv_heads=32, **COMMON)
LLAMA_70B = new_architecture("llama2", layers=80, hidden_size=8192, ffn_size=28_672, heads=64, kv_heads=8, **COMMON)
OLMO_1B = new_architecture(
    "olmo2", layers=16, hidden_size=2048, ffn_size=8192, heads=16, kv_heads=16, head_size=128, vocab_size=100_352
)
# On the meta device torch's dense attention takes its unfused path, so these keep documents apart.
FLASH = {"precision": "bf16", "document_attention": True, "eod_token": 0}


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.now, self.peak = set(), 0, 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.live:
                self.live.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self.free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def free(self, key, size):
        self.live.remove(key)
        self.now -= size


@pytest.fixture(autouse=True)
def silent_peers(monkeypatch):
    for owner, name in [
        (dist, "all_reduce"),
        (collectives, "_all_gather"),
        (collectives, "_reduce_scatter"),
        (Group, "exchange"),
    ]:
        monkeypatch.setattr(owner, name, lambda *arguments, **options: None)


def one_rank_of(layout, stage=0):
    def group(size, rank=0):
        return Group(SimpleNamespace(rank=lambda: rank, size=lambda: size))

    sizes = group(layout.world_size), group(layout.tp), group(layout.pp, stage), group(layout.dp), group(1)
    return Groups(layout, torch.device("meta"), *sizes)


@pytest.mark.parametrize(
    ("architecture", "layout", "recompute"),
    [
        (OLMO_1B, Layout(), "none"),
        (LLAMA_7B, Layout(2, 4, 1), "none"),
        (LLAMA_7B, Layout(1, 4, 2), "selective"),
        (LLAMA_70B, Layout(8, 8, 2), "none"),
        (LLAMA_70B, Layout(8, 8, 1), "full"),
    ],
    ids=lambda value: str(getattr(value, "layers", value)),
)
def test_the_memory_estimate_is_a_close_upper_bound(architecture, layout, recompute):
    settings, peaks = StepSettings(recompute=recompute, **FLASH), []
    for stage in {0, layout.pp - 1}:
        with PeakMemory() as memory:
            model = ParallelModel(architecture, one_rank_of(layout, stage), settings)
            model.find_gradients(np.ones((2, 4097), int), None, 0)
        peaks.append(memory.peak)
    estimate = memory_per_rank(architecture, layout, settings, 4096, 2)
    assert 0.9 * estimate.total < max(peaks) <= estimate.total < 80e9


def test_state_shrinks_with_each_kind_of_parallelism():
    def held(layout):
        shards = ParallelModel(LLAMA_7B, one_rank_of(layout), StepSettings(**FLASH)).optimizer.shards
        weights = sum(shard.bucket.weights.nbytes + shard.bucket.gradients.nbytes for shard in shards)
        return weights, sum(tensor.nbytes for shard in shards for tensor in shard.state.values())

    count = LLAMA_7B.parameter_count()
    assert held(Layout()) == pytest.approx((6 * count, 12 * count), rel=1e-3)
    assert held(Layout(4, 2, 3)) == pytest.approx((6 * count / 8, 12 * count / 24), rel=1e-3)


@pytest.mark.parametrize("head_size", [128, 84], ids=["aligned", "padded"])
@pytest.mark.parametrize(("changes", "graphs"), [({}, 5), ({"document_attention": False}, 4)], ids=["varlen", "dense"])
def test_gpu_attention_compiles_unbroken_for_any_number_of_documents(changes, graphs, head_size, monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    torch._dynamo.reset()
    shape = COMMON | {"head_size": head_size}
    architecture = new_architecture("qwen3", layers=2, hidden_size=64, ffn_size=128, heads=4, kv_heads=2, **shape)
    model = ParallelModel(architecture, one_rank_of(Layout(2)), StepSettings(compile=True, **FLASH | changes))
    for documents in range(1, 6):
        model.find_gradients((np.arange(33) >= documents)[None], None, 0)
    # The block, the final norm and the loss's two passes; and the block once more, with a variable number of documents.
    assert counter.frame_count == graphs


@pytest.mark.parametrize(("tp", "compiled"), [(2, "each block"), (3, "rotary, gate")])
def test_blocks_are_compiled_only_if_every_rank_has_a_head(tp, compiled):
    architecture = new_architecture("llama2", layers=1, hidden_size=64, ffn_size=128, heads=2, kv_heads=1, **COMMON)
    model = ParallelModel(architecture, one_rank_of(Layout(tp)), StepSettings(compile=True, **FLASH))
    assert model.describe()[2].endswith(f"compiled: {compiled} and loss")


def test_flops_are_six_per_weight_and_attention():
    weights = 6_738_415_616 - 32_000 * 4096 - 65 * 4096
    assert flops_per_token(LLAMA_7B, 4096) == 6 * weights + 12 * 32 * 4096 * 4096
