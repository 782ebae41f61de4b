"""Flax layers that start and pad as PyTorch's do, with Composer's choice of initializers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from ..layers import BatchNorm

__all__ = ["Initializer", "Parts", "flatten_channels_first"]

Initializer = Literal[
    "kaiming_normal",
    "kaiming_uniform",
    "xavier_normal",
    "xavier_uniform",
    "bn_uniform",
    "bn_ones",
    "linear_log_constant_bias",
]

_scaled = nnx.initializers.variance_scaling
_KERNELS = {
    "kaiming_normal": _scaled(2, "fan_in", "normal"),
    "kaiming_uniform": _scaled(2, "fan_in", "uniform"),
    "xavier_normal": _scaled(1, "fan_avg", "normal"),
    "xavier_uniform": _scaled(1, "fan_avg", "uniform"),
}
_NORM_SCALES = {"bn_uniform": nnx.initializers.uniform(1.0), "bn_ones": nnx.initializers.ones}


@dataclass(frozen=True)
class Parts:
    """Makes the layers of one model. Of two initializers for the same weights, the later wins."""

    rngs: nnx.Rngs
    initializers: Sequence[Initializer] = ()

    def conv(
        self,
        inputs: int,
        outputs: int,
        size: int,
        stride: int = 1,
        *,
        padded: bool = True,
        bias: bool = False,
    ) -> nnx.Conv:
        fan_in = inputs * size * size
        return nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2 if padded else 0,  # symmetric, which SAME is not at stride 2
            use_bias=bias,
            kernel_init=self._chosen(_KERNELS, _uniform(fan_in)),
            bias_init=_uniform(fan_in),
            rngs=self.rngs,
        )

    def linear(self, inputs: int, outputs: int) -> nnx.Linear:
        constant = {"linear_log_constant_bias": nnx.initializers.constant(-math.log(outputs))}
        return nnx.Linear(
            inputs,
            outputs,
            kernel_init=self._chosen(_KERNELS, _uniform(inputs)),
            bias_init=self._chosen(constant, _uniform(inputs)),
            rngs=self.rngs,
        )

    def batch_norm(self, features: int) -> BatchNorm:
        return BatchNorm(features, scale_init=self._chosen(_NORM_SCALES, nnx.initializers.ones), rngs=self.rngs)

    def _chosen(self, choices: dict[str, Any], default: Any) -> Any:
        return next((choices[name] for name in reversed(self.initializers) if name in choices), default)


def _uniform(fan_in: int) -> nnx.Initializer:
    def init(key: jax.Array, shape: Any, dtype: Any = jnp.float32) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -(fan_in**-0.5), fan_in**-0.5)

    return init


def flatten_channels_first(x: jax.Array) -> jax.Array:
    """One row an example, with images in PyTorch's order, so that the next layer's weights carry over."""
    return (jnp.moveaxis(x, -1, 1) if x.ndim == 4 else x).reshape(len(x), -1)
