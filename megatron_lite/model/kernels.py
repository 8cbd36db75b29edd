"""The one place that chooses what computes: torch's own kernels, apex's or Transformer Engine's.

All of them work on the same tensors, so a checkpoint does not depend on the choice. docs/gpu.md names the versions
of the two libraries whose source these calls follow.
"""

import contextlib
import importlib
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from megatron_lite.architecture import Architecture
from megatron_lite.errors import UserError
from megatron_lite.model import cpu
from megatron_lite.model.attention import USES_CUDNN, flash_can_run
from megatron_lite.model.norm import Norm
from megatron_lite.settings import Precision, StepSettings

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that fits wins.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
# Each recipe's class, Transformer Engine's test for it, and what the sides of a product must be multiples of.
_FP8_RECIPES = {
    "delayed": ("DelayedScaling", "is_fp8_available", 16),
    "current": ("Float8CurrentScaling", "is_fp8_available", 16),
    "block": ("Float8BlockScaling", "is_fp8_block_scaling_available", 128),
    "mxfp8": ("MXFP8BlockScaling", "is_mxfp8_available", 32),
}


def peak_flops(device: torch.device, precision: Precision) -> float:
    """What MFU is a share of: the data sheet's figure for a known GPU, or else the best of a few timed products."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and precision == "bf16" else ""
    if known := [peak for model, peak in _PEAKS.items() if model in name]:
        return known[0] * 1e12
    side = 4096 if device.type == "cuda" else 768
    square = torch.linspace(-1, 1, side**2, device=device).view(side, side).to(compute_dtype(device, precision))
    seconds = timeit.repeat(lambda: cpu.matmul(square, square.T)[0, 0].item(), number=1, repeat=5)
    return 2 * side**3 / min(seconds)


def compute_dtype(device: torch.device, precision: Precision) -> torch.dtype:
    native = device.type != "cpu" or cpu.has_native_bf16()
    return torch.bfloat16 if precision == "bf16" and native else torch.float32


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
    # What a rank's number of tokens must be a multiple of.
    token_multiple = 1

    def __init__(self, architecture: Architecture, settings: StepSettings, device: torch.device) -> None:
        self.architecture, self.settings, self.device = architecture, settings, device
        self.dtype = compute_dtype(device, settings.precision)
        self.flash = flash_can_run(device, self.dtype, architecture.head_size, settings.attention_dropout)
        self.compiles = device.type == "cuda" if settings.compile is None else settings.compile
        # Attention one document at a time would be another graph for every batch.
        traceable = self.flash or not (settings.document_attention or architecture.window)
        self.compiles_blocks = (
            self.compiles and traceable and settings.kernels in ("auto", "torch") and not settings.fp8
        )
        self._adds_in_product = device.type == "cuda" and _addmm_widens(device)
        if device.type == "cuda":
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def describe(self) -> list[str]:
        if self.settings.precision == "fp32":
            precision = "fp32"
        elif self.dtype == torch.bfloat16:
            precision = "bf16, with gradients and master weights in fp32"
        else:
            precision = "bf16 weights, computed in fp32 since this CPU has no bf16 arithmetic"
        flash = "cuDNN or flash" if USES_CUDNN else "flash"
        attention = "fused" if self.device.type == "cpu" else flash if self.flash else "torch's choice"
        if self.settings.document_attention or self.architecture.window:
            attention = "variable-length flash" if self.flash else f"{attention}, one document or band at a time"
        compiled = "each block" if self.compiles_blocks else "rotary, gate" if self.compiles else "nothing"
        return [
            f"precision: {precision}",
            f"kernels: {self.name}; attention: {attention}; compiled: {compiled}{' and loss' * self.compiles}",
        ]

    def norm(self, size: int) -> nn.Module:
        return Norm(self.architecture, size)

    def linear(self, inputs: int, outputs: int, bias: bool, widens: bool) -> nn.Module | None:
        """A library's own tensor-parallel layer of this local shape, if it has one."""
        return None

    def fuse(self, function: Callable) -> Callable:
        """Where a block cannot be compiled whole, its elementwise parts still can."""
        return torch.compile(function) if self.compiles and not self.compiles_blocks else function

    def forward_context(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def add_weight_gradient(self, total: Tensor, gradient: Tensor, inputs: Tensor) -> None:
        """Add `gradient.T @ inputs` to an fp32 total."""
        if total.is_cpu:
            cpu.add_product(total, gradient.T, inputs)
        elif self._adds_in_product and inputs.dtype != total.dtype and total.numel():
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


def _addmm_widens(device: torch.device) -> bool:
    """Whether torch adds a bf16 product to an fp32 matrix in one kernel. Older releases refuse the mix of types."""
    total, factor = torch.ones(8, 8, device=device), torch.ones(8, 8, dtype=torch.bfloat16, device=device)
    try:
        torch.addmm(total, factor.T, factor, torch.float32, out=total)
    except RuntimeError:
        return False
    return bool((total == 9).all())


class Apex(Kernels):
    """Adam; and, outside compiled blocks, the norm and the accumulation of weight gradients."""

    name = "apex"

    def __init__(self, architecture: Architecture, settings: StepSettings, device: torch.device) -> None:
        super().__init__(architecture, settings, device)
        self._adam = _import("amp_C").multi_tensor_adam
        self._accumulate = _import("fused_weight_gradient_mlp_cuda").wgrad_gemm_accum_fp32
        self._apply = _import("apex.multi_tensor_apply").multi_tensor_applier
        self._norm = _import("apex.normalization").FusedRMSNorm
        self._overflow = torch.zeros(1, dtype=torch.int32, device=device)

    def norm(self, size: int) -> nn.Module:
        # apex has no gain of 1 + weight, and the compiler fuses torch's norm with its neighbours.
        if self.compiles_blocks or self.architecture.norm_style == "gemma":
            return super().norm(size)
        return self._norm(size, eps=self.architecture.norm_epsilon)

    def add_weight_gradient(self, total: Tensor, gradient: Tensor, inputs: Tensor) -> None:
        if inputs.dtype == torch.float32 and not inputs.is_cpu:
            # apex would allow cuBLAS to round them to fp16, in which small gradients vanish.
            super().add_weight_gradient(total, gradient, inputs)
        elif total.numel():
            # It reads raw memory, whatever the strides say.
            self._accumulate(inputs.contiguous(), gradient.contiguous(), total)

    def adam(self, state: AdamState, update: int, learning_rate: float, gradient_scale: float) -> None:
        if gradient_scale != 1:
            for gradient in state.gradients:
                gradient.mul_(gradient_scale)
        tensors = [state.gradients, state.weights, state.exp_avgs, state.exp_avg_sqs]
        rates = (learning_rate, self.settings.beta1, self.settings.beta2, self.settings.epsilon)
        decoupled_decay = bias_correction = 1
        self._apply(
            self._adam, self._overflow, tensors, *rates, update, decoupled_decay, bias_correction, state.weight_decay
        )


class TransformerEngine(Kernels):
    """The blocks' linear layers, with their own collectives and optionally in FP8, and the norms of hidden states."""

    def __init__(self, architecture: Architecture, settings: StepSettings, device: torch.device, group: Any) -> None:
        super().__init__(architecture, settings, device)
        self._group = group
        if settings.recompute == "selective":
            raise UserError("Transformer Engine's layers cannot be recomputed selectively. Recompute 'full' or 'none'.")
        self._library, self._recipe = _import("transformer_engine.pytorch"), None
        self.name = f"Transformer Engine {_import('transformer_engine').__version__}"
        if settings.fp8:
            recipe, test, self.token_multiple = _FP8_RECIPES[settings.fp8]
            available, reason = getattr(self._library, test)(return_reason=True)
            if not available:
                raise UserError(
                    f"this GPU cannot run the FP8 recipe '{settings.fp8}': {reason} Choose another, or none."
                )
            # Ranks that gather each other's FP8 activations share their scales. With no group, it would be all ranks.
            options = {"reduce_amax": group is not None} if settings.fp8 == "delayed" else {}
            self._recipe = getattr(_import("transformer_engine.common.recipe"), recipe)(**options)
            self.name += f" with FP8 ({settings.fp8})"

    def norm(self, size: int) -> nn.Module:
        epsilon, centred = self.architecture.norm_epsilon, self.architecture.norm_style == "gemma"
        return self._library.RMSNorm(
            size, eps=epsilon, zero_centered_gamma=centred, dtype=self.dtype, device=self.device
        )

    def linear(self, inputs: int, outputs: int, bias: bool, widens: bool) -> nn.Module:
        if not (inputs and outputs) or inputs % self.token_multiple or outputs % self.token_multiple:
            raise UserError(
                f"{self.name} cannot run a layer of {inputs} x {outputs}: both must be positive multiples of "
                f"{self.token_multiple}. Lower TP, or choose other kernels."
            )
        # It wants the whole layer's size and divides that evenly, so it is told of a layer of shares like this one.
        group, ranks = self._group, 1 if self._group is None else self._group.size()
        return self._library.Linear(
            inputs if widens else inputs * ranks,
            outputs * ranks if widens else outputs,
            bias=bias,
            parallel_mode=None if group is None else "column" if widens else "row",
            sequence_parallel=group is not None,
            tp_group=group,
            tp_size=ranks,
            fuse_wgrad_accumulation=True,
            params_dtype=self.dtype,
            device=self.device,
        )

    def forward_context(self) -> contextlib.AbstractContextManager:
        if self._recipe is None:
            return contextlib.nullcontext()
        return self._library.autocast(enabled=True, recipe=self._recipe, amax_reduction_group=self._group)


class MissingLibrary(UserError):
    pass


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError, RuntimeError) as error:
        remedy = (
            "Install it with: pip install 'tapeflow[transformer-engine]'"
            if name.startswith("transformer_engine")
            else "Build NVIDIA's apex with its CUDA extensions (PyPI's 'apex' is something else)"
        )
        raise MissingLibrary(f"cannot import {name} ({error}). {remedy}, or choose the 'torch' kernels.") from None


def choose_kernels(architecture: Architecture, settings: StepSettings, device: torch.device, group: Any) -> Kernels:
    """`group` is the process group of tensor parallelism, if there is one."""
    choice = "transformer-engine" if settings.fp8 and settings.kernels == "auto" else settings.kernels
    if settings.fp8 and (choice != "transformer-engine" or settings.precision != "bf16"):
        raise UserError(
            "FP8 needs bf16 and Transformer Engine. Choose precision 'bf16' and kernels 'auto', or drop FP8."
        )
    if choice in ("apex", "transformer-engine"):
        if device.type != "cuda":
            raise UserError(f"the '{choice}' kernels need a GPU, and none is visible. Choose 'auto', without FP8.")
        if choice == "apex":
            return Apex(architecture, settings, device)
        return TransformerEngine(architecture, settings, device, group)
    if choice == "torch" or device.type != "cuda":
        return Kernels(architecture, settings, device)
    try:
        return Apex(architecture, settings, device)
    except MissingLibrary:
        kernels = Kernels(architecture, settings, device)
        kernels.name = "torch, since apex with its CUDA extensions cannot be imported"
        return kernels
