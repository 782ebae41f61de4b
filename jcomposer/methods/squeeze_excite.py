"""Squeeze-and-excite: channel attention after convolutions (Hu et al. 2018, arXiv:1709.01507)."""

from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from ..core.arguments import NonNegativeInt, Positive, checked
from ..core.model.job import Job
from ..core.random import named_key
from ..core.step.method import Method, Stage
from ..layers.rewriting import copy_settings
from ..layers.surgery import replace_layers, returns_copy
from ..utils.errors import require

__all__ = ["SqueezeExcite", "SqueezeExcite2d", "SqueezeExciteConv2d", "apply_se", "apply_squeeze_excite"]

_UNIFORM = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # within 1 / sqrt(fan_in), as in PyTorch


class SqueezeExcite2d(nnx.Module):
    """Scales each channel of NHWC images by a gate that reads all channels' means. `options` go to `nnx.Linear`."""

    def __init__(self, num_features: int, latent_channels: float = 0.125, *, rngs: nnx.Rngs, **options: Any) -> None:
        require(latent_channels > 0, "latent_channels", "must be above 0.")
        latent = max(1, int(latent_channels if latent_channels >= 1 else latent_channels * num_features))
        self.reduce = nnx.Linear(num_features, latent, use_bias=False, kernel_init=_UNIFORM, rngs=rngs, **options)
        self.expand = nnx.Linear(latent, num_features, use_bias=False, kernel_init=_UNIFORM, rngs=rngs, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate = nnx.sigmoid(self.expand(nnx.relu(self.reduce(x.mean((-3, -2))))))
        return x * gate[..., None, None, :]


class SqueezeExciteConv2d(nnx.Module):
    """A convolution, then a `SqueezeExcite2d`."""

    def __init__(self, conv: nnx.Conv, latent_channels: float = 0.125, *, rngs: nnx.Rngs) -> None:
        copy_settings(self, conv)
        self.conv = conv
        types = {"dtype": conv.dtype, "param_dtype": conv.param_dtype}
        self.se = SqueezeExcite2d(conv.out_features, latent_channels, rngs=rngs, **types)

    @property
    def kernel(self) -> nnx.Param:
        return self.conv.kernel

    @property
    def bias(self) -> nnx.Param | None:
        return self.conv.bias

    def __call__(self, x: jax.Array, *args: Any, **options: Any) -> jax.Array:
        return self.se(self.conv(x, *args, **options))


@returns_copy
@checked
def apply_squeeze_excite(
    model: nnx.Module, latent_channels: float = 64, min_channels: int = 128, *, key: jax.Array | None = None
) -> nnx.Module:
    """A copy of `model` with a gate after each wide 2-D convolution. `key` draws the gates' weights."""
    root = jax.random.key(0) if key is None else key

    def gated(path: str, layer: Any) -> nnx.Module | None:
        is_2d = isinstance(layer, nnx.Conv) and len(layer.kernel_size) == 2 and layer.kernel.ndim == 4  # not stacked
        if is_2d and min(layer.in_features, layer.out_features) >= min_channels:
            return SqueezeExciteConv2d(layer, latent_channels, rngs=nnx.Rngs(named_key(root, path)))
        return None

    wanted = f"a 2-D nnx.Conv with at least {min_channels} (min_channels) input and output channels"
    return replace_layers(model, gated, looking_for=wanted, skip=SqueezeExciteConv2d)


apply_se = apply_squeeze_excite


@dataclass(frozen=True)
class SqueezeExcite(Method):
    """Adds channel attention after wide convolutions."""

    latent_channels: Positive = 64
    min_channels: NonNegativeInt = 128

    stage = Stage.REWRITE + 30
    by_hand = "jcomposer.methods.squeeze_excite.SqueezeExcite2d, through flax.nnx.bridge.to_linen,"

    def rewrite(self, model: nnx.Module, key: jax.Array, job: Job) -> nnx.Module:
        return apply_squeeze_excite(model, self.latent_channels, self.min_channels, key=key)
