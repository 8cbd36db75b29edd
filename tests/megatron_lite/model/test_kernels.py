"""Choosing kernels, and our use of apex and Transformer Engine.

Neither library runs without a GPU. The stand-ins here have their signatures and do their documented arithmetic, which
shows that we wire them up as intended. Only tools/gpu_check.py shows that the libraries agree.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import msgspec
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from megatron_lite.errors import UserError
from megatron_lite.layout import Layout
from megatron_lite.model import kernels
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.layers import Linear
from megatron_lite.train import step
from tests.support import steps
from tests.support.ranks import run_ranks

TOKENS = steps.batches(steps=2)
CPU, CUDA = torch.device("cpu"), torch.device("cuda")
calls = Counter()


def multi_tensor_adam(chunk, flag, tensors, rate, beta1, beta2, epsilon, update, mode, bias_correction, decay):
    assert (flag.dtype, mode, bias_correction) == (torch.int32, 1, 1)
    calls["adam"] += 1
    for gradient, weight, first, second in zip(*tensors, strict=True):
        first.lerp_(gradient, 1 - beta1)
        second.lerp_(gradient.square(), 1 - beta2)
        spread = (second / (1 - beta2**update)).sqrt() + epsilon
        weight -= rate * (first / (1 - beta1**update) / spread + decay * weight)


def wgrad_gemm_accum_fp32(inputs, gradient, total):
    assert inputs.is_contiguous() and gradient.is_contiguous()
    calls["accumulate"] += 1
    total += gradient.T @ inputs


class RMSNorm(nn.Module):
    def __init__(self, size, eps=1e-5, zero_centered_gamma=False, dtype=None, device=None):
        super().__init__()
        self.weight, self.eps, self.offset = nn.Parameter(torch.empty(size)), eps, float(zero_centered_gamma)

    def forward(self, hidden):
        calls["norm"] += 1
        return F.rms_norm(hidden, self.weight.shape, self.weight + self.offset, self.eps)


def engine_linear(
    inputs,
    outputs,
    *,
    bias,
    parallel_mode,
    sequence_parallel,
    tp_group,
    tp_size,
    fuse_wgrad_accumulation,
    params_dtype,
    device,
):
    assert fuse_wgrad_accumulation and sequence_parallel and tp_size == tp_group.size()
    shape = {"column": (inputs, outputs // tp_size), "row": (inputs // tp_size, outputs)}[parallel_mode]
    group = Group(tp_group)
    layer = Linear(*shape, bias, parallel_mode == "column", group, lambda total, g, x: total.add_(g.T @ x))
    layer.tp_group = group
    layer.register_forward_hook(lambda *_: calls.update(["fp8 linear" if calls["depth"] else "linear"]))
    return layer


@contextmanager
def autocast(enabled=True, calibrating=False, recipe=None, amax_reduction_group=None):
    assert recipe.reduce_amax == (amax_reduction_group is not None)
    calls["depth"] += 1
    yield
    calls["depth"] -= 1


LIBRARIES = {
    "amp_C": {"multi_tensor_adam": multi_tensor_adam},
    "fused_weight_gradient_mlp_cuda": {"wgrad_gemm_accum_fp32": wgrad_gemm_accum_fp32},
    "apex.multi_tensor_apply": {"multi_tensor_applier": lambda operation, *arguments: operation(65536, *arguments)},
    "apex.normalization": {"FusedRMSNorm": RMSNorm},
    "transformer_engine": {"__version__": "2.21.0"},
    "transformer_engine.common.recipe": {"DelayedScaling": SimpleNamespace},
    "transformer_engine.pytorch": {
        "Linear": engine_linear,
        "RMSNorm": RMSNorm,
        "autocast": autocast,
        "is_fp8_available": lambda return_reason: (True, ""),
        "is_mxfp8_available": lambda return_reason: (False, "Device compute capability 10.0 required."),
    },
}


@pytest.fixture
def libraries(monkeypatch):
    for name, members in LIBRARIES.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))


def train_with(build, family, settings, **config):
    model, architecture, weights = steps.start(family, **config)

    def run(groups):
        step.choose_kernels = build
        return steps.train(groups, architecture, weights, settings, TOKENS), calls

    outcomes, counts = zip(*run_ranks(Layout(tp=2), run), strict=True)
    steps.assert_follows(steps.train_reference(model, settings, TOKENS), architecture, outcomes)
    return +counts[0]


def test_apex_trains_the_same_model(libraries):
    counts = train_with(lambda *arguments: kernels.Apex(*arguments[:3]), "qwen2", steps.settings(kernels="apex"))
    assert set(counts) == {"adam", "accumulate", "norm"}


@pytest.mark.parametrize(("dtype", "by_apex"), [(torch.bfloat16, 1), (torch.float32, 0)], ids=str)
def test_apex_is_not_given_fp32_products_on_a_gpu(dtype, by_apex, libraries):
    apex = kernels.Apex(steps.start("llama2")[1], steps.settings(), torch.device("meta"))
    total = torch.zeros(8, 8, device="meta")
    apex.add_weight_gradient(total, total.to(dtype), total.to(dtype))
    assert calls.pop("accumulate", 0) == by_apex


def test_transformer_engine_trains_the_same_model(libraries):
    settings = steps.settings(fp8="delayed", recompute="full")
    shape = {"hidden_size": 32, "head_dim": 16, "intermediate_size": 32, "num_attention_heads": 5}
    assert set(train_with(kernels.TransformerEngine, "gemma", settings, **shape)) == {"fp8 linear", "norm"}


@pytest.fixture
def choose(monkeypatch):
    """On a GPU that is only named, with nothing put on it."""
    architecture, zeros = steps.start("llama2")[1], torch.zeros
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(kernels, "_addmm_widens", lambda device: True)
    monkeypatch.setattr(torch, "zeros", lambda *size, device, **options: zeros(*size, **options))

    def choose(device=CUDA, **changes):
        settings = msgspec.structs.replace(steps.settings(precision="bf16"), **changes)
        return kernels.choose_kernels(architecture, settings, device, None)

    return choose


def test_the_default_falls_back_to_torch_and_says_so(choose, monkeypatch):
    monkeypatch.setitem(sys.modules, "amp_C", None)
    assert choose(document_attention=True).describe()[1] == (
        "kernels: torch, since apex with its CUDA extensions cannot be imported; "
        "attention: variable-length flash; compiled: each block and loss"
    )
    assert not choose(document_attention=True, attention_dropout=0.1).compiles_blocks


def test_the_default_takes_what_is_there(choose, libraries):
    assert (choose().name, choose().compiles_blocks) == ("apex", True)
    assert not choose(kernels="apex").compiles_blocks
    assert choose(fp8="delayed").name == "Transformer Engine 2.21.0 with FP8 (delayed)"
    with choose(fp8="delayed").forward_context():
        assert calls["depth"] == 1
    assert (choose(CPU).name, choose(CPU).compiles) == ("torch", False)


@pytest.mark.parametrize(
    ("absent", "changes", "message"),
    [
        ("amp_C", {"kernels": "apex"}, "Build NVIDIA's apex"),
        ("transformer_engine.pytorch", {"fp8": "current"}, r"pip install 'tapeflow\[transformer-engine\]'"),
        (None, {"kernels": "apex", "device": CPU}, "need a GPU"),
        (None, {"fp8": "delayed", "kernels": "torch"}, "FP8 needs bf16 and Transformer Engine"),
        (None, {"fp8": "mxfp8"}, "capability 10.0"),
        (None, {"kernels": "transformer-engine", "recompute": "selective"}, "Recompute 'full'"),
    ],
)
def test_what_cannot_run_is_refused(absent, changes, message, choose, libraries, monkeypatch):
    if absent:
        monkeypatch.setitem(sys.modules, absent, None)
    with pytest.raises(UserError, match=message):
        choose(**changes)
