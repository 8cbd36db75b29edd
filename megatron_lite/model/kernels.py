"""The one place that chooses what computes: torch's own kernels, apex's or Transformer Engine's.

All of them work on the same tensors, so a checkpoint does not depend on the choice.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from megatron_lite.architecture import Architecture
from megatron_lite.model import cpu
from megatron_lite.model.norm import Norm
from megatron_lite.settings import Precision, StepSettings

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that fits wins.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def peak_flops(device: torch.device, precision: Precision) -> float | None:
    if device.type != "cuda" or precision != "bf16":
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak * 1e12 for model, peak in _PEAKS.items() if model in name), None)


@dataclass(frozen=True)
class AdamState:
    """Flat fp32 tensors that share a weight decay."""

    weights: list[Tensor]
    gradients: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    weight_decay: float


class Kernels:
    """torch's kernels. The other libraries replace some of them."""

    name = "torch"
    compiles = True
    token_multiple = 1

    def __init__(self, settings: StepSettings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        native = device.type != "cpu" or cpu.has_native_bf16()
        self.dtype = torch.bfloat16 if settings.precision == "bf16" and native else torch.float32

    def norm(self, architecture: Architecture, size: int) -> nn.Module:
        return Norm(architecture, size)

    def linear(self, inputs: int, outputs: int, bias: bool, widens: bool, group: Any) -> nn.Module | None:
        """A library's own tensor-parallel layer of this local shape, if it has one."""
        return None

    def forward_context(self, group: Any) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def add_weight_gradient(self, total: Tensor, gradient: Tensor, inputs: Tensor) -> None:
        """Add `gradient.T @ inputs` to an fp32 total."""
        if total.is_cpu:
            cpu.add_product(total, gradient.T, inputs)
        elif total.is_cuda and inputs.dtype != total.dtype:
            torch.addmm(total, gradient.T, inputs, torch.float32, out=total)
        else:
            total.add_(gradient.T @ inputs)

    def adam(self, state: AdamState, update: int, learning_rate: float, gradient_scale: float) -> None:
        """Make the `update`-th AdamW update, counted from 1, from the gradients times `gradient_scale`."""
        done = torch.full((len(state.weights),), update - 1.0, device=self.device)
        adamw(
            state.weights,
            state.gradients,
            state.exp_avgs,
            state.exp_avg_sqs,
            [],
            list(done),
            fused=True,
            grad_scale=None if gradient_scale == 1 else torch.full((), 1 / gradient_scale, device=self.device),
            amsgrad=False,
            beta1=self.settings.beta1,
            beta2=self.settings.beta2,
            lr=learning_rate,
            weight_decay=state.weight_decay,
            eps=self.settings.epsilon,
            maximize=False,
        )


def choose_kernels(settings: StepSettings, device: torch.device) -> Kernels:
    return Kernels(settings, device)
