"""Flash attention (Dao 2023, arXiv:2307.08691), for what cuDNN's cannot do without a mask of every pair.

Each query sees one range of keys. That expresses causality, windows and packing alike, and a tile outside every
range is skipped. No kernel adds atomically, so the gradients are the same on every run.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from ..hashing import is_kept
from .calling import call, dot

__all__ = ["Pattern", "flash_attention"]

_LOG2E = math.log2(math.e)  # a GPU's exponential has base 2
_FLOOR = -1e30  # of a running maximum, so that a query with no key gives zeros


class Pattern(NamedTuple):
    """Which keys each query sees, and how it weighs them.

    Attributes:
        first, end: (rows, queries). The range of its keys.
        present: (rows, keys). It is 0 at padding.
        slopes: (heads,). ALiBi's penalty for each position between a query and a key.
        index, salt: (rows, heads, queries). What dropout hashes for the first key.
    """

    first: Any
    end: Any
    present: Any = None
    slopes: Any = None
    index: Any = None
    salt: Any = None


class _Settings(NamedTuple):
    scale: float
    dropout: float
    block: int  # how many queries, or keys, a program takes


def flash_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern, dropout: float = 0.0
) -> jax.Array:
    """On arrays of shape (rows, length, heads, head size). Keys and values may have fewer heads."""
    _, queries, _, size = query.shape
    width = max(pl.next_power_of_2(size), 16)
    block = min(max(pl.next_power_of_2(queries), 32), 128 if width <= 128 else 64)

    def padded(x: jax.Array, axis: int, multiple: int) -> jax.Array:
        return jnp.pad(x, [(0, -n % multiple * (at == axis % x.ndim)) for at, n in enumerate(x.shape)])

    operands = (padded(padded(x, 1, block), 3, width) for x in (query, key, value))
    pattern = jax.tree.map(lambda x: padded(x, -1, block) if x.ndim > 1 else x, pattern)
    return _attend(_Settings(size**-0.5, dropout, block), *operands, pattern)[:, :queries, :, :size]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: _Settings, query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern) -> jax.Array:
    return _forward(settings, query, key, value, pattern)[0]


def _forward(settings: _Settings, query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern) -> Any:
    log_sums = jax.ShapeDtypeStruct((len(query), query.shape[2], query.shape[1]), jnp.float32)
    out, log_sums = _launch(_attention_forward, settings, (query, key, value, pattern), (query, log_sums), step=64)
    return out, (query, key, value, pattern, out, log_sums)


def _backward(settings: _Settings, saved: Any, grad: jax.Array) -> Any:
    query, key, value, pattern, out, log_sums = saved
    (rows, keys, groups, width), heads = key.shape, query.shape[2]
    means = jnp.sum(out.astype(jnp.float32) * grad, -1).swapaxes(1, 2)
    operands, each_head = (query, key, value, pattern, grad, log_sums, means), (rows, keys, heads, width)
    (query_grad,) = _launch(_attention_query_grad, settings, operands, (query,), step=32)
    outputs = (jax.ShapeDtypeStruct(each_head, key.dtype),) * 2
    grads = _launch(_attention_key_grad, settings, operands, outputs, step=32, by_keys=True)
    return query_grad, *(x.reshape(rows, keys, groups, -1, width).sum(3) for x in grads), None


_attend.defvjp(_forward, _backward)


def _launch(
    kernel: Callable[..., None], settings: _Settings, operands: Any, outputs: Any, step: int, by_keys: bool = False
) -> Any:
    """One program for each row, head and block. It walks the other sequence, `step` positions at a time."""
    _, key, _, pattern, *_ = operands
    (rows, length, heads, width), block, step = outputs[0].shape, settings.block, min(step, settings.block)
    seen = _tiles_seen(pattern, key.shape[1], *((step, block) if by_keys else (block, step)))
    seen = seen.swapaxes(1, 2) if by_keys else seen
    walk = seen.argmax(2), jnp.where(seen.any(2), seen.shape[2] - seen[..., ::-1].argmax(2), 0)

    def whole_sequence(x: Any) -> pl.BlockSpec:
        match x.shape:
            case (_, positions, own, _):
                return pl.BlockSpec((None, positions, None, width), lambda _, h, r: (r, 0, h // (heads // own), 0))
            case (_, _, positions):
                return pl.BlockSpec((None, None, positions), lambda _, h, r: (r, h, 0))
            case (_, positions):
                return pl.BlockSpec((None, positions), lambda _, h, r: (r, 0))
        return pl.BlockSpec((None,), lambda _, h, r: (h,))

    def program(walk: Any, *refs: Any) -> None:
        own = pl.program_id(0)

        def loop(body: Callable[[Any, Any], Any], start: Any) -> Any:
            return jax.lax.fori_loop(walk[0][own], walk[1][own], lambda i, x: body(pl.ds(i * step, step), x), start)

        kernel(settings, pl.ds(own * block, block), loop, *refs)

    return call(
        program,
        walk,
        *operands,
        name=kernel.__name__.lstrip("_"),
        grid=(length // block, heads, rows),
        in_specs=jax.tree.map(whole_sequence, (walk, *operands)),
        out_specs=jax.tree.map(whole_sequence, outputs),
        out_shape=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs),
        warps=8 if block * width >= 128 * 64 else 4,
        stages=2,
    )


def _tiles_seen(pattern: Pattern, keys: int, height: int, width: int) -> jax.Array:
    """Whether each tile may hold a pair that counts: (rows, tiles of queries, tiles of keys)."""
    first, end = (x.reshape(len(x), -1, height) for x in pattern[:2])
    first, end = jnp.where(first < end, first, keys).min(2, keepdims=True), end.max(2, keepdims=True)
    starts = jnp.arange(0, keys, width)
    seen = (first < starts + width) & (starts < end)
    return seen if pattern.present is None else seen & pattern.present.reshape(len(seen), 1, -1, width).any(3)


def _tile(
    settings: _Settings, pattern: Pattern, products: jax.Array, queries: Any, keys: Any, key_axis: int
) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """A tile's masked scores, and its dropout. `queries` and `keys` are slices."""
    of_query, of_key = (functools.partial(jnp.expand_dims, axis=axis) for axis in (key_axis, 1 - key_axis))
    at, scores = of_key(keys.start + jnp.arange(keys.size)), products * (settings.scale * _LOG2E)
    if pattern.slopes is not None:
        scores -= pattern.slopes[...] * _LOG2E * abs(of_query(queries.start + jnp.arange(queries.size)) - at)
    seen = (of_query(pattern.first[queries]) <= at) & (at < of_query(pattern.end[queries]))
    if pattern.present is not None:
        seen &= of_key(pattern.present[keys]) != 0
    scores = jnp.where(seen, scores, -jnp.inf)
    if not settings.dropout:
        return scores, lambda x: x
    index, salt = of_query(pattern.index[queries]) + at.astype(jnp.uint32), of_query(pattern.salt[queries])
    kept = is_kept(index, salt, settings.dropout)
    return scores, lambda x: jnp.where(kept, x * (1 / (1 - settings.dropout)), 0.0)


def _attention_forward(settings: _Settings, queries: Any, loop: Any, *refs: Any) -> None:
    query, key, value, pattern, out, log_sums = refs
    own = query[queries, :]

    def include(keys: Any, carry: Any) -> Any:
        total, peak, weight = carry
        scores, dropout = _tile(settings, pattern, dot(own, key[keys, :], (1, 1)), queries, keys, key_axis=1)
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
        return total * decay[:, None] + dot(dropout(weights), value[keys, :]), new_peak, weight * decay + weights.sum(1)

    zeros = jnp.zeros(len(own), jnp.float32)
    total, peak, weight = loop(include, (jnp.zeros(own.shape, jnp.float32), zeros + _FLOOR, zeros))
    weight = jnp.where(weight == 0, 1.0, weight)
    out[queries, :], log_sums[queries] = (total / weight[:, None]).astype(out.dtype), peak + jnp.log2(weight)


def _attention_query_grad(settings: _Settings, queries: Any, loop: Any, *refs: Any) -> None:
    query, key, value, pattern, grad, log_sums, means, query_grad = refs
    own, own_grad, log_sum, mean = query[queries, :], grad[queries, :], log_sums[queries], means[queries]

    def include(keys: Any, total: jax.Array) -> jax.Array:
        other = key[keys, :]
        scores, dropout = _tile(settings, pattern, dot(own, other, (1, 1)), queries, keys, key_axis=1)
        weight_grads = dropout(dot(own_grad, value[keys, :], (1, 1)))
        return total + dot(jnp.exp2(scores - log_sum[:, None]) * (weight_grads - mean[:, None]), other)

    total = loop(include, jnp.zeros(own.shape, jnp.float32))
    query_grad[queries, :] = (total * settings.scale).astype(query_grad.dtype)


def _attention_key_grad(settings: _Settings, keys: Any, loop: Any, *refs: Any) -> None:
    """With keys down each tile, so that no product needs its left side transposed."""
    query, key, value, pattern, grad, log_sums, means, key_grad, value_grad = refs
    own, own_value = key[keys, :], value[keys, :]

    def include(queries: Any, totals: Any) -> Any:
        other, other_grad = query[queries, :], grad[queries, :]
        scores, dropout = _tile(settings, pattern, dot(own, other, (1, 1)), queries, keys, key_axis=0)
        weights = jnp.exp2(scores - log_sums[queries][None])
        score_grads = weights * (dropout(dot(own_value, other_grad, (1, 1))) - means[queries][None])
        return totals[0] + dot(score_grads, other), totals[1] + dot(dropout(weights), other_grad)

    for_key, for_value = loop(include, (jnp.zeros(own.shape, jnp.float32),) * 2)
    key_grad[keys, :] = (for_key * settings.scale).astype(key_grad.dtype)
    value_grad[keys, :] = for_value.astype(value_grad.dtype)
