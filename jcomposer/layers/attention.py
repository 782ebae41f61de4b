"""Scaled dot-product attention, without the projections around it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.fast_paths import fits_cudnn
from ..core.layout import Sharded
from .dropout import Dropout

__all__ = ["Attention"]


class Attention(Sharded):
    """Takes queries, keys and values of shape (batch, length, heads, head size).

    On a GPU the step runs it as cuDNN's fused kernel, unless there is a padding mask, dropout or a bias.

    Attributes:
        bias_fn: `(query, key) -> bias`, added to the scaled scores in float32. `alibi` sets it.
    """

    def __init__(self, *, causal: bool, dropout: float = 0.0, rngs: nnx.Rngs) -> None:
        self.causal = causal
        self.dropout = Dropout(dropout, rngs=rngs)
        self.bias_fn: Callable[[jax.Array, jax.Array], jax.Array] | None = None
        self.use_cudnn = False

    def __call__(
        self, query: jax.Array, key: jax.Array, value: jax.Array, attention_mask: jax.Array | None = None
    ) -> jax.Array:
        # A device takes whole sequences for some of the heads, so the kernel itself needs no communication.
        query, key, value = (self.shard(x, "batch", None, "heads") for x in (query, key, value))
        return self.shard(self._attend(query, key, value, attention_mask), "batch", "length", "features")

    def _attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, attention_mask: jax.Array | None
    ) -> jax.Array:
        drops = self.dropout.rate > 0 and not self.dropout.deterministic
        bias = None if self.bias_fn is None else self.bias_fn(query, key)
        is_plain = attention_mask is None and bias is None and not drops
        divides = self.layout is None or key.shape[-2] % self.layout.shards("heads") == 0
        if self.use_cudnn and is_plain and divides and fits_cudnn(query, key, value):
            return jax.nn.dot_product_attention(query, key, value, is_causal=self.causal, implementation="cudnn")

        query, key, value = (x.swapaxes(1, 2) for x in (query * query.shape[-1] ** -0.5, key, value))
        scores = jnp.einsum("bhqd,bhkd->bhqk", query, key).astype(jnp.float32)
        if bias is not None:
            scores += bias
        # Finite, so that a row of nothing but padding gives no NaN.
        hidden = jnp.finfo(scores.dtype).min
        if self.causal:
            scores = jnp.where(jnp.tri(scores.shape[-1], dtype=bool), scores, hidden)
        if attention_mask is not None:
            scores = jnp.where(attention_mask[:, None, None, :] != 0, scores, hidden)
        weights = self.dropout(jax.nn.softmax(scores).astype(value.dtype))
        return jnp.einsum("bhqk,bhkd->bhqd", weights, value).swapaxes(1, 2)
