"""ATen's convolutions, pools and norms of images. Each rule takes and gives arrays with their channels last."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from .operators import Call, Rule

__all__ = ["RULES", "convolve"]


def _each(value: Any, count: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(value, count).tolist())


def _convolution(x: jax.Array, weight: jax.Array, bias: Any, *settings: Any) -> jax.Array:
    (stride, padding, dilation, transposed, extra, groups), rank = settings, weight.ndim - 2
    stride, padding, dilation, extra = (_each(each, rank) for each in (stride, padding, dilation, extra))
    sides, spread, spatial = [(side, side) for side in padding], (1,) * rank, "DHW"[-rank:]
    if transposed:  # the gradient of a convolution, whose weight is (inputs, outputs of a group, ...)
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(grouped.reshape(-1, *grouped.shape[2:]), tuple(range(2, 2 + rank)))
        reach = (d * (k - 1) - p for d, k, p in zip(dilation, weight.shape[2:], padding, strict=True))
        sides, spread, stride = [(side, side + more) for side, more in zip(reach, extra, strict=True)], stride, spread
    kernel, names = weight.transpose(*range(2, 2 + rank), 1, 0), (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
    options = {"dimension_numbers": names, "feature_group_count": groups}
    y = convolve(x, kernel, stride, sides, lhs_dilation=spread, rhs_dilation=dilation, **options)
    return y if bias is None else y + bias


def convolve(x: jax.Array, kernel: jax.Array, stride: Any, padding: Any, **options: Any) -> jax.Array:
    """`lax.conv_general_dilated` with the channels last. On separate patches a product is faster."""
    is_dense = max(options["feature_group_count"], *options["lhs_dilation"], *options["rhs_dilation"]) == 1
    if tuple(stride) == kernel.shape[:-2] and min(stride) > 2 and is_dense and not np.any(padding):
        return _patches(x, stride) @ kernel.reshape(-1, kernel.shape[-1])
    return lax.conv_general_dilated(x, kernel, stride, padding, **options)


def _patches(x: jax.Array, size: tuple[int, ...]) -> jax.Array:
    """Each patch as a row."""
    counts, rank = [length // side for length, side in zip(x.shape[1:-1], size, strict=True)], len(size)
    x = x[:, *(slice(count * side) for count, side in zip(counts, size, strict=True))]
    x = x.reshape(len(x), *np.ravel([counts, size], "F"), -1)
    return x.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), -1).reshape(len(x), *counts, -1)


def _windows(x: jax.Array, out: Any, size: Any, stride: Any, padding: Any) -> dict[str, Any]:
    """The arguments of `reduce_window`. The result's shape tells how far `ceil_mode` reaches."""
    size, stride, padding = (_each(each, x.ndim - 2) for each in (size, stride or size, padding))
    facts = zip(out.shape[2:], x.shape[1:-1], size, stride, padding, strict=True)
    sides = [(p, max(0, (o - 1) * s + k - n - p)) for o, n, k, s, p in facts]
    return {
        "window_dimensions": (1, *size, 1),
        "window_strides": (1, *stride, 1),
        "padding": [(0, 0), *sides, (0, 0)],
    }


def _max_pool(
    x: jax.Array, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, *_: Any, call: Call
) -> Any:
    if np.max(dilation) > 1:
        raise NotImplementedError("a dilation")
    return lax.reduce_window(x, -np.inf, lax.max, **_windows(x, call.out[0], size, stride, padding)), None


def _average_pool(
    x: jax.Array,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
    *,
    call: Call,
) -> jax.Array:
    windows = _windows(x, call.out, size, stride, padding)
    counts = np.ones(())
    for axis, length in enumerate(x.shape[1:-1], 1):
        side, width = windows["padding"][axis][0], windows["window_dimensions"][axis]
        starts = np.arange(call.out.shape[axis + 1]) * windows["window_strides"][axis] - side
        bounds = (-side, length + side) if count_include_pad else (0, length)
        counts = counts[..., None] * (np.clip(starts + width, *bounds) - np.clip(starts, *bounds))
    return lax.reduce_window(x, 0.0, lax.add, **windows) / (divisor or counts[..., None].astype(x.dtype))


def _adaptive_pool(reduce: Rule, x: jax.Array, sizes: list[int]) -> jax.Array:
    for axis, count in reversed(list(enumerate(sizes, 1))):  # so that a tie goes to the first in a row
        if (length := x.shape[axis]) % count == 0:
            x = reduce(x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]), axis + 1)
        else:
            edges = ((index * length // count, -(-(index + 1) * length // count)) for index in range(count))
            x = jnp.stack([reduce(lax.slice_in_dim(x, *own, axis=axis), axis) for own in edges], axis)
    return x


def _antialiased(x: jax.Array, size: list[int], align_corners: bool, *scales: float | None, call: Call) -> jax.Array:
    """It is linear along each side, so PyTorch itself tells the weights."""
    for axis, (count, scale) in enumerate(zip(size, (*scales, None, None), strict=False), 1):
        length = x.shape[axis]
        weights = call.node.target(torch.eye(length)[None, None], [count, length], align_corners, scale)[0, 0]
        x = jnp.moveaxis(jnp.tensordot(weights.numpy(), x, (1, axis), precision="highest"), 0, axis)
    return x


def _normalized(x: jax.Array, weight: Any, bias: Any, mean: jax.Array, variance: jax.Array, eps: float) -> jax.Array:
    y = (x - mean) * (lax.rsqrt(variance + eps) * (1 if weight is None else weight))
    return (y if bias is None else y + bias).astype(x.dtype)


def _batch_norm(x: jax.Array, weight: Any, bias: Any, *rest: Any) -> Any:
    *running, training, momentum, eps = rest
    if not training:
        return _normalized(x, weight, bias, running[0], running[1], eps), None, None, *running
    wide, axes, count = x.astype(jnp.float32), range(x.ndim - 1), math.prod(x.shape[:-1])
    mean = wide.mean(axes)
    variance = jnp.square(wide - mean).mean(axes)
    seen = mean, variance * (count / max(count - 1, 1))
    updated = [(1 - momentum) * old + momentum * new for old, new in zip(running, seen, strict=False)]
    return _normalized(x, weight, bias, mean, variance, eps), None, None, *updated


def _group_norm(
    x: jax.Array, weight: Any, bias: Any, rows: int, channels: int, size: int, groups: int, eps: float
) -> Any:
    parts = x.reshape(rows, size, groups, -1).astype(jnp.float32)
    y = _normalized(parts, None, None, parts.mean((1, 3), keepdims=True), parts.var((1, 3), keepdims=True), eps)
    y = y.reshape(x.shape) * (1 if weight is None else weight)
    return y if bias is None else y + bias, None, None


def _adaptive_max_pool(x: jax.Array, sizes: list[int]) -> Any:
    def first_max(x: jax.Array, axis: int) -> jax.Array:
        return jnp.take_along_axis(x, x.argmax(axis, keepdims=True), axis).squeeze(axis)

    return _adaptive_pool(first_max, x, sizes), None


RULES: dict[str, Rule] = {
    "_adaptive_avg_pool2d": functools.partial(_adaptive_pool, jnp.mean),
    "_adaptive_avg_pool3d": functools.partial(_adaptive_pool, jnp.mean),
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit_functional": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda *args: _batch_norm(*args[:5], False, *args[5:])[:3],
    "_upsample_bicubic2d_aa": _antialiased,
    "_upsample_bilinear2d_aa": _antialiased,
    "adaptive_max_pool2d": _adaptive_max_pool,
    "adaptive_max_pool3d": _adaptive_max_pool,
    "avg_pool2d": _average_pool,
    "avg_pool3d": _average_pool,
    "convolution": _convolution,
    "max_pool2d_with_indices": _max_pool,
    "max_pool3d_with_indices": _max_pool,
    "native_group_norm": _group_norm,
}
