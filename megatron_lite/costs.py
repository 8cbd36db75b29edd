"""What a step costs in arithmetic and in memory, worked out without building the model."""

from typing import NamedTuple

from megatron_lite.architecture import Architecture
from megatron_lite.layout import Layout, rank_pieces, round_up, stage_layers, tensor_share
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
    return 1 << (max(fitting, 256).bit_length() - 1)


def memory_per_rank(
    architecture: Architecture, layout: Layout, settings: StepSettings, seq_length: int, micro_batches: int
) -> Memory:
    """On the GPU that needs most. `micro_batches` is what one data-parallel rank runs in a step."""
    ranks = ((tp_rank, stage) for tp_rank in {0, layout.tp - 1} for stage in range(layout.pp))
    return max((_memory(architecture, layout, settings, seq_length, micro_batches, *at) for at in ranks), key=sum)


def _memory(
    model: Architecture,
    layout: Layout,
    settings: StepSettings,
    length: int,
    micro_batches: int,
    tp_rank: int,
    stage: int,
) -> Memory:
    pieces = rank_pieces(model, layout, tp_rank, stage)
    held = sum(piece.size for piece in pieces)
    trained = sum(piece.size for piece in pieces if tensor_role(piece.name) not in settings.frozen)
    width = 2 if settings.precision == "bf16" else 4
    copies = 2 + (settings.precision == "bf16") + (settings.ema_decay is not None)

    tokens = settings.micro_batch_size * round_up(length, layout.tp)
    per_token = _layer_bytes(model, layout.tp, tp_rank, settings, length)
    kept = sum(per_token[settings.recompute_for(layer)] for layer in stage_layers(model, layout, stage))
    # While one block runs backward it holds all its activations, as much again in gradients, and gathered tokens.
    working = tokens * (2 * per_token["none"] + 4 * width * model.hidden_size)
    working += (
        width
        * sum(piece.size for piece in pieces if piece.name.startswith("model.layers."))
        // max(len(stage_layers(model, layout, stage)), 1)
    )
    if stage == layout.pp - 1:
        logits = min(tokens, loss_chunk(model, layout.tp, on_cpu=False)) * -(-model.vocab_size // layout.tp)
        working = max(working, 8 * logits + tokens * model.hidden_size * (3 * width + 12 // layout.tp))
    activations = min(micro_batches, layout.pp - stage) * tokens * kept + working
    return Memory(width * held, 4 * trained, 4 * copies * trained // layout.dp, activations)


def _layer_bytes(
    model: Architecture, tp: int, tp_rank: int, settings: StepSettings, length: int
) -> dict[Recompute, int]:
    """What a block keeps of each token for its backward pass."""
    share, width = tensor_share(model, tp, tp_rank), 2 if settings.precision == "bf16" else 4
    hidden, ffn = -(-model.hidden_size // tp), len(share.ffn)
    query, key = len(share.heads) * model.head_size, len(share.kv_heads) * model.head_size
    products = query + 2 * key + 2 * ffn + 2 * hidden
    between = 2 * query + key + 2 * ffn + 2 * hidden + (query + key) * (model.qk_norm != "none")
    return {
        "none": width * (hidden + products + between),
        "selective": width * (hidden + products),
        "full": width * hidden,
    }
