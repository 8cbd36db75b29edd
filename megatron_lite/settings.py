"""How a training step is computed, apart from the model's shape and its layout."""

from typing import Literal

import msgspec

from megatron_lite.architecture import EMBEDDING, HEAD

# A tied table counts as the embedding.
TensorRole = Literal["embedding", "head", "matrix", "norm", "bias"]
Precision = Literal["fp32", "bf16"]
Recompute = Literal["none", "selective", "full"]
KernelChoice = Literal["auto", "torch", "apex", "transformer-engine"]
Fp8Recipe = Literal["delayed", "current", "block", "mxfp8"]


class StepSettings(msgspec.Struct, frozen=True, kw_only=True):
    micro_batch_size: int = 1
    precision: Precision = "fp32"
    seed: int = 1234

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01
    no_decay: tuple[TensorRole, ...] = ("norm", "bias")
    frozen: tuple[TensorRole, ...] = ()
    # The largest gradient norm; 0 turns clipping off.
    clip: float = 1.0
    ema_decay: float | None = None

    z_loss: float = 0.0
    # Megatron averages within each micro-batch first. The two differ only where a loss mask hides tokens.
    average_over: Literal["micro_batches", "tokens"] = "micro_batches"
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0

    # The token that ends a document, which the next two settings need.
    eod_token: int | None = None
    document_attention: bool = False
    reset_positions: bool = False

    recompute: Recompute = "none"
    # `recompute` applies to layers 0, n, 2n... of the model.
    recompute_every: int = 1
    kernels: KernelChoice = "auto"
    fp8: Fp8Recipe | None = None
    # None compiles the blocks where that is known to pay: on a GPU.
    compile: bool | None = None

    def recompute_for(self, layer: int) -> Recompute:
        return self.recompute if layer % self.recompute_every == 0 else "none"


def tensor_role(name: str) -> TensorRole:
    if name in (EMBEDDING, HEAD):
        return "embedding" if name == EMBEDDING else "head"
    if name.endswith(".bias"):
        return "bias"
    return "norm" if name.endswith("norm.weight") else "matrix"
