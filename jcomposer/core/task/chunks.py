"""A function of sequences, a few positions at a time, so that what it makes in between never exists whole."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..model.layout import Layout
from ..model.tracing import read_only_as
from ..model.variables import Arrays

__all__ = ["cut", "map_chunks", "sum_chunks"]


def cut(x: jax.Array, count: int, fill: int = 0) -> jax.Array:
    """From (rows, length, ...) to (count, rows, length / count, ...), with `fill` where that does not divide."""
    rows, length, *rest = x.shape
    size = math.ceil(length / count)
    x = jnp.pad(x, [(0, 0), (0, size * count - length), *[(0, 0)] * len(rest)], constant_values=fill)
    return x.reshape(rows, count, size, *rest).swapaxes(0, 1)


def map_chunks(function: Callable[..., Any], *chunks: Any, length: int) -> Any:
    """Each chunk's results, joined to (rows, length, ...). A gradient computes each chunk a second time."""

    def joined(x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, :length]

    return jax.tree.map(joined, jax.lax.map(lambda chunk: jax.checkpoint(function)(*chunk), chunks))


def sum_chunks(
    function: Callable[..., Arrays],
    inputs: jax.Array,
    *labels: jax.Array,
    used: jax.Array | int,
    dtype: Any,
    layout: Layout,
) -> Arrays:
    """The sum of `function(inputs[i], *labels[i])` over the first `used` chunks. Only its `total` has a gradient.

    That is taken while a chunk is at hand, so nothing is computed twice. `dtype` is the compute type, or None.
    """
    first = [x[0] for x in (inputs, *labels)]
    function, weights = jax.closure_convert(function, *first)
    fixed_inputs, fixed_weights = jax.lax.stop_gradient((inputs, weights))
    if dtype:  # cast once, and not for each chunk
        narrow = read_only_as(dtype, lambda own: function(*first, *own.values()), dict(enumerate(weights)))
        fixed_weights = [x.astype(dtype) if index in narrow else x for index, x in enumerate(fixed_weights)]

    def total(chunk: jax.Array, own: list[jax.Array], index: jax.Array) -> tuple[jax.Array, Arrays]:
        own = [x.astype(like.dtype) for x, like in zip(own, weights, strict=True)]
        sums = function(chunk, *(x[index] for x in labels), *own)
        return sums["total"], sums

    def add(index: jax.Array, carry: Any) -> Any:
        input_grads, rest = carry
        (grad, weight_grads), sums = jax.grad(total, (0, 1), has_aux=True)(fixed_inputs[index], fixed_weights, index)
        return input_grads.at[index].set(grad), jax.tree.map(jnp.add, rest, (weight_grads, sums))

    like = inputs, (weights, jax.eval_shape(total, inputs[0], weights, 0)[1])
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
    input_grads, (weight_grads, sums) = jax.lax.fori_loop(0, used, add, zeros)
    grads = [input_grads, *weight_grads]
    if layout.shards_weights:  # before the backward pass, which needs the memory
        grads = jax.lax.optimization_barrier([input_grads, *map(layout.scatter_sum, weight_grads)])
    return sums | {"total": _with_gradients(sums["total"], [inputs, *weights], grads)}


@jax.custom_jvp
def _with_gradients(value: jax.Array, arguments: list[jax.Array], grads: list[jax.Array]) -> jax.Array:
    return value


@_with_gradients.defjvp
def _with_gradients_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    value, _, grads = primals
    return value, sum(jnp.sum(grad * t, dtype=value.dtype) for grad, t in zip(grads, tangents[1], strict=True))
