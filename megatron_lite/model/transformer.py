"""The transformer block of every family. Hidden states are [tokens, hidden size], with rows laid end to end."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.architecture import Architecture
from megatron_lite.model.attention import Spans, attend
from megatron_lite.model.gate import gate
from megatron_lite.model.norm import Norm
from megatron_lite.model.rope import rotate
from megatron_lite.settings import StepSettings


class Context(NamedTuple):
    """What all blocks need to know of a micro-batch."""

    cos: Tensor
    sin: Tensor
    spans: Spans


class Parts(Protocol):
    """Supplies a block's layers, and says how many heads and feed-forward units the block computes."""

    heads: int
    kv_heads: int
    ffn_size: int

    def widen(self, outputs: int, bias: bool) -> nn.Module:
        """A linear layer from the hidden size."""

    def narrow(self, inputs: int) -> nn.Module:
        """A linear layer back to the hidden size."""

    def norm(self, size: int) -> nn.Module: ...

    def fuse(self, function: Callable) -> Callable:
        """An elementwise function, perhaps as one kernel."""

    def sum_over_heads(self, of_queries: Tensor, of_keys: Tensor) -> tuple[Tensor, Tensor]:
        """Turn sums over the block's heads into sums over all the model's heads."""


class Attention(nn.Module):
    def __init__(self, architecture: Architecture, layer: int, parts: Parts, dropout: float) -> None:
        super().__init__()
        self.architecture, self.parts, self.dropout = architecture, parts, dropout
        self.window = architecture.window if layer >= architecture.first_window_layer else None
        size = architecture.head_size
        self.qkv = parts.widen((parts.heads + 2 * parts.kv_heads) * size, architecture.qkv_bias)
        self.out = parts.narrow(parts.heads * size)
        self.rotate = parts.fuse(rotate)
        if architecture.qk_norm == "head":
            self.q_norm, self.k_norm = Norm(architecture, size), Norm(architecture, size)
        elif architecture.qk_norm == "all":
            self.q_norm, self.k_norm = Norm(architecture, parts.heads * size), Norm(architecture, parts.kv_heads * size)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        counts = [self.parts.heads, self.parts.kv_heads, self.parts.kv_heads]
        query, key, value = self.qkv(hidden).unflatten(1, (-1, self.architecture.head_size)).split(counts, dim=1)
        if self.architecture.qk_norm == "head":
            query, key = self.q_norm(query), self.k_norm(key)
        elif self.architecture.qk_norm == "all":
            query, key = self._norm_all_heads(query, key)
        query, key = self.rotate(query, context.cos, context.sin), self.rotate(key, context.cos, context.sin)
        dropout = self.dropout if self.training else 0.0
        mixed = attend(query, key, value, context.spans, self.window, dropout, self.training)
        return self.out(mixed.flatten(1))

    def _norm_all_heads(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        model, queries, keys = self.architecture, query.flatten(1), key.flatten(1)
        of_queries, of_keys = self.parts.sum_over_heads(
            queries.float().square().sum(-1, keepdim=True), keys.float().square().sum(-1, keepdim=True)
        )
        return (
            self.q_norm(queries, of_queries / (model.heads * model.head_size)).view_as(query),
            self.k_norm(keys, of_keys / (model.kv_heads * model.head_size)).view_as(key),
        )


class FeedForward(nn.Module):
    def __init__(self, architecture: Architecture, parts: Parts) -> None:
        super().__init__()
        self.activation, self.gate = architecture.activation, parts.fuse(gate)
        self.gate_up = parts.widen(2 * parts.ffn_size, False)
        self.down = parts.narrow(parts.ffn_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(self.gate(self.gate_up(hidden), self.activation))


class Block(nn.Module):
    def __init__(self, architecture: Architecture, layer: int, parts: Parts, settings: StepSettings) -> None:
        super().__init__()
        self.norm_after, self.dropout = architecture.norm_after, settings.hidden_dropout
        self.attention = Attention(architecture, layer, parts, settings.attention_dropout)
        self.attention_norm = parts.norm(architecture.hidden_size)
        self.mlp = FeedForward(architecture, parts)
        self.mlp_norm = parts.norm(architecture.hidden_size)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        if self.norm_after:
            hidden = hidden + self._drop(self.attention_norm(self.attention(hidden, context)))
            return hidden + self._drop(self.mlp_norm(self.mlp(hidden)))
        hidden = hidden + self._drop(self.attention(self.attention_norm(hidden), context))
        return hidden + self._drop(self.mlp(self.mlp_norm(hidden)))

    def _drop(self, hidden: Tensor) -> Tensor:
        return F.dropout(hidden, self.dropout) if self.dropout and self.training else hidden

    def sources(self) -> dict[str, list[str]]:
        """For each parameter, the logical tensors that are stacked in its rows."""
        first, second = ("post_attention", "post_feedforward") if self.norm_after else ("input", "post_attention")
        stacks = {
            "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            "attention.out": ["self_attn.o_proj"],
            "attention.q_norm": ["self_attn.q_norm"],
            "attention.k_norm": ["self_attn.k_norm"],
            "attention_norm": [f"{first}_layernorm"],
            "mlp.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
            "mlp.down": ["mlp.down_proj"],
            "mlp_norm": [f"{second}_layernorm"],
        }
        paths = (path.rsplit(".", 1) for path, _ in self.named_parameters())
        return {f"{module}.{leaf}": [f"{name}.{leaf}" for name in stacks[module]] for module, leaf in paths}
