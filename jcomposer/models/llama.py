"""Llama (Touvron et al. 2023) and its kin, Mistral, Qwen 2 and 3 and Mixtral, under Hugging Face's names."""

import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, get_args

import jax
import jax.numpy as jnp
from flax import nnx

from ..layers import Attention, LanguageModel, MixtureOfExperts, Rotary, Sequences, Sharded, Stack, SwiGLU, rotate
from ..layers.positions import Rotation
from ..utils.errors import require, require_choice
from .transformer_parts import Settings, embedding, linear, record_settings

__all__ = ["Llama", "Mixtral"]

_STD = 0.02
Family = Literal["llama", "mistral", "qwen2", "qwen3", "mixtral"]

# The settings that only some of Hugging Face's families have.
_ONLY_IN = {
    "attention_bias": ("llama", "qwen3"),
    "mlp_bias": ("llama",),
    "sliding_window": ("mistral", "mixtral"),
    "num_local_experts": ("mixtral",),
}


class GroupedAttention(nnx.Module):
    tensor_plan: ClassVar[dict[str, str]] = {"[qkv]_proj": "colwise", "o_proj": "rowwise"}

    def __init__(self, of: Settings, rngs: nnx.Rngs) -> None:
        self.head_size = size = of.head_dim
        self.q_proj, self.k_proj, self.v_proj = (
            linear(of.hidden_size, heads * size, _STD, rngs, bias=of.attention_bias or of.model_type == "qwen2")
            for heads in (of.num_attention_heads, of.num_key_value_heads, of.num_key_value_heads)
        )
        self.q_norm, self.k_norm = (_norm(size, of, rngs) if of.model_type == "qwen3" else None for _ in range(2))
        self.attention = Attention(causal=True, dropout=of.attn_dropout, window=of.sliding_window, rngs=rngs)
        self.o_proj = linear(of.num_attention_heads * size, of.hidden_size, _STD, rngs, bias=of.attention_bias)

    def __call__(self, x: jax.Array, rows: Sequences, rotation: Rotation) -> jax.Array:
        projections = self.q_proj, self.k_proj, self.v_proj
        query, key, value = (to(x).reshape(*x.shape[:2], -1, self.head_size) for to in projections)
        if self.q_norm and self.k_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = (rotate(part, rotation).astype(value.dtype) for part in (query, key))
        attended = self.attention(query, key, value, rows.attention_mask, rows.segment_ids)
        return self.o_proj(attended.reshape(*x.shape[:2], -1))


class DecoderLayer(Sharded):
    def __init__(self, of: Settings, rngs: nnx.Rngs) -> None:
        self.input_layernorm, self.self_attn = _norm(of.hidden_size, of, rngs), GroupedAttention(of, rngs)
        self.post_attention_layernorm, self.mlp = _norm(of.hidden_size, of, rngs), _feed_forward(of, rngs)
        self.dtype: Any = None  # the step sets it, as it does a Linear's

    def __call__(self, x: jax.Array, rows: Sequences, rotation: Rotation) -> jax.Array:
        # One cast for all the projections, so that `tensor` sums their gradients in 16 bits.
        dtype = self.dtype or x.dtype
        x = self.shard(x + self.self_attn(self.input_layernorm(x).astype(dtype), rows, rotation), "batch", "length")
        hidden = self.post_attention_layernorm(x)
        # A router needs 32 bits, and padding counts for no expert's load.
        inputs: Any = (
            [hidden, rows.attention_mask] if isinstance(self.mlp, MixtureOfExperts) else [hidden.astype(dtype)]
        )
        return self.shard(x + self.mlp(*inputs), "batch", "length")


class Decoder(Sharded):
    tensor_plan: ClassVar[dict[str, str]] = {"embed_tokens": "rowwise"}

    def __init__(self, of: Settings, rngs: nnx.Rngs) -> None:
        self.embed_tokens = embedding(of.vocab_size, of.hidden_size, _STD, rngs)
        self.rotary_emb = Rotary(of.head_dim, of.rope_theta, of.rope_scaling)
        self.layers = Stack([DecoderLayer(of, rngs) for _ in range(of.num_hidden_layers)])
        self.norm = _norm(of.hidden_size, of, rngs)
        self.dtype: Any = None

    def __call__(self, input_ids: jax.Array, rows: Sequences) -> jax.Array:
        stream = jnp.bfloat16 if self.dtype == jnp.bfloat16 else jnp.float32  # it can outgrow float16
        x = self.shard(self.embed_tokens(input_ids).astype(stream), "batch", "length")
        return self.norm(self.layers(x, rows, self.rotary_emb(rows.positions(input_ids.shape[1]))))


class Llama(LanguageModel):
    """A pre-norm decoder with rotary positions, grouped key heads, RMSNorm and SwiGLU. The defaults make 0.95B.

    Args:
        model_type: The family. `qwen2` adds biases to queries, keys and values, and `qwen3` norms queries and keys.
    """

    tensor_plan: ClassVar[dict[str, str]] = {"lm_head": "colwise"}
    lora_targets: ClassVar[tuple[str, ...]] = ("q_proj", "v_proj")

    def __init__(
        self,
        num_hidden_layers: int = 16,
        num_attention_heads: int = 32,
        hidden_size: int = 2048,
        num_key_value_heads: int | None = None,
        head_dim: int | None = None,
        intermediate_size: int | None = None,
        vocab_size: int = 32000,
        max_position_embeddings: int = 8192,
        tie_word_embeddings: bool = False,
        rope_theta: float = 10_000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        rms_norm_eps: float = 1e-6,
        attn_dropout: float = 0.0,
        model_type: Family = "llama",
        attention_bias: bool = False,
        mlp_bias: bool = False,
        sliding_window: int | None = None,
        num_local_experts: int | None = None,
        num_experts_per_tok: int = 2,
        router_aux_loss_coef: float = 0.001,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__()
        num_key_value_heads = num_key_value_heads or num_attention_heads
        head_dim = head_dim or hidden_size // max(num_attention_heads, 1)
        intermediate_size = intermediate_size or 64 * math.ceil(hidden_size * 8 / 3 / 64)
        settings = record_settings(self, locals())
        require_choice(model_type, "model_type", get_args(Family))
        problem = f"must divide num_attention_heads, which is {num_attention_heads}."
        require(num_attention_heads % num_key_value_heads == 0, "num_key_value_heads", problem)
        require(num_local_experts or model_type != "mixtral", "num_local_experts", "is required for mixtral.")
        for name, families in _ONLY_IN.items():
            problem = f"needs model_type: {' or '.join(families)}."
            require(not getattr(settings, name) or model_type in families, name, problem)

        self.model = Decoder(settings, rngs)
        self.lm_head = None if tie_word_embeddings else linear(hidden_size, vocab_size, _STD, rngs, bias=False)

    @property
    def tied_weights(self) -> dict[str, str]:
        return {"lm_head.weight": "model.embed_tokens.weight"} if self.lm_head is None else {}

    def hidden_states(
        self, input_ids: jax.Array, attention_mask: jax.Array | None = None, **details: jax.Array
    ) -> jax.Array:
        return self.model(jnp.asarray(input_ids), Sequences(attention_mask, **details))

    def head(self, hidden: jax.Array) -> jax.Array:
        if self.lm_head is None:
            return self.attend(hidden, self.model.embed_tokens)
        return self.split_logits(self.lm_head(hidden))


class Mixtral(Llama):
    """Llama with a mixture of experts in place of each feed-forward block: by default 2 of 8 a token."""

    __init__ = functools.partialmethod(
        Llama.__init__, model_type="mixtral", num_local_experts=8, rope_theta=1e6, rms_norm_eps=1e-5
    )


def _feed_forward(of: Settings, rngs: nnx.Rngs) -> SwiGLU | MixtureOfExperts:
    width, inner = of.hidden_size, of.intermediate_size
    if of.num_local_experts:
        balance = of.router_aux_loss_coef / of.num_hidden_layers
        return MixtureOfExperts(width, inner, of.num_local_experts, of.num_experts_per_tok, balance=balance, rngs=rngs)
    sizes = (width, inner), (width, inner), (inner, width)
    return SwiGLU(*(linear(*size, _STD, rngs, bias=of.mlp_bias) for size in sizes))


def _norm(width: int, of: Settings, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(width, epsilon=of.rms_norm_eps, rngs=rngs)
