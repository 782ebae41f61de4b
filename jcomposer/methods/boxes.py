"""Boxes in images, as `(top, left, bottom, right)` with the ends left out. Their values may be traced."""

from typing import Any

import jax
import jax.numpy as jnp

__all__ = ["box_around", "box_mask", "draw_centers", "paste"]

Size = tuple[int, ...]  # height and width


def draw_centers(key: jax.Array, count: int, sides: Any, size: Size, uniform_sampling: bool) -> jax.Array:
    """`count` rows and columns. `uniform_sampling` reaches past the edges, to cover every pixel about as often."""
    margin = jnp.asarray(sides if uniform_sampling else 0)
    return jax.random.randint(key, (count, 2), -margin // 2, jnp.array(size) + margin // 2)


def box_around(center: Any, sides: Any, size: Size) -> jax.Array:
    """Clipped to the image. An odd side loses a pixel."""
    center, half = jnp.asarray(center), jnp.asarray(sides) // 2
    return jnp.clip(jnp.stack([center - half, center + half]), 0, jnp.array(size)).ravel()


def box_mask(box: Any, size: Size) -> jax.Array:
    top, left, bottom, right = box
    rows, columns = jnp.arange(size[0])[:, None], jnp.arange(size[1])
    return (top <= rows) & (rows < bottom) & (left <= columns) & (columns < right)


def paste(own: jax.Array, other: jax.Array, box: Any) -> jax.Array:
    """`own` with the box taken from `other`. Both have the axes batch, height, width, and any more."""
    mask = box_mask(box, own.shape[1:3])
    return jnp.where(mask.reshape(*mask.shape, *[1] * (own.ndim - 3)), other, own)
