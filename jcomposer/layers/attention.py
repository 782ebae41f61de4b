"""Scaled dot-product attention, without the projections around it."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.model.fast_paths import fits_cudnn
from ..core.model.layout import Sharded
from .dropout import Dropout
from .positions import document_starts

__all__ = ["Attention", "KeyValueCache"]

_SMALLEST_BAND, _MOST_BANDS = 128, 4  # of queries; each band is more to compile


class KeyValueCache(nnx.Module):
    """The keys and values of up to `capacity` positions, as (batch, heads, capacity, head size)."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.keys, self.values, self.length = (nnx.Cache(jnp.zeros((), jnp.int32)) for _ in range(3))

    def extend(self, key: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array | int]:
        """The keys and values to attend to, and where the new ones start. The first call sets the shapes."""
        start, is_first = self.length[...], self.keys.ndim == 0
        for held, new in ((self.keys, key), (self.values, value)):
            old = jnp.zeros_like(new, shape=(*new.shape[:2], self.capacity, new.shape[3])) if is_first else held[...]
            held.set_value(jax.lax.dynamic_update_slice_in_dim(old, new, start, axis=2))
        self.length[...] = start + key.shape[2]
        return (key, value, 0) if is_first else (self.keys[...], self.values[...], start)


class Attention(Sharded):
    """Takes queries, keys and values of shape (batch, length, heads, head size). Keys may have fewer heads.

    On a GPU the step runs it as cuDNN's fused kernel, unless there is dropout or a bias, or a mask of odd length.

    Attributes:
        window: How many positions a causal query sees, its own included. None is all before it.
        bias_fn: `(query, key) -> bias`, added to the scaled scores in float32. `alibi` sets it.
        cache: Set by `generate`, in its own copy.
    """

    def __init__(self, *, causal: bool, dropout: float = 0.0, window: int | None = None, rngs: nnx.Rngs) -> None:
        self.causal, self.window = causal, window
        self.dropout = Dropout(dropout, rngs=rngs)
        self.bias_fn: Callable[[jax.Array, jax.Array], jax.Array] | None = None
        self.cache: KeyValueCache | None = nnx.data(None)
        self.use_cudnn = False

    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        attention_mask: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """`attention_mask` is 0 at padding. Each run of equal `segment_ids` is a document that sees only itself."""
        # A device takes whole sequences for some of the heads, so the kernel itself needs no communication.
        query, key, value = (self.shard(x, "batch", None, "heads") for x in (query, key, value))
        allowed = None if attention_mask is None else attention_mask[:, None, None, :] != 0
        if segment_ids is not None:
            starts = document_starts(segment_ids)
            within = starts[:, None, :, None] == starts[:, None, None, :]
            allowed = within if allowed is None else within & allowed
        attend = self._fused if self._is_fusable(query, key, value, allowed) else self._plain
        return self.shard(attend(query, key, value, allowed), "batch", "length", "features")

    def _is_fusable(self, query: jax.Array, key: jax.Array, value: jax.Array, allowed: jax.Array | None) -> bool:
        drops = self.dropout.rate > 0 and not self.dropout.deterministic
        is_plain = not drops and self.bias_fn is None and self.cache is None
        takes_mask = (allowed is None and not self._has_window(key.shape[1])) or key.shape[1] % 2 == 0
        divides = self.layout is None or key.shape[2] % self.layout.shards("heads") == 0
        return self.use_cudnn and is_plain and takes_mask and divides and fits_cudnn(query, key, value)

    def _fused(self, query: jax.Array, key: jax.Array, value: jax.Array, allowed: jax.Array | None) -> jax.Array:
        rows, length = query.shape[:2]
        if self._has_window(length):
            allowed = self._in_sight(length, length, 0) & (True if allowed is None else allowed)
        mask = None if allowed is None else jnp.broadcast_to(allowed, (rows, 1, length, length))
        return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=self.causal, implementation="cudnn")

    def _plain(self, query: jax.Array, key: jax.Array, value: jax.Array, allowed: jax.Array | None) -> jax.Array:
        query, key, value = (x.swapaxes(1, 2) for x in (query * query.shape[-1] ** -0.5, key, value))
        key, value, start = (key, value, 0) if self.cache is None else self.cache.extend(key, value)
        queries, keys = query.shape[2], key.shape[2]
        bias = None if self.bias_fn is None else self.bias_fn(query.swapaxes(1, 2), key.swapaxes(1, 2))
        if self.causal:
            allowed = self._in_sight(queries, keys, start) & (True if allowed is None else allowed)
        if not self.causal or queries != keys or queries < 2 * _SMALLEST_BAND:
            return self._attend(query, key, value, bias, allowed).swapaxes(1, 2)

        def band(first: int, end: int) -> jax.Array:
            """These queries need no later key. That leaves out up to 3/8 of the scores, and of their memory."""
            own = (x if x is None else x[..., first:end, :end] for x in (bias, allowed))
            return self._attend(query[:, :, first:end], key[:, :, :end], value[:, :, :end], *own)

        count = min(_MOST_BANDS, queries // _SMALLEST_BAND)
        bands = itertools.pairwise(queries * index // count for index in range(count + 1))
        return jnp.concatenate(list(itertools.starmap(band, bands)), axis=2).swapaxes(1, 2)

    def _attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None, allowed: jax.Array | None
    ) -> jax.Array:
        """With heads before positions. Those that share a key head count as more queries of it."""
        (rows, heads, queries, size), (groups, keys) = query.shape, key.shape[1:3]
        scores = jnp.einsum("bhqd,bhkd->bhqk", query.reshape(rows, groups, -1, size), key)
        scores = scores.reshape(rows, heads, queries, keys).astype(jnp.float32)
        if bias is not None:
            scores += bias
        if allowed is not None:  # a finite floor, so that a row of nothing but padding gives no NaN
            scores = jnp.where(allowed, scores, jnp.finfo(scores.dtype).min)
        weights = self.dropout(jax.nn.softmax(scores).astype(value.dtype)).reshape(rows, groups, -1, keys)
        return jnp.einsum("bhqk,bhkd->bhqd", weights, value).reshape(rows, heads, queries, -1)

    def _has_window(self, keys: int) -> bool:
        return self.window is not None and self.window < keys

    def _in_sight(self, queries: int, keys: int, start: jax.Array | int) -> jax.Array:
        distances = start + jnp.arange(queries)[:, None] - jnp.arange(keys)
        return (distances >= 0) & (distances < (self.window or keys))
