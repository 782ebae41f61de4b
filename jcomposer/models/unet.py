"""A 2-D U-Net (Ronneberger et al. 2015, arXiv:1505.04597) with a residual encoder, under Composer's names."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from ..layers import Residual
from .parts import Initializer, Parts
from .sizes import check_size, check_widths

__all__ = ["UNet", "UNetConv", "UNetConvPair", "UNetDown", "UNetOutput", "UNetUp"]

_SLOPE = 0.01


class UNetConv(nnx.Module):
    """A 3x3 convolution, an instance norm and a leaky ReLU."""

    def __init__(self, inputs: int, outputs: int, stride: int, parts: Parts) -> None:
        self.conv, self.norm = parts.conv(inputs, outputs, 3, stride), parts.instance_norm(outputs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.leaky_relu(self.norm(self.conv(x)), _SLOPE)


class UNetConvPair(nnx.Module):
    tensor_plan: ClassVar[dict[str, str]] = {"conv1": "colwise", "conv2.conv": "rowwise"}

    def __init__(self, inputs: int, outputs: int, parts: Parts) -> None:
        self.conv1, self.conv2 = UNetConv(inputs, outputs, 1, parts), UNetConv(outputs, outputs, 1, parts)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv2(self.conv1(x))


class UNetDown(Residual):
    """One level of the encoder. Its skip is a 3x3 convolution too."""

    last_layer = "norm"
    tensor_plan: ClassVar[dict[str, str]] = {"conv1": "colwise", "conv2": "rowwise"}

    def __init__(self, inputs: int, outputs: int, stride: int, parts: Parts) -> None:
        self.conv1 = UNetConv(inputs, outputs, stride, parts)
        self.conv2, self.norm = parts.conv(outputs, outputs, 3), parts.instance_norm(outputs)
        self.downsample, self.norm_res = parts.conv(inputs, outputs, 3, stride), parts.instance_norm(outputs)

    def branch(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv2(self.conv1(x)))

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.leaky_relu(self.branch(x) + self.norm_res(self.downsample(x)), _SLOPE)


class UNetUp(nnx.Module):
    """One level of the decoder, which joins the level below to the encoder's output."""

    def __init__(self, inputs: int, outputs: int, parts: Parts) -> None:
        self.transp_conv = parts.upsampling(inputs, outputs)
        self.conv_block = UNetConvPair(2 * outputs, outputs, parts)

    def __call__(self, x: jax.Array, skip: jax.Array) -> jax.Array:
        _, height, width, _ = skip.shape
        x = self.transp_conv(x)[:, :height, :width]  # the encoder rounded an odd side up
        return self.conv_block(jnp.concatenate([x, skip], -1))


class UNetOutput(nnx.Module):
    def __init__(self, inputs: int, classes: int, parts: Parts) -> None:
        self.conv = dataclasses.replace(parts, bias_init=nnx.initializers.zeros).conv(inputs, classes, 1, bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(x)


class UNet(nnx.Module):
    """Logits for each pixel of images of any size: 24,543,268 parameters. Each of `widths` is a level."""

    default_task = "dice_segmentation"

    def __init__(
        self,
        num_classes: int = 4,
        in_channels: int = 4,
        initializers: Sequence[Initializer] = (),
        widths: Sequence[int] = (32, 64, 128, 256, 512, 512),
        *,
        rngs: nnx.Rngs,
    ) -> None:
        check_size(num_classes, "num_classes")
        check_widths(widths, "widths", fewest=2)
        parts = Parts(rngs, initializers, nnx.initializers.variance_scaling(2 / (1 + _SLOPE**2), "fan_in", "normal"))
        *upper, lowest = itertools.pairwise(widths)
        self.input_block = UNetDown(in_channels, widths[0], 1, parts)
        self.downsamples = nnx.List(UNetDown(*pair, 2, parts) for pair in upper)
        self.bottleneck = UNetDown(*lowest, 2, parts)
        self.upsamples = nnx.List(UNetUp(*pair, parts) for pair in itertools.pairwise(reversed(widths)))
        self.output_block = UNetOutput(widths[0], num_classes, parts)

    def __call__(self, images: jax.Array) -> jax.Array:
        skips = [self.input_block(images)]
        for block in self.downsamples:
            skips.append(block(skips[-1]))
        x = self.bottleneck(skips[-1])
        for up in self.upsamples:
            x = up(x, skips.pop())
        return self.output_block(x)
