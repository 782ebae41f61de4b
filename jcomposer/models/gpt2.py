"""GPT-2 (Radford et al. 2019), under the names of Hugging Face's `GPT2LMHeadModel`."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from ..layers import Attention, Dropout, FeedForward, LanguageModel, Sequences, Sharded, Stack, mark_positions
from ..layers.feed_forward import activation
from ..utils.errors import require
from .transformer_parts import Settings, embedding, record_settings

__all__ = ["GPT2", "SIZES"]

_STD = 0.02


class Conv1D(nnx.Linear):
    """Hugging Face's name for a linear layer that is stored (in, out), as Flax stores them all."""

    def __init__(self, inputs: int, outputs: int, std: float, rngs: nnx.Rngs) -> None:
        super().__init__(inputs, outputs, kernel_init=nnx.initializers.normal(std), rngs=rngs)


class SelfAttention(nnx.Module):
    tensor_plan: ClassVar[dict[str, str]] = {"c_attn": "colwise", "c_proj": "rowwise"}

    def __init__(self, width: int, heads: int, dropout: float, out_std: float, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.c_attn = Conv1D(width, 3 * width, _STD, rngs)
        self.attention = Attention(causal=True, dropout=dropout, rngs=rngs)
        self.c_proj = Conv1D(width, width, out_std, rngs)

    def __call__(self, x: jax.Array, rows: Sequences) -> jax.Array:
        query, key, value = (part.reshape(*x.shape[:2], self.heads, -1) for part in jnp.split(self.c_attn(x), 3, -1))
        return self.c_proj(self.attention(query, key, value, rows.attention_mask, rows.segment_ids).reshape(x.shape))


class Block(Sharded):
    def __init__(self, of: Settings, rngs: nnx.Rngs) -> None:
        width, inner, out_std = of.n_embd, of.n_inner or 4 * of.n_embd, _STD / (2 * of.n_layer) ** 0.5
        act_fn = activation(of.activation_function, "activation_function")
        self.attn = SelfAttention(width, of.n_head, of.attn_dropout, out_std, rngs)
        self.mlp = FeedForward(Conv1D(width, inner, _STD, rngs), Conv1D(inner, width, out_std, rngs), act_fn)
        self.ln_1, self.ln_2 = _layer_norm(of, rngs), _layer_norm(of, rngs)
        self.dropout = Dropout(of.dropout, rngs=rngs)

    def __call__(self, x: jax.Array, rows: Sequences) -> jax.Array:
        x = self.shard(x + self.dropout(self.attn(self.ln_1(x), rows)), "batch", "length")
        return self.shard(x + self.dropout(self.mlp(self.ln_2(x))), "batch", "length")


class Transformer(Sharded):
    tensor_plan: ClassVar[dict[str, str]] = {"wte": "rowwise"}

    def __init__(self, of: Settings, rngs: nnx.Rngs) -> None:
        self.h = Stack([Block(of, rngs) for _ in range(of.n_layer)])
        self.wte = embedding(of.vocab_size, of.n_embd, _STD, rngs)
        self.wpe = mark_positions(embedding(of.n_positions, of.n_embd, _STD, rngs))
        self.dropout = Dropout(of.embd_dropout, rngs=rngs)
        self.ln_f = _layer_norm(of, rngs)

    def __call__(self, input_ids: jax.Array, rows: Sequences) -> jax.Array:
        if self.gpu_kernels:  # for positions that all rows share, XLA would transpose every block's input
            rows = rows._replace(position_ids=jnp.broadcast_to(rows.positions(input_ids.shape[1]), input_ids.shape))
        x = self.dropout(self.wte(input_ids) + rows.embed(self.wpe, input_ids.shape[1]))
        return self.ln_f(self.h(self.shard(x, "batch", "length"), rows))


class GPT2(LanguageModel):
    """A pre-norm decoder whose head is tied to its embedding. The defaults are the 124M model."""

    tied_weights: ClassVar[dict[str, str]] = {"lm_head.weight": "transformer.wte.weight"}
    lora_targets: ClassVar[tuple[str, ...]] = ("c_attn",)

    def __init__(
        self,
        n_layer: int = 12,
        n_head: int = 12,
        n_embd: int = 768,
        n_positions: int = 1024,
        vocab_size: int = 50257,
        dropout: float = 0.1,
        attn_dropout: float | None = None,
        n_inner: int | None = None,
        embd_dropout: float | None = None,
        activation_function: str = "gelu_new",
        layer_norm_epsilon: float = 1e-5,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__()
        attn_dropout = dropout if attn_dropout is None else attn_dropout
        embd_dropout = dropout if embd_dropout is None else embd_dropout
        settings = record_settings(self, locals())
        require(n_embd % n_head == 0, "n_head", f"must divide n_embd, which is {n_embd}.")
        self.transformer = Transformer(settings, rngs)

    def hidden_states(
        self, input_ids: jax.Array, attention_mask: jax.Array | None = None, **details: jax.Array
    ) -> jax.Array:
        return self.transformer(jnp.asarray(input_ids), Sequences(attention_mask, **details))

    def head(self, hidden: jax.Array) -> jax.Array:
        return self.attend(hidden, self.transformer.wte)


def _layer_norm(of: Settings, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(of.n_embd, epsilon=of.layer_norm_epsilon, rngs=rngs)


def _sized(n_embd: int, n_layer: int, n_head: int, n_inner: int | None = None) -> Callable[..., GPT2]:
    def build(
        n_positions: int = 1024,
        vocab_size: int = 50257,
        dropout: float = 0.1,
        attn_dropout: float | None = None,
        *,
        rngs: nnx.Rngs,
    ) -> GPT2:
        return GPT2(n_layer, n_head, n_embd, n_positions, vocab_size, dropout, attn_dropout, n_inner, rngs=rngs)

    build.__doc__ = f"GPT-2 with {n_layer} layers of width {n_embd}, and {n_head} heads."
    build.default_task = GPT2.default_task  # type: ignore[attr-defined]
    return build


SIZES = {
    "gpt2_38m": _sized(480, 5, 10, 1816),
    "gpt2_52m": _sized(512, 8, 8),
    "gpt2_83m": _sized(640, 10, 10),
    "gpt2_85m": _sized(720, 8, 15, 2800),
    "gpt2_114m": _sized(816, 9, 17, 3320),
    "gpt2_125m": _sized(768, 12, 12),
    "gpt2_350m": _sized(1024, 24, 16),
    "gpt2_760m": _sized(1536, 24, 16),
    "gpt2_1_3b": _sized(2048, 24, 16),
    "gpt2_2_7b": _sized(2560, 32, 32),
    "gpt2_6_7b": _sized(4096, 32, 32),
    "gpt2_13b": _sized(5120, 40, 40),
}
