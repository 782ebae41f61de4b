"""EfficientNet-B0 (Tan and Le 2019, arXiv:1905.11946), under Composer's names."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax
from flax import nnx

from ..layers import Dropout, Residual
from ..utils.errors import require
from .parts import Initializer, Parts, in_turn
from .sizes import check_size

__all__ = ["ChannelGate", "EfficientNet", "InvertedBottleneck", "InvertedResidual", "SeparableBlock"]

# After the first block, each stage's blocks, kernel size, stride and width.
_STAGES = ((2, 3, 2, 24), (2, 5, 2, 40), (3, 3, 2, 80), (3, 5, 1, 112), (4, 5, 2, 192), (1, 3, 1, 320))
_DEPTH = 1 + sum(stage[0] for stage in _STAGES)
_EXPANSION = 6

_scaled = nnx.initializers.variance_scaling


def _depthwise(channels: int, size: int, stride: int, parts: Parts) -> nnx.Conv:
    """Each input feeds one output channel, so the fan-out is the kernel's area, which JAX calls its fan-in."""
    parts = dataclasses.replace(parts, conv_init=_scaled(2, "fan_in", "normal"))
    return parts.conv(channels, channels, size, stride, groups=channels)


class ChannelGate(nnx.Module):
    """Squeeze-and-excite."""

    def __init__(self, channels: int, latent: int, parts: Parts) -> None:
        self.conv_reduce = parts.conv(channels, latent, 1, bias=True)
        self.conv_expand = parts.conv(latent, channels, 1, bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * nnx.sigmoid(self.conv_expand(nnx.silu(self.conv_reduce(x.mean((1, 2), keepdims=True)))))


class SeparableBlock(nnx.Module):
    """The first block. The paper has no activation at its end, but Composer's weights were trained with one."""

    def __init__(self, inputs: int, outputs: int, parts: Parts) -> None:
        self.conv_depthwise, self.bn1 = _depthwise(inputs, 3, 1, parts), parts.batch_norm(inputs)
        self.se = ChannelGate(inputs, inputs // 4, parts)
        self.conv_pointwise, self.bn2 = parts.conv(inputs, outputs, 1), parts.batch_norm(outputs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.se(nnx.silu(self.bn1(self.conv_depthwise(x))))
        return nnx.silu(self.bn2(self.conv_pointwise(x)))


class InvertedBottleneck(nnx.Module):
    """Widens, filters each channel, gates and narrows. It opens a stage, where no skip would fit."""

    tensor_plan: ClassVar[dict[str, str]] = {
        "conv1x1_expand": "colwise",
        "bn1": "colwise",
        "conv_depthwise": "colwise",
        "bn2": "colwise",
        "se.conv_reduce": "rowwise",
        "se.conv_expand": "colwise",
        "conv1x1_contract": "rowwise",
    }

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, parts: Parts) -> None:
        wide = inputs * _EXPANSION
        self.conv1x1_expand, self.bn1 = parts.conv(inputs, wide, 1), parts.batch_norm(wide)
        self.conv_depthwise, self.bn2 = _depthwise(wide, size, stride, parts), parts.batch_norm(wide)
        self.se = ChannelGate(wide, inputs // 4, parts)
        self.conv1x1_contract, self.bn3 = parts.conv(wide, outputs, 1), parts.batch_norm(outputs)

    def branch(self, x: jax.Array) -> jax.Array:
        x = nnx.silu(self.bn1(self.conv1x1_expand(x)))
        x = nnx.silu(self.bn2(self.conv_depthwise(x)))
        return self.bn3(self.conv1x1_contract(self.se(x)))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.branch(x)


class InvertedResidual(InvertedBottleneck, Residual):
    """The same with a skip. In training, each example loses the branch at `drop_rate`."""

    last_layer = "bn3"

    def __init__(self, channels: int, size: int, drop_rate: float, parts: Parts) -> None:
        super().__init__(channels, channels, size, 1, parts)
        self.drop_connect = Dropout(drop_rate, broadcast_dims=(1, 2, 3), rngs=parts.rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.drop_connect(self.branch(x))


class EfficientNet(nnx.Module):
    """EfficientNet-B0: 5,288,548 parameters. Block `i` of the 16 drops its branch at `drop_connect_rate * i / 16`."""

    def __init__(
        self,
        num_classes: int = 1000,
        in_channels: int = 3,
        initializers: Sequence[Initializer] = (),
        drop_connect_rate: float = 0.2,
        dropout: float = 0.2,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        check_size(num_classes, "num_classes")
        require(0 <= drop_connect_rate <= 1, "drop_connect_rate", "must lie between 0 and 1.")
        require(0 <= dropout < 1, "dropout", "must be at least 0 and below 1.")
        parts = Parts(rngs, initializers, _scaled(2, "fan_out", "normal"), nnx.initializers.zeros)
        self.conv_stem, self.bn1 = parts.conv(in_channels, 32, 3, 2), parts.batch_norm(32)
        self.blocks: nnx.List = nnx.List([SeparableBlock(32, 16, parts)])
        inputs = 16
        for count, size, stride, outputs in _STAGES:
            self.blocks.append(InvertedBottleneck(inputs, outputs, size, stride, parts))
            for _ in range(1, count):
                drop_rate = drop_connect_rate * len(self.blocks) / _DEPTH
                self.blocks.append(InvertedResidual(outputs, size, drop_rate, parts))
            inputs = outputs
        self.conv_head, self.bn2 = parts.conv(inputs, 1280, 1), parts.batch_norm(1280)
        self.dropout = Dropout(dropout, rngs=rngs)
        self.classifier = parts.linear(1280, num_classes, _scaled(1 / 3, "fan_out", "uniform"))

    def __call__(self, images: jax.Array) -> jax.Array:
        x = in_turn(self.blocks, nnx.silu(self.bn1(self.conv_stem(images))))
        x = nnx.silu(self.bn2(self.conv_head(x)))
        return self.classifier(self.dropout(x.mean((1, 2))))
