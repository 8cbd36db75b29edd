"""Which rank holds which part of which logical tensor.

Shares may be uneven, so any shape fits any layout without padding: tensor-parallel ranks exchange only activations
of the hidden size, and never need to agree on a number of heads, feed-forward units or tokens of the vocabulary.
"""

import math
from typing import Literal

import msgspec

from megatron_lite.architecture import EMBEDDING, FINAL_NORM, HEAD, Architecture, Shape
from megatron_lite.errors import UserError

# (start, stop) in each dimension of a logical tensor.
Box = tuple[tuple[int, int], ...]
Kind = Literal["weights", "master", "exp_avg", "exp_avg_sq", "ema"]

# Matrix products on a GPU are slow unless their sides are multiples of a small power of two.
ALIGNMENT = 64


class Layout(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Degrees of tensor, pipeline and data parallelism. Ranks count through TP first, then DP, as in Megatron."""

    tp: int = 1
    pp: int = 1
    dp: int = 1

    def __post_init__(self) -> None:
        if min(self.tp, self.pp, self.dp) < 1:
            raise UserError(f"{self} is not a layout: each degree of parallelism must be at least 1.")

    def __str__(self) -> str:
        return f"TP={self.tp} PP={self.pp} DP={self.dp}"

    @property
    def world_size(self) -> int:
        return self.tp * self.pp * self.dp

    def rank(self, tp_rank: int, stage: int, dp_rank: int) -> int:
        return (stage * self.dp + dp_rank) * self.tp + tp_rank


class Piece(msgspec.Struct, frozen=True):
    """A box within a logical tensor."""

    name: str
    box: Box
    # Of the ranks that hold the same piece, exactly one owns it: it saves it and counts it in the gradient norm.
    owned: bool = True

    @property
    def shape(self) -> Shape:
        return box_shape(self.box)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Share(msgspec.Struct, frozen=True):
    """What one tensor-parallel rank computes."""

    heads: range
    kv_heads: range
    ffn: range
    vocabulary: range
    # With more ranks than KV heads, this many ranks hold the same one, and this rank is the `kv_copy`-th of them.
    kv_copies: int = 1
    kv_copy: int = 0


def whole_box(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def box_shape(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def box_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def split(total: int, parts: int, index: int) -> range:
    """The `index`-th of consecutive runs that differ by one at most, the longer ones first."""
    size, longer = divmod(total, parts)
    return range(index * size + min(index, longer), (index + 1) * size + min(index + 1, longer))


def stage_layers(architecture: Architecture, layout: Layout, stage: int) -> range:
    """The last stages get the fewest layers, since the very last also computes the loss."""
    return split(architecture.layers, layout.pp, stage)


def tensor_share(architecture: Architecture, tp: int, tp_rank: int) -> Share:
    group = architecture.heads // architecture.kv_heads
    ffn = _aligned_split(architecture.ffn_size, tp, tp_rank)
    vocabulary = _aligned_split(architecture.vocab_size, tp, tp_rank)
    if tp <= architecture.kv_heads:
        kv_heads = split(architecture.kv_heads, tp, tp_rank)
        return Share(range(kv_heads.start * group, kv_heads.stop * group), kv_heads, ffn, vocabulary)
    teams = [split(tp, architecture.kv_heads, kv_head) for kv_head in range(architecture.kv_heads)]
    kv_head, team = next((kv_head, team) for kv_head, team in enumerate(teams) if tp_rank in team)
    within = split(group, len(team), team.index(tp_rank))
    heads = range(kv_head * group + within.start, kv_head * group + within.stop)
    return Share(heads, range(kv_head, kv_head + 1), ffn, vocabulary, len(team), team.index(tp_rank))


def _aligned_split(total: int, parts: int, index: int) -> range:
    if total % (parts * 16) == 0 or total < parts * ALIGNMENT * 8:
        return split(total, parts, index)
    units = split(round_up(total, ALIGNMENT) // ALIGNMENT, parts, index)
    return range(units.start * ALIGNMENT, min(units.stop * ALIGNMENT, total))


def layer_pieces(architecture: Architecture, tp: int, tp_rank: int, layer: int) -> dict[str, Piece]:
    """One rank's part of each tensor of a layer, keyed as `Architecture.layer_shapes` is."""
    share, head_size = tensor_share(architecture, tp, tp_rank), architecture.head_size
    query = (share.heads.start * head_size, share.heads.stop * head_size)
    key = (share.kv_heads.start * head_size, share.kv_heads.stop * head_size)
    ffn = (share.ffn.start, share.ffn.stop)
    rows = {"q_proj": query, "k_proj": key, "v_proj": key, "gate_proj": ffn, "up_proj": ffn}
    if architecture.qk_norm == "all":
        rows |= {"q_norm": query, "k_norm": key}
    columns = {"o_proj": query, "down_proj": ffn}

    pieces = {}
    for name, shape in architecture.layer_shapes().items():
        module, box = name.split(".")[-2], whole_box(shape)
        if module in rows:
            box, owned = (rows[module], *box[1:]), share.kv_copy == 0 or not module.startswith(("k_", "v_"))
        elif module in columns:
            box, owned = (box[0], columns[module]), True
        else:
            owned = tp_rank == 0
        pieces[name] = Piece(f"model.layers.{layer}.{name}", box, owned)
    return pieces


def rank_pieces(architecture: Architecture, layout: Layout, tp_rank: int, stage: int) -> list[Piece]:
    """All that a rank holds, in the model's order. A piece is empty where there are more ranks than heads."""
    vocabulary = tensor_share(architecture, layout.tp, tp_rank).vocabulary
    table = ((vocabulary.start, vocabulary.stop), (0, architecture.hidden_size))
    pieces = [Piece(EMBEDDING, table)] if stage == 0 else []
    for layer in stage_layers(architecture, layout, stage):
        pieces += layer_pieces(architecture, layout.tp, tp_rank, layer).values()
    if stage == layout.pp - 1:
        pieces.append(Piece(FINAL_NORM, table[1:], owned=tp_rank == 0))
        if not architecture.tied_embeddings:
            pieces.append(Piece(HEAD, table))
        elif stage > 0:
            pieces.append(Piece(EMBEDDING, table, owned=False))
    return pieces


def shared_tensors(architecture: Architecture, tp: int) -> dict[str, Shape]:
    """The logical tensors of which some part lies on several tensor-parallel ranks."""
    shapes = architecture.tensor_shapes()
    pieces = (piece for tp_rank in range(tp) for piece in rank_pieces(architecture, Layout(tp), tp_rank, 0))
    return {piece.name: shapes[piece.name] for piece in pieces if not piece.owned}
