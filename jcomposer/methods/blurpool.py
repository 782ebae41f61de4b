"""BlurPool: a low-pass filter before each downsampling (Zhang 2019, arXiv:1904.11486)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import jaxprs_in_params

from ..core.arguments import checked
from ..core.model.job import Job
from ..core.step.method import Method, Stage
from ..layers.pools import MaxPool, Pair, pair
from ..layers.rewriting import copy_settings
from ..layers.surgery import replace_layers, returns_copy
from ..utils.errors import require, warn

__all__ = ["BlurConv", "BlurMaxPool", "BlurPool", "apply_blurpool", "blur_2d"]


@checked
def blur_2d(x: jax.Array, stride: Pair = 1) -> jax.Array:
    """Filters NHWC images with [1, 2, 1] / 4 along both sides, padded with zeros."""
    # Shifted slices fuse into their neighbours, where a depthwise convolution is a slow kernel of its own.
    for axis, step in zip((x.ndim - 3, x.ndim - 2), pair(stride), strict=True):
        size = x.shape[axis]
        padded = jnp.pad(x, [(1, 1) if index == axis else (0, 0) for index in range(x.ndim)])
        before, centre, after = (jax.lax.slice_in_dim(padded, i, i + size, step, axis) for i in range(3))
        x = (before + after) / 4 + centre / 2
    return x


class BlurConv(nnx.Module):
    """A strided convolution with a blur before it, or at stride 1 with a strided blur after it."""

    def __init__(self, conv: nnx.Conv, blur_first: bool = True) -> None:
        copy_settings(self, conv)
        self.conv = conv if blur_first else nnx.clone(conv, variables=False)
        self.blur_first = blur_first
        self.stride = _strides(conv)
        self.channels = conv.in_features if blur_first else conv.out_features
        if not blur_first:
            self.conv.strides = 1

    @property
    def kernel(self) -> nnx.Param:
        return self.conv.kernel

    @property
    def bias(self) -> nnx.Param | None:
        return self.conv.bias

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(blur_2d(x)) if self.blur_first else blur_2d(self.conv(x), self.stride)


class BlurMaxPool(nnx.Module):
    """A max pool at stride 1, then a strided blur."""

    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> None:
        self.pool = MaxPool(kernel_size, 1, padding)
        self.stride = pair(stride or kernel_size)

    def __call__(self, x: jax.Array) -> jax.Array:
        return blur_2d(self.pool(x), self.stride)


@returns_copy
@checked
def apply_blurpool(
    model: nnx.Module,
    replace_convs: bool = True,
    replace_maxpools: bool = True,
    blur_first: bool = True,
    min_channels: int = 16,
) -> nnx.Module:
    """A copy of `model` with its strided 2-D convolutions and `MaxPool` layers anti-aliased."""

    def blurred(path: str, layer: Any) -> nnx.Module | None:
        if replace_convs and isinstance(layer, nnx.Conv) and len(layer.kernel_size) == 2:
            downsamples = max(_strides(layer)) > 1 and layer.in_features >= min_channels
            return BlurConv(layer, blur_first) if downsamples else None
        if replace_maxpools and isinstance(layer, MaxPool) and max(layer.stride) > 1:
            return BlurMaxPool(layer.kernel_size, layer.stride, layer.padding)
        return None

    wanted = f"a strided 2-D nnx.Conv with at least {min_channels} input channels, or a jcomposer.layers.MaxPool"
    wanted += " (a call of nnx.max_pool is not a layer, and cannot be replaced)"
    return replace_layers(model, blurred, looking_for=wanted, skip=(BlurConv, BlurMaxPool))


def _downsampling_pools(jaxpr: Any) -> Iterator[str]:
    """The windows of the strided max pools that a program still has."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "reduce_window_max" and max(equation.params["window_strides"]) > 1:
            yield "x".join(map(str, equation.params["window_dimensions"][1:-1]))
        for inner in jaxprs_in_params(equation.params):
            yield from _downsampling_pools(inner)


def _strides(conv: Any) -> tuple[int, int]:
    return pair(conv.strides or 1)


@dataclass(frozen=True)
class BlurPool(Method):
    """Anti-aliases strided convolutions and max pools."""

    replace_convs: bool = True
    replace_maxpools: bool = True
    blur_first: bool = True
    min_channels: int = 16

    name = "blurpool"
    stage = Stage.REWRITE + 10
    by_hand = "jcomposer.functional.blur_2d before each strided convolution"

    def __post_init__(self) -> None:
        acts = self.replace_convs or self.replace_maxpools
        require(acts, "replace_convs", "and replace_maxpools are both false, which leaves nothing to do.")

    def rewrite(self, model: nnx.Module, key: jax.Array, job: Job) -> nnx.Module:
        return apply_blurpool(model, self.replace_convs, self.replace_maxpools, self.blur_first, self.min_channels)

    def check(self, job: Job) -> None:
        if self.replace_maxpools and (windows := list(_downsampling_pools(job.jaxpr))):
            warn(
                f"blurpool cannot reach {len(windows)} max pool(s) ({', '.join(windows)}), which the model calls as "
                "functions. Make each a jcomposer.layers.MaxPool, or set replace_maxpools: false."
            )
