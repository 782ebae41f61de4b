"""Flax layers that start and pad as PyTorch's do, with Composer's choice of initializers."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from flax import nnx

from ..layers import BatchNorm
from ..utils.errors import require, require_choice

__all__ = ["Initializer", "Parts", "flatten_channels_first", "in_turn"]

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
    """Makes the layers of one model. Of two initializers for the same weights, the later wins.

    Attributes:
        conv_init: How the model's convolutions start where `initializers` do not say. By default, as PyTorch's.
        bias_init: Likewise, the biases of its convolutions and linear layers.
    """

    rngs: nnx.Rngs
    initializers: Sequence[Initializer] = ()
    conv_init: nnx.Initializer | None = None
    bias_init: nnx.Initializer | None = None

    def __post_init__(self) -> None:
        require(not isinstance(self.initializers, str), "initializers", "must be a list of names.")
        for name in self.initializers:
            require_choice(name, "initializers", get_args(Initializer))

    def conv(
        self,
        inputs: int,
        outputs: int,
        size: int,
        stride: int = 1,
        *,
        padded: bool = True,
        bias: bool = False,
        groups: int = 1,
    ) -> nnx.Conv:
        fan_in = inputs // groups * size * size
        return nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2 if padded else 0,  # symmetric, which SAME is not at stride 2
            feature_group_count=groups,
            use_bias=bias,
            kernel_init=self._chosen(_KERNELS, self.conv_init or _uniform(fan_in)),
            bias_init=self.bias_init or _uniform(fan_in),
            rngs=self.rngs,
        )

    def upsampling(self, inputs: int, outputs: int) -> nnx.ConvTranspose:
        """`ConvTranspose2d(inputs, outputs, 2, stride=2)`, which doubles each side."""
        init = _uniform(outputs * 2 * 2)  # PyTorch counts this layer's fan-in on its outputs
        options: Any = {"padding": "VALID", "transpose_kernel": True, "kernel_init": init, "bias_init": init}
        return nnx.ConvTranspose(inputs, outputs, (2, 2), (2, 2), **options, rngs=self.rngs)

    def linear(self, inputs: int, outputs: int, kernel_init: nnx.Initializer | None = None) -> nnx.Linear:
        constant = {"linear_log_constant_bias": nnx.initializers.constant(-math.log(outputs))}
        return nnx.Linear(
            inputs,
            outputs,
            kernel_init=self._chosen(_KERNELS, kernel_init or _uniform(inputs)),
            bias_init=self._chosen(constant, self.bias_init or _uniform(inputs)),
            rngs=self.rngs,
        )

    def batch_norm(self, features: int, momentum: float = 0.9) -> BatchNorm:
        """`momentum` is Flax's: the share of the running statistics that a batch leaves."""
        scale_init = self._chosen(_NORM_SCALES, nnx.initializers.ones)
        return BatchNorm(features, momentum=momentum, scale_init=scale_init, rngs=self.rngs)

    def instance_norm(self, features: int) -> nnx.InstanceNorm:
        # An almost blank image has a variance far below its squared mean, which the fast formula would round away.
        return nnx.InstanceNorm(features, epsilon=1e-5, use_fast_variance=False, rngs=self.rngs)

    def _chosen(self, choices: dict[str, Any], default: Any) -> Any:
        return next((choices[name] for name in reversed(self.initializers) if name in choices), default)


def _uniform(fan_in: int) -> nnx.Initializer:
    def init(key: jax.Array, shape: Any, dtype: Any = jnp.float32) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -(fan_in**-0.5), fan_in**-0.5)

    return init


def flatten_channels_first(x: jax.Array) -> jax.Array:
    """One row an example, with images in PyTorch's order, so that the next layer's weights carry over."""
    return (jnp.moveaxis(x, -1, 1) if x.ndim == 4 else x).reshape(len(x), -1)


def in_turn(layers: Iterable[Callable[[jax.Array], jax.Array]], x: jax.Array) -> jax.Array:
    """Calls an `nnx.List` as PyTorch calls a `Sequential`. Flax's own would put `layers.` into every name."""
    for layer in layers:
        x = layer(x)
    return x
