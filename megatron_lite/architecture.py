"""One description for every model family, and the logical tensors that it implies.

Logical tensors have Hugging Face's names, shapes and row order. They are never fused or padded.
"""

import math
from typing import Literal

import msgspec

Shape = tuple[int, ...]

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"


class RopeScaling(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`linear` divides every frequency by `factor`; `llama3` divides only the long wavelengths."""

    kind: Literal["linear", "llama3"]
    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_positions: int = 8192


class Architecture(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """All that decides what a model computes. The defaults are Llama 2's."""

    family: str
    layers: int
    hidden_size: int
    ffn_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int = 4096
    norm_epsilon: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    tied_embeddings: bool = False
    activation: Literal["silu", "gelu", "gelu_tanh", "relu", "linear"] = "silu"
    qkv_bias: bool = False
    # Hugging Face's meaning: a token sees itself and `window - 1` earlier ones, from `first_window_layer` on.
    window: int | None = None
    first_window_layer: int = 0
    # Qwen3 norms each query and key head; OLMo-2 norms all heads together.
    qk_norm: Literal["none", "head", "all"] = "none"
    # OLMo-2 norms what attention and the MLP return, not what they are given.
    norm_after: bool = False
    # Llama casts back before the gain, OLMo-2 after it; Gemma too, and its gain is 1 + weight.
    norm_style: Literal["llama", "olmo2", "gemma"] = "llama"
    scale_embeddings: bool = False

    def __post_init__(self) -> None:
        for size in ("layers", "hidden_size", "ffn_size", "heads", "kv_heads", "head_size", "vocab_size"):
            if getattr(self, size) < 1:
                raise ValueError(f"{size}: must be at least 1")
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads: {self.kv_heads} does not divide the {self.heads} heads")
        if self.head_size % 2:
            raise ValueError(f"head_size: {self.head_size} is odd, but rotary embeddings turn pairs")

    def layer_shapes(self) -> dict[str, Shape]:
        """One layer's tensors, named without the `model.layers.N.` in front."""
        hidden, query, key = self.hidden_size, self.heads * self.head_size, self.kv_heads * self.head_size
        second_norm = "post_feedforward_layernorm" if self.norm_after else "input_layernorm"
        shapes: dict[str, Shape] = {
            f"{second_norm}.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
            "self_attn.q_proj.weight": (query, hidden),
            "self_attn.k_proj.weight": (key, hidden),
            "self_attn.v_proj.weight": (key, hidden),
            "self_attn.o_proj.weight": (hidden, query),
            "mlp.gate_proj.weight": (self.ffn_size, hidden),
            "mlp.up_proj.weight": (self.ffn_size, hidden),
            "mlp.down_proj.weight": (hidden, self.ffn_size),
        }
        if self.qkv_bias:
            for name, rows in (("q", query), ("k", key), ("v", key)):
                shapes[f"self_attn.{name}_proj.bias"] = (rows,)
        if self.qk_norm != "none":
            for name, rows in (("q", query), ("k", key)):
                shapes[f"self_attn.{name}_norm.weight"] = (self.head_size if self.qk_norm == "head" else rows,)
        return shapes

    def tensor_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {EMBEDDING: (self.vocab_size, self.hidden_size)}
        per_layer = self.layer_shapes()
        for layer in range(self.layers):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in per_layer.items()}
        shapes[FINAL_NORM] = (self.hidden_size,)
        if not self.tied_embeddings:
            shapes[HEAD] = (self.vocab_size, self.hidden_size)
        return shapes

    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape in self.tensor_shapes().values())

    def compute_parameter_count(self) -> int:
        """The N of scaling laws: without the input embedding, which is only looked up, but with the output head."""
        return self.parameter_count() - (0 if self.tied_embeddings else self.vocab_size * self.hidden_size)
