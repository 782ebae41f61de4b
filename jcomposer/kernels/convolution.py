"""A convolution of NHWC images and its kernel's gradient, each by the algorithm that suits its shapes."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from . import depthwise, direct, matmul, winograd
from .windows import Axis, Window

__all__ = ["Convolution"]


class Convolution(NamedTuple):
    """An input's gradient is a convolution too, with the strides as its `spread`.

    Attributes:
        exact: Whether the user has asked for a precision, which rules out Winograd's larger rounding errors.
    """

    window: Window
    groups: int
    exact: bool

    def apply(self, x: jax.Array, kernel: jax.Array, transposed: bool, dtype: Any) -> jax.Array:
        """With an HWIO kernel, or an HWOI one if that is `transposed`."""
        own, taps = self._without_idle_taps(x)
        kernel, outputs = kernel[taps], kernel.shape[2 if transposed else 3]
        if own._is_depthwise(x, outputs):
            return depthwise.convolve(x, kernel, own.window, dtype)
        if own._is_pointwise(x):
            like = jax.ShapeDtypeStruct((*x.shape[:3], outputs), dtype)
            return matmul.dot(x, kernel, (1, math.prod(x.shape[:3]), x.shape[3], outputs), (False, transposed), like)
        if own._suits_winograd(x, overhead=70):
            return winograd.convolve(x, kernel, own.window, transposed, dtype)
        return direct.convolve(x, kernel, own.window, self.groups, transposed, dtype)

    def kernel_gradient(self, x: jax.Array, dy: jax.Array, dtype: Any) -> jax.Array:
        own, taps = self._without_idle_taps(x)
        if own != self:
            idle = [(used.start, axis.taps - used.stop) for used, axis in zip(taps, self.window, strict=True)]
            return jnp.pad(own.kernel_gradient(x, dy, dtype), [*idle, (0, 0), (0, 0)])
        if any(axis.spread > 1 for axis in self.window):
            transposed = self._replace(window=tuple(map(Axis.transposed, self.window, x.shape[1:3])))
            return jnp.flip(transposed.kernel_gradient(dy, x, dtype), (0, 1)).mT
        if self._is_depthwise(x, dy.shape[3]):
            return depthwise.kernel_gradient(x, dy, self.window, dtype)
        if self._is_pointwise(x):
            like = jax.ShapeDtypeStruct((1, 1, x.shape[3], dy.shape[3]), dtype)
            return matmul.dot(x, dy, (1, x.shape[3], math.prod(x.shape[:3]), dy.shape[3]), (True, False), like)
        if self._suits_winograd(x, overhead=15):
            return winograd.kernel_gradient(x, dy, self.window, dtype)
        return direct.kernel_gradient(x, dy, self.window, self.groups, dtype)

    def _without_idle_taps(self, x: jax.Array) -> tuple["Convolution", tuple[slice, ...]]:
        window, taps = zip(*map(Axis.without_idle_taps, self.window, x.shape[1:3]), strict=True)
        return self._replace(window=window), taps

    def _is_depthwise(self, x: jax.Array, outputs: int) -> bool:
        return 1 < self.groups == x.shape[3] == outputs and self.window[1].taps <= depthwise.WIDEST

    def _is_pointwise(self, x: jax.Array) -> bool:
        return self.groups == 1 and self.window == tuple(Axis(1, size, 0) for size in x.shape[1:3])

    def _suits_winograd(self, x: jax.Array, overhead: int) -> bool:
        """Transforming the kernel takes as long as the products of `overhead` tiles."""
        pixels = len(x) * math.prod(axis.outputs for axis in self.window)
        fits = self.groups == 1 and not self.exact and all(axis.taps == 3 and axis.is_dense for axis in self.window)
        return fits and 36 * (winograd.count_tiles(len(x), self.window) + overhead) < 9 * pixels
