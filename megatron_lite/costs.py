"""What a step costs in arithmetic and in memory, worked out without building the model."""

from itertools import product
from typing import NamedTuple

from megatron_lite.architecture import Architecture
from megatron_lite.layout import Layout, layer_pieces, rank_pieces, round_up, stage_layers, tensor_share
from megatron_lite.settings import Recompute, StepSettings, tensor_role

# How many logits the loss holds at a time. A GPU needs long products; a CPU needs less memory traffic.
_GPU_LOGITS, _CPU_LOGITS = 2**29, 2**23


class Memory(NamedTuple):
    """Bytes of tensors on one rank. CUDA, NCCL and the allocator's slack take a few GB more."""

    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def total(self) -> int:
        return sum(self)


def flops_per_token(architecture: Architecture, seq_length: int) -> int:
    """Forward and backward, by the convention of MFU: 6 for each weight in a product, and attention without masks."""
    model = architecture
    in_layer = sum(shape[0] * shape[1] for shape in model.layer_shapes().values() if len(shape) == 2)
    products = model.layers * in_layer + model.vocab_size * model.hidden_size
    return 6 * products + 12 * model.layers * model.heads * model.head_size * seq_length


def loss_chunk(architecture: Architecture, tp: int, on_cpu: bool) -> int:
    """How many tokens the loss takes at a time: a power of two, the same on every rank."""
    fitting = (_CPU_LOGITS if on_cpu else _GPU_LOGITS) * tp // architecture.vocab_size
    return 1 << (max(fitting, 512).bit_length() - 1)


def memory_per_rank(
    architecture: Architecture, layout: Layout, settings: StepSettings, seq_length: int, micro_batches: int
) -> Memory:
    """An upper bound for the GPU that needs most. `micro_batches` is what one data-parallel rank runs in a step."""
    width = 2 if settings.precision == "bf16" else 4
    copies = 2 + (settings.precision == "bf16") + (settings.ema_decay is not None)
    tokens = settings.micro_batch_size * round_up(seq_length, layout.tp)
    found = []
    for tp_rank, stage in product({0, layout.tp - 1}, range(layout.pp)):
        pieces = rank_pieces(architecture, layout, tp_rank, stage)
        trained = sum(piece.size for piece in pieces if tensor_role(piece.name) not in settings.frozen)
        per_token = _kept_per_token(architecture, layout.tp, tp_rank, width)
        kept = sum(per_token[settings.recompute_for(layer)] for layer in stage_layers(architecture, layout, stage))
        working = _block_workspace(architecture, layout.tp, tp_rank, tokens, width)
        if stage == layout.pp - 1:
            working = max(working, _loss_workspace(architecture, layout.tp, tokens, width))
        activations = min(micro_batches, layout.pp - stage) * tokens * kept + working
        weights = width * sum(piece.size for piece in pieces)
        found.append(Memory(weights, 4 * trained, 4 * copies * trained // layout.dp, activations))
    return max(found, key=sum)


def _kept_per_token(model: Architecture, tp: int, tp_rank: int, width: int) -> dict[Recompute, int]:
    """Bytes that a block keeps for its backward pass when it is not compiled; compiled, it keeps fewer."""
    share = tensor_share(model, tp, tp_rank)
    hidden, ffn = -(-model.hidden_size // tp), len(share.ffn)
    query, key = len(share.heads) * model.head_size, len(share.kv_heads) * model.head_size
    products = query + 2 * key + 2 * ffn + 2 * hidden
    between = 2 * query + key + 2 * ffn + 2 * hidden
    normed = 2 * hidden + (query + key) * (model.qk_norm != "none")
    in_norms = normed * (4 + width if model.norm_style == "llama" else 8)
    return {
        "none": width * (products + between - hidden) + in_norms,
        "selective": width * (hidden + products),
        "full": width * hidden,
    }


def _block_workspace(model: Architecture, tp: int, tp_rank: int, tokens: int, width: int) -> int:
    """A block's activations and their gradients, the tokens gathered from all ranks, and its weights' gradients."""
    weights = sum(piece.size for piece in layer_pieces(model, tp, tp_rank, 0).values())
    activations = _kept_per_token(model, tp, tp_rank, width)["none"]
    return tokens * (2 * activations + 4 * width * model.hidden_size) + width * weights


def _loss_workspace(model: Architecture, tp: int, tokens: int, width: int) -> int:
    """A chunk of logits, also in fp32; the head's gradient; and the final norm, its output and its gradient."""
    chunk, rows = min(tokens, loss_chunk(model, tp, on_cpu=False)), -(-model.vocab_size // tp)
    final = tokens * model.hidden_size * (3 * width + 12 // tp)
    return (2 * width + 4) * chunk * rows + width * rows * model.hidden_size + final
