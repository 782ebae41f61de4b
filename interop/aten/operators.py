"""ATen's plain operators in JAX, with PyTorch's gradients at ties, bounds and zero.

A rule takes the operator's arguments. One with the keyword `call` also gets what is known of that call.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jcomposer.layers import Dropout

__all__ = ["POINTWISE", "RULES", "Call", "Rule", "dropout"]

Rule = Callable[..., Any]


class Call(NamedTuple):
    """A node of the graph. Without a `key`, every random draw gives a fixed value."""

    node: Any
    key: jax.Array | None
    model: Any
    padding: tuple[jax.Array, ...] = ()  # of an attention: the parts of its mask that say which keys are present

    @property
    def out(self) -> Any:
        """The result's shape and type."""
        return self.node.meta["val"]


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    if key is None or rate in (0, 1):
        return x * (0 if rate == 1 else 1 / (1 - rate))
    return Dropout(rate, rngs=nnx.Rngs(key))(x)


def _abs(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, jnp.abs(x)) if jnp.issubdtype(x.dtype, jnp.floating) else jnp.abs(x)


def _clamp(x: jax.Array, min: Any = None, max: Any = None) -> jax.Array:
    x = x if min is None else jnp.where(x < _scalar(min), _scalar(min), x)
    return x if max is None else jnp.where(x > _scalar(max), _scalar(max), x)


def _scalar(x: Any) -> Any:
    """PyTorch's integers have 64 bits, and their extremes serve as infinities."""
    return int(np.clip(x, -(2**31), 2**31 - 1)) if type(x) is int else x


def _div(x: Any, y: Any, rounding_mode: str | None = None) -> jax.Array:
    if rounding_mode == "trunc":
        return jnp.sign(x) * jnp.sign(y) * (abs(x) // abs(y))
    return x // y if rounding_mode else x / y


def _pow(x: Any, y: Any) -> jax.Array:
    return x ** (int(y) if isinstance(y, float) and y.is_integer() and jnp.issubdtype(x.dtype, jnp.floating) else y)


def _elu(x: jax.Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> jax.Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos cosh exp exp2 "
    "expm1 floor fmod isinf isnan log log10 log1p log2 logical_and logical_not logical_or logical_xor maximum minimum "
    "reciprocal remainder sign sin sinh sqrt tan tanh trunc where"
)
POINTWISE: dict[str, Rule] = {
    **{name: getattr(jnp, name) for name in _SAME_NAME.split()},
    **{name: getattr(operator, name) for name in ("mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(jax.nn, name) for name in ("relu", "sigmoid", "silu")},
    **dict.fromkeys(("alias", "clone", "_to_copy", "lift_fresh_copy"), lambda x: x),
    "abs": _abs,
    "add": lambda x, y, alpha=1: x + (y if alpha == 1 else alpha * y),
    "clamp": _clamp,
    "div": _div,
    "elu": _elu,
    "erf": lax.erf,
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "hardtanh": lambda x, low=-1, high=1: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, slope * x),
    "pow": _pow,
    "round": lambda x, decimals=0: jnp.round(x, decimals),
    "rsqrt": lambda x: lax.rsqrt(x * 1.0),
    "stop_gradient": lax.stop_gradient,
    "sub": lambda x, y, alpha=1: x - (y if alpha == 1 else alpha * y),
}


# Reductions.


def _axes(x: jax.Array, dim: Any) -> Any:
    """No axes, like an empty list of them, means all."""
    return None if dim in (None, []) or not x.ndim else dim if isinstance(dim, int) else tuple(dim)


def _reduction(function: Rule) -> Rule:
    return lambda x, dim=None, keepdim=False: function(x, _axes(x, dim), keepdims=keepdim)


def _extreme(function: Rule, find: Rule) -> Rule:
    """Along an axis, the whole gradient goes to the first of several equal values."""

    def rule(x: jax.Array, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return function(x)
        indices = find(x, dim, keepdims=True)
        return tuple(y if keepdim else y.squeeze(dim) for y in (jnp.take_along_axis(x, indices, dim), indices))

    return rule


def _var(x: jax.Array, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> jax.Array:
    return jnp.var(x, _axes(x, dim), correction=1 if correction is None else correction, keepdims=keepdim)


def _vector_norm(x: jax.Array, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> jax.Array:
    if not 0 < ord < math.inf:
        return jnp.linalg.vector_norm(x, axis=_axes(x, dim), keepdims=keepdim, ord=ord)
    total = jnp.sum(_pow(_abs(x), float(ord)), _axes(x, dim), keepdims=keepdim)
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / ord))


def _sort(x: jax.Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    indices = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, indices, dim), indices


def _topk(x: jax.Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    indices = jnp.moveaxis(lax.top_k(jnp.moveaxis(x if largest else -x, dim, -1), k)[1], -1, dim)
    return jnp.take_along_axis(x, indices, dim), indices


def _layer_norm(x: jax.Array, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    axes = range(-len(shape), 0)
    centered = x - x.mean(axes, keepdims=True)
    y = centered * lax.rsqrt(jnp.square(centered).mean(axes, keepdims=True) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, None, None


# Indexing. An index that is out of range reads NaN, so that the run stops, where JAX would read the last row.


def _along(x: jax.Array, dim: int, index: Any) -> tuple[Any, ...]:
    return *[slice(None)] * (dim % x.ndim), index


def _indices(indices: list[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _grid(index: jax.Array, dim: int) -> tuple[Any, ...]:
    axes = jnp.indices(index.shape, sparse=True)
    return tuple(index if axis == dim % index.ndim else own for axis, own in enumerate(axes))


def _embedding(weight: jax.Array, ids: jax.Array, padding_idx: int = -1, by_frequency: bool = False, *_: Any) -> Any:
    if by_frequency:
        raise NotImplementedError("scale_grad_by_freq")
    rows = weight.at[ids].get(mode="fill", wrap_negative_indices=False)
    return rows if padding_idx < 0 else jnp.where((ids == padding_idx)[..., None], lax.stop_gradient(rows), rows)


def _index_put(x: jax.Array, indices: list[Any], values: jax.Array, accumulate: bool = False) -> jax.Array:
    mask = indices[-1]
    if mask is not None and mask.dtype == bool:
        if values.size != 1 or any(index is not None for index in indices[:-1]):
            raise NotImplementedError("a mask and several values. Use torch.where")
        mask = mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim - len(indices) + 1))
        return jnp.where(mask, values.reshape(()) + (x if accumulate else 0), x)
    place = x.at[_indices(indices)]
    return (place.add if accumulate else place.set)(values.astype(x.dtype))


def _scatter(how: str) -> Rule:
    def rule(x: jax.Array, dim: int, index: jax.Array, source: Any) -> jax.Array:
        source = source[tuple(map(slice, index.shape))] if jnp.ndim(source) else source
        return getattr(x.at[_grid(index, dim)], how)(jnp.asarray(source, x.dtype))

    return rule


def _as_strided(x: jax.Array, size: list[int], stride: list[int], offset: int | None = None, *, call: Call) -> Any:
    """The strides count in the order that PyTorch would have stored `x` in."""
    like = call.node.args[0].meta["val"]
    order = np.argsort([-step for step in like.stride()], kind="stable").tolist()
    if like.storage_offset() or not like.permute(order).is_contiguous():
        raise NotImplementedError("a view of a view")
    stored = x.transpose(order).ravel()
    places = sum(map(operator.mul, np.indices(size, sparse=True), stride), offset or 0)
    return stored.reshape(size) if np.array_equal(np.ravel(places), np.arange(x.size)) else stored[places]


def _pad(x: jax.Array, pad: list[int], value: float = 0) -> jax.Array:
    sides = [(pad[index], pad[index + 1], 0) for index in range(0, len(pad), 2)][::-1]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(sides)) + sides)


def _cat(arrays: list[jax.Array], dim: int = 0) -> jax.Array:
    return jnp.concatenate([x for x in arrays if x.shape != (0,)] or arrays, dim)


# New arrays.


def _filled(_: Any, value: Any = 0, *, call: Call) -> jax.Array:
    return jnp.full(call.out.shape, _scalar(value))


def _drawn(draw: Rule, fixed: float) -> Rule:
    def rule(*_: Any, call: Call, generator: None = None) -> jax.Array:
        return jnp.full(call.out.shape, fixed) if call.key is None else draw(call.key, call.out.shape)

    return rule


def _bernoulli(x: jax.Array, p: Any = None, *, call: Call, generator: None = None) -> jax.Array:
    return jnp.ones(x.shape) if call.key is None else jax.random.bernoulli(call.key, x if p is None else p, x.shape)


def _uniform(x: jax.Array, low: float = 0, high: float = 1, *, call: Call, generator: None = None) -> jax.Array:
    return low + (high - low) * _drawn(jax.random.uniform, 0.5)(call=call)


def _normal(x: jax.Array, mean: float = 0, std: float = 1, *, call: Call, generator: None = None) -> jax.Array:
    return mean + std * _drawn(jax.random.normal, 0.0)(call=call)


RULES: dict[str, Rule] = {
    **POINTWISE,
    **{name: _reduction(getattr(jnp, name)) for name in ("sum", "mean", "prod", "amax", "amin", "any", "all")},
    **{name: _reduction(getattr(jnp, name)) for name in ("argmax", "argmin")},
    **dict.fromkeys(("view", "squeeze", "unsqueeze"), lambda x, *_, call: x.reshape(call.out.shape)),
    **dict.fromkeys(("full", "full_like"), _filled),
    **dict.fromkeys(("empty", "empty_strided", "empty_permuted"), lambda *_, call: _filled(None, call=call)),
    **dict.fromkeys(("rand", "rand_like"), _drawn(jax.random.uniform, 0.5)),
    **dict.fromkeys(("randn", "randn_like"), _drawn(jax.random.normal, 0.0)),
    **dict.fromkeys(("mm", "bmm"), jnp.matmul),
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "addmm": lambda bias, x, y, beta=1, alpha=1: (beta and beta * bias) + alpha * (x @ y),
    "arange": lambda start, end, step=1, *, call: start + step * np.arange(len(call.out)),
    "as_strided": _as_strided,
    "bernoulli": _bernoulli,
    "cat": _cat,
    "constant_pad_nd": _pad,
    "copy": lambda x, source, *_: jnp.broadcast_to(source, x.shape),
    "cumprod": jnp.cumprod,
    "cumsum": jnp.cumsum,
    "embedding": _embedding,
    "expand": lambda x, *_, call, implicit=False: jnp.broadcast_to(x, call.out.shape),
    "flip": jnp.flip,
    "gather": lambda x, dim, index, sparse_grad=False: x.at[_grid(index, dim)].get(mode="fill"),
    "index": lambda x, indices: x.at[_indices(indices)].get(mode="fill"),
    "index_put": _index_put,
    "index_select": lambda x, dim, index: jnp.take(x, jnp.atleast_1d(index), dim),
    "linalg_vector_norm": _vector_norm,
    "linear": lambda x, weight, bias=None: x @ weight.T if bias is None else x @ weight.T + bias,
    "max": _extreme(jnp.max, jnp.argmax),
    "min": _extreme(jnp.min, jnp.argmin),
    "native_dropout": lambda x, rate, train, *, call: (x if train is False else dropout(x, rate, call.key), None),
    "native_layer_norm": _layer_norm,
    "normal_functional": _normal,
    "permute": jnp.transpose,
    "repeat": jnp.tile,
    "scalar_tensor": functools.partial(_filled, None),
    "scatter": _scatter("set"),
    "scatter_add": _scatter("add"),
    "select": lambda x, dim, index: x[_along(x, dim, index)],
    "slice": lambda x, dim=0, start=None, end=None, step=1: x[_along(x, dim, slice(start, end, step))],
    "slice_scatter": lambda x, y, dim=0, start=None, end=None, step=1: x.at[
        _along(x, dim, slice(start, end, step))
    ].set(y.astype(x.dtype)),
    "sort": _sort,
    "split_with_sizes": lambda x, sizes, dim=0: jnp.split(x, np.cumsum(sizes)[:-1], dim),
    "topk": _topk,
    "uniform": _uniform,
    "var": _var,
    "var_mean": lambda x, dim=None, **how: (
        _var(x, dim, **how),
        x.mean(_axes(x, dim), keepdims=how.get("keepdim", False)),
    ),
}
