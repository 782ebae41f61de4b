"""Pillow's image operations as RandAugment and AugMix use them, on one HWC uint8 image.

Under `vmap` a switch would run all thirteen. So an operation only picks the arguments of three passes
over the pixels (a warp, a look-up and a blend), and then the pass to keep.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

__all__ = ["OPERATIONS", "SAFE_OPERATIONS", "amounts", "operate", "pick"]

_LOOK_UPS = ("autocontrast", "equalize", "posterize", "solarize")
_WARPS = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")
_BLENDS = ("color", "contrast", "brightness", "sharpness")

SAFE_OPERATIONS = _LOOK_UPS + _WARPS  # robustness benchmarks use the blends as corruptions
OPERATIONS = SAFE_OPERATIONS + _BLENDS


def pick(operation: jax.Array, options: Mapping[str, Any], default: Any = 0) -> jax.Array:
    """The option for `OPERATIONS[operation]`."""
    chosen = jnp.asarray(default)
    for name, option in options.items():
        chosen = jnp.where(operation == OPERATIONS.index(name), jnp.asarray(option), chosen)
    return chosen


def amounts(
    strength: jax.Array, heads: jax.Array, severity: float, size: tuple[int, ...], original: bool
) -> dict[str, jax.Array]:
    """The argument of each operation that takes one, for a `strength` between 0 and 1 and the toss of a coin."""
    lowest = min(0.1, severity)
    level, sign = lowest + (severity - lowest) * strength, jnp.where(heads, -1, 1)
    if original:
        factor = brightness = 0.1 + 0.18 * level
    else:
        factor = jnp.where(heads, 1 + max(severity - 1, 0) * strength, 1 - 0.09 * severity * (1 - strength))
        brightness = jnp.where(factor > 1, 0.75 * factor, factor)
    return {
        "posterize": 4 - jnp.floor(0.4 * level),
        "solarize": 256 - jnp.floor(25.6 * level),
        "rotate": sign * jnp.floor(3 * level),
        "shear_x": sign * 0.03 * level,
        "shear_y": sign * 0.03 * level,
        "translate_x": sign * jnp.floor(level * size[1] / 30),
        "translate_y": sign * jnp.floor(level * size[0] / 30),
        "color": factor,
        "contrast": factor,
        "brightness": brightness,
        "sharpness": factor,
    }


def operate(image: jax.Array, operation: jax.Array, amount: jax.Array) -> jax.Array:
    """`image` after `OPERATIONS[operation]`, whose argument in Pillow is `amount`."""
    looked_up = jax.vmap(_look_up, in_axes=(2, None, None), out_axes=2)(image, operation, amount)
    warped = _warp(image, pick(operation, _affine_maps(amount, image.shape[:2])))
    blended = _blend(image, operation, amount)
    return jnp.where(
        operation < len(_LOOK_UPS), looked_up, jnp.where(operation < len(SAFE_OPERATIONS), warped, blended)
    )


def _look_up(channel: jax.Array, operation: jax.Array, amount: jax.Array) -> jax.Array:
    channel, values, whole = channel.astype(int), jnp.arange(256), amount.astype(int)
    counts = jnp.bincount(channel.ravel(), length=256)
    low, high = jnp.where(counts, values, 255).min(), jnp.where(counts, values, 0).max()
    per_level = (channel.size - counts[high]) // 255
    below = jnp.cumsum(counts) - counts
    tables = {
        "autocontrast": jnp.where(high > low, 255 * (values - low) // jnp.maximum(high - low, 1), values),
        "equalize": jnp.where(per_level, (below + per_level // 2) // jnp.maximum(per_level, 1), values),
        "posterize": values >> (8 - whole) << (8 - whole),
        "solarize": jnp.where(values < whole, values, 255 - values),
    }
    return _to_bytes(pick(operation, tables)).take(channel, mode="clip")


def _affine_maps(amount: jax.Array, size: tuple[int, ...]) -> dict[str, list[Any]]:
    """Pillow's (a, b, c, d, e, f): the point (x, y) of the output is read at (ax + by + c, dx + ey + f)."""
    cos, sin = jnp.cos(jnp.radians(amount)), jnp.sin(jnp.radians(amount))
    x, y = size[1] / 2, size[0] / 2
    return {
        "rotate": [cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y],
        "shear_x": [1, amount, 0, 0, 1, 0],
        "shear_y": [1, 0, 0, amount, 1, 0],
        "translate_x": [1, 0, amount, 0, 1, 0],
        "translate_y": [1, 0, 0, 0, 1, amount],
    }


def _warp(image: jax.Array, affine_map: jax.Array) -> jax.Array:
    """Bilinear, with black outside the image. As in Pillow, its edge does not fade into the black."""
    (height, width, channels), (a, b, c, d, e, f) = image.shape, affine_map
    rows, columns = jnp.arange(height)[:, None, None] + 0.5, jnp.arange(width)[:, None] + 0.5
    x, y = a * columns + b * rows + c, d * columns + e * rows + f
    left, top = jnp.floor(x - 0.5), jnp.floor(y - 0.5)

    def pixel(row: jax.Array, column: jax.Array) -> jax.Array:
        index = row.astype(int).clip(0, height - 1) * width + column.astype(int).clip(0, width - 1)
        return image.reshape(-1, channels).take(index[..., 0], axis=0, mode="clip").astype(jnp.float32)

    upper, lower = (_lerp(pixel(row, left), pixel(row, left + 1), x - 0.5 - left) for row in (top, top + 1))
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return _to_bytes(jnp.where(inside, _lerp(upper, lower, y - 0.5 - top), 0))


def _blend(image: jax.Array, operation: jax.Array, factor: jax.Array) -> jax.Array:
    """Towards a duller image for a factor below 1, and away from it above."""
    values = image.astype(jnp.float32)
    grey = _grey(values)
    dull = {"color": grey, "contrast": jnp.floor(grey.mean() + 0.5), "brightness": 0, "sharpness": _smooth(values)}
    return _to_bytes(_lerp(pick(operation, dull), values, factor))


def _grey(values: jax.Array) -> jax.Array:
    channels = values.shape[-1]
    weights = (0.299, 0.587, 0.114) if channels == 3 else (1 / channels,) * channels
    return jnp.floor(sum(weight * values[..., i, None] for i, weight in enumerate(weights)) + 0.5)


def _smooth(values: jax.Array) -> jax.Array:
    """A 3 by 3 mean in which the centre counts five times. The border stays."""
    rows = values[:-2] + values[1:-1] + values[2:]
    window = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
    return values.at[1:-1, 1:-1].set(jnp.round((window + 4 * values[1:-1, 1:-1]) / 13))


def _lerp(start: jax.Array, end: jax.Array, share: jax.Array) -> jax.Array:
    return start + share * (end - start)


def _to_bytes(values: jax.Array) -> jax.Array:
    return values.clip(0, 255).astype(jnp.uint8)
