"""Pools over NHWC images. Flax's own are functions, which surgery cannot find."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from ..utils.errors import JComposerError

__all__ = ["MaxPool", "Pair", "adaptive_average_pool", "pair"]

Pair = int | tuple[int, int]


def pair(value: Pair) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[1])


class MaxPool(nnx.Module):
    """`torch.nn.MaxPool2d`: the stride defaults to the window, and padding is symmetric."""

    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> None:
        self.kernel_size = pair(kernel_size)
        self.stride = pair(stride or kernel_size)
        self.padding = pair(padding)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.max_pool(x, self.kernel_size, self.stride, [(size, size) for size in self.padding])


def adaptive_average_pool(x: jax.Array, size: int) -> jax.Array:
    """Averages down to `size` x `size` over PyTorch's windows, which overlap where the sides do not divide."""
    batch, height, width, channels = x.shape
    if not height * width:  # their mean would be NaN
        raise JComposerError("The images are too small for this model: no pixel is left to pool. Use larger ones.")
    if height % size == width % size == 0:
        return x.reshape(batch, size, height // size, size, width // size, channels).mean((2, 4))
    for axis in (1, 2):
        length = x.shape[axis]
        windows = [(i * length // size, math.ceil((i + 1) * length / size)) for i in range(size)]
        x = jnp.stack([jax.lax.slice_in_dim(x, *window, axis=axis).mean(axis) for window in windows], axis)
    return x
