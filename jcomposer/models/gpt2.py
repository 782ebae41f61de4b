"""GPT-2 (Radford et al. 2019), under the names of Hugging Face's `GPT2LMHeadModel`."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.errors import ConfigError, require
from ..layers import Attention, Dropout, Sharded, Stack
from ..layers.feed_forward import FeedForward
from ..layers.positions import mark_positions

__all__ = ["GPT2"]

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

    def __call__(self, x: jax.Array, attention_mask: jax.Array | None) -> jax.Array:
        query, key, value = (part.reshape(*x.shape[:2], self.heads, -1) for part in jnp.split(self.c_attn(x), 3, -1))
        return self.c_proj(self.attention(query, key, value, attention_mask).reshape(x.shape))


class Block(Sharded):
    def __init__(self, attn: SelfAttention, mlp: FeedForward, width: int, dropout: float, rngs: nnx.Rngs) -> None:
        self.ln_1, self.attn = _layer_norm(width, rngs), attn
        self.ln_2, self.mlp = _layer_norm(width, rngs), mlp
        self.dropout = Dropout(dropout, rngs=rngs)

    def __call__(self, x: jax.Array, attention_mask: jax.Array | None) -> jax.Array:
        x = self.shard(x + self.dropout(self.attn(self.ln_1(x), attention_mask)), "batch", "length")
        return self.shard(x + self.dropout(self.mlp(self.ln_2(x))), "batch", "length")


class Transformer(Sharded):
    tensor_plan: ClassVar[dict[str, str]] = {"wte": "rowwise"}

    def __init__(
        self, blocks: list[Block], vocab_size: int, positions: int, width: int, dropout: float, rngs: nnx.Rngs
    ) -> None:
        self.wte = nnx.Embed(vocab_size, width, embedding_init=nnx.initializers.normal(_STD), rngs=rngs)
        self.wpe = mark_positions(nnx.Embed(positions, width, embedding_init=nnx.initializers.normal(_STD), rngs=rngs))
        self.dropout = Dropout(dropout, rngs=rngs)
        self.h = Stack(blocks)
        self.ln_f = _layer_norm(width, rngs)

    def __call__(self, input_ids: jax.Array, attention_mask: jax.Array | None) -> jax.Array:
        length = input_ids.shape[1]
        if length > self.wpe.num_embeddings:
            problem = f"is {self.wpe.num_embeddings}, but sequences have {length} tokens. Raise it, or lower seq_len."
            setting = ("methods", "alibi", "max_sequence_length")
            raise ConfigError(problem, ("model", "gpt2", "n_positions") if isinstance(self.wpe, nnx.Embed) else setting)
        x = self.dropout(self.wte(input_ids) + self.wpe.embedding[:length])
        return self.ln_f(self.h(self.shard(x, "batch", "length"), attention_mask))


class GPT2(Sharded):
    """A pre-norm decoder whose head is tied to its embedding. The defaults are the 124M model."""

    default_task: ClassVar[str] = "language_modeling"
    tied_weights: ClassVar[dict[str, str]] = {"lm_head.weight": "transformer.wte.weight"}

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
        *,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = {"n_layer": n_layer, "n_head": n_head, "n_embd": n_embd, "n_positions": n_positions}
        for name, size in (sizes | {"vocab_size": vocab_size}).items():
            require(size >= 1, name, "must be 1 or more.")
        require(n_embd % n_head == 0, "n_head", f"must divide n_embd, which is {n_embd}.")
        attn_dropout = dropout if attn_dropout is None else attn_dropout
        require(0 <= dropout < 1 and 0 <= attn_dropout < 1, "dropout", "must be at least 0 and below 1.")
        inner, out_std = n_inner or 4 * n_embd, _STD / (2 * n_layer) ** 0.5

        def block() -> Block:
            attn = SelfAttention(n_embd, n_head, attn_dropout, out_std, rngs)
            mlp = FeedForward(Conv1D(n_embd, inner, _STD, rngs), Conv1D(inner, n_embd, out_std, rngs), nnx.gelu)
            return Block(attn, mlp, n_embd, dropout, rngs)

        self.transformer = Transformer(
            [block() for _ in range(n_layer)], vocab_size, n_positions, n_embd, dropout, rngs
        )
        # The head's product, which the step sets up as it does a Linear's.
        self.dtype: Any = None
        self.dot_general = jax.lax.dot_general

    def __call__(self, input_ids: jax.Array, attention_mask: jax.Array | None = None) -> jax.Array:
        return self.head(self.hidden_states(input_ids, attention_mask))

    def hidden_states(self, input_ids: jax.Array, attention_mask: jax.Array | None = None) -> jax.Array:
        return self.transformer(jnp.asarray(input_ids), attention_mask)

    def head(self, hidden: jax.Array) -> jax.Array:
        dtype = self.dtype or hidden.dtype
        kernel = self.transformer.wte.embedding[...].astype(dtype).T
        logits = self.dot_general(hidden.astype(dtype), kernel, (((hidden.ndim - 1,), (0,)), ((), ())))
        return self.shard(logits, *("batch", "length")[: hidden.ndim - 1], "features")


def _layer_norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
