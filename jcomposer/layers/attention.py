"""Scaled dot-product attention, without the projections around it."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.model.fused_attention import FusedAttention, valid_kernel
from ..core.model.layout import Layout, Sharded
from ..core.task.batch import document_starts
from .dropout import Dropout
from .positions import alibi_bias_for, alibi_slopes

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

    On a GPU the step runs it as one fused kernel, unless it is in 32 bits, or has a bias other than ALiBi's.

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
        kernel = self._kernel(query, key, value, attention_mask is not None, segment_ids is not None)
        if kernel:
            out = self._fused(kernel, query, key, value, attention_mask, segment_ids)
        else:
            out = self._plain(query, key, value, attention_mask, segment_ids)
        return self.shard(out, "batch", "length", "features")

    def _kernel(
        self, query: jax.Array, key: jax.Array, value: jax.Array, padded: bool, packed: bool
    ) -> FusedAttention | None:
        dropout, alibi = self.dropout, self.bias_fn is alibi_bias_for
        rate = 0.0 if dropout.deterministic else dropout.rate
        is_stock = type(dropout) is Dropout and rate < 1 and not dropout.broadcast_dims
        if not (self.gpu_kernels and self.layout and is_stock and self.cache is None and (alibi or not self.bias_fn)):
            return None

        def layer(form: FusedAttention) -> Attention:
            made = Attention(causal=form.causal, dropout=form.dropout, window=form.window, rngs=nnx.Rngs(0))
            made.bias_fn = alibi_bias_for if alibi else None
            return made

        def fused(form: FusedAttention, *operands: Any, **rows: Any) -> jax.Array:
            return layer(form)._fused(form, *operands, **rows)

        def plain(form: FusedAttention, *operands: Any, **rows: Any) -> jax.Array:
            return layer(form)._plain(*operands, **rows)

        window = self.window if self.causal and self.window and self.window < key.shape[1] else None
        form = FusedAttention(self.causal, window, padded, packed, alibi, rate)
        return valid_kernel(form, query, key, value, self.layout, fused, plain)

    def _fused(
        self, kernel: FusedAttention, query: jax.Array, key: jax.Array, value: jax.Array, present: Any, segment_ids: Any
    ) -> jax.Array:
        (rows, queries, heads, _), seeds = query.shape, []
        if kernel.dropout:  # band by band, so that the mask is that of the plain path
            bands = self._bands(queries, key.shape[1])
            drawn = [self.dropout.seeds((rows, heads, end - first, keys)) for first, end, keys in bands]
            seeds = [jnp.concatenate(parts, axis=2) for parts in zip(*drawn, strict=True)]
        slopes, layout = alibi_slopes(heads) if kernel.alibi else None, self.layout or Layout.single()
        return kernel(query, key, value, layout, present=present, segment_ids=segment_ids, slopes=slopes, seeds=seeds)

    @jax.named_scope("plain_attention")
    def _plain(self, query: jax.Array, key: jax.Array, value: jax.Array, present: Any, segment_ids: Any) -> jax.Array:
        query, key, value = (x.swapaxes(1, 2) for x in (query * query.shape[-1] ** -0.5, key, value))
        key, value, start = (key, value, 0) if self.cache is None else self.cache.extend(key, value)
        queries, keys = query.shape[2], key.shape[2]
        bias = None if self.bias_fn is None else self.bias_fn(query.swapaxes(1, 2), key.swapaxes(1, 2))
        masks = [] if present is None else [present[:, None, None, :] != 0]
        if segment_ids is not None:
            starts = document_starts(segment_ids)
            masks.append(starts[:, None, :, None] == starts[:, None, None, :])
        if self.causal:
            distances = start + jnp.arange(queries)[:, None] - jnp.arange(keys)
            masks.append((distances >= 0) & (distances < (self.window or keys)))
        allowed = functools.reduce(jnp.logical_and, masks) if masks else None
        if len(bands := self._bands(queries, keys)) == 1:
            return self._attend(query, key, value, bias, allowed).swapaxes(1, 2)

        def band(first: int, end: int, keys: int) -> jax.Array:
            own = (x if x is None else x[..., first:end, :keys] for x in (bias, allowed))
            return self._attend(query[:, :, first:end], key[:, :, :keys], value[:, :, :keys], *own)

        return jnp.concatenate(list(itertools.starmap(band, bands)), axis=2).swapaxes(1, 2)

    def _bands(self, queries: int, keys: int) -> list[tuple[int, int, int]]:
        """Runs of queries, each with the number of keys that it needs. That leaves out up to 3/8 of the scores."""
        if not self.causal or queries != keys:
            return [(0, queries, keys)]
        count = max(1, min(_MOST_BANDS, queries // _SMALLEST_BAND))
        edges = itertools.pairwise(queries * index // count for index in range(count + 1))
        return [(first, end, end) for first, end in edges]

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
