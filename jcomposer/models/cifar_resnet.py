"""The ResNets for CIFAR-10 (He et al. 2015, arXiv:1512.03385), with projection shortcuts."""

from collections.abc import Sequence
from typing import ClassVar

import jax
from flax import nnx

from ..layers.residual import Residual
from ..utils.errors import require
from .parts import Initializer, Parts, in_turn
from .sizes import MOST_LAYERS, check_size

__all__ = ["CifarResNet", "resnet20_cifar10", "resnet56_cifar10"]


class Block(Residual):
    last_layer = "bn2"
    tensor_plan: ClassVar[dict[str, str]] = {"conv1": "colwise", "bn1": "colwise", "conv2": "rowwise"}

    def __init__(self, inputs: int, outputs: int, parts: Parts) -> None:
        stride = 1 if inputs == outputs else 2
        self.conv1, self.bn1 = parts.conv(inputs, outputs, 3, stride), parts.batch_norm(outputs)
        self.conv2, self.bn2 = parts.conv(outputs, outputs, 3), parts.batch_norm(outputs)
        projection = [parts.conv(inputs, outputs, 1, stride), parts.batch_norm(outputs)] if stride > 1 else []
        self.shortcut = nnx.List(projection)

    def branch(self, x: jax.Array) -> jax.Array:
        return self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))

    def __call__(self, x: jax.Array) -> jax.Array:
        branch = self.branch(x)
        return nnx.relu(in_turn(self.shortcut, x) + branch)


class CifarResNet(nnx.Module):
    """Three stages of width 16, 32 and 64. Its `depth` is 6n + 2, for n blocks a stage."""

    def __init__(
        self,
        depth: int,
        num_classes: int = 10,
        in_channels: int = 3,
        initializers: Sequence[Initializer] = (),
        *,
        rngs: nnx.Rngs,
    ) -> None:
        require(depth >= 8 and depth % 6 == 2, "depth", "must be 6n + 2, such as 8, 20 or 56.")
        check_size(depth, "depth", MOST_LAYERS)
        check_size(num_classes, "num_classes")
        parts = Parts(rngs, initializers)
        widths = [width for width in (16, 32, 64) for _ in range(depth // 6)]
        self.conv, self.bn = parts.conv(in_channels, 16, 3), parts.batch_norm(16)
        self.blocks = nnx.List(Block(*pair, parts) for pair in zip([16, *widths], widths, strict=False))
        self.fc = parts.linear(64, num_classes)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = in_turn(self.blocks, nnx.relu(self.bn(self.conv(images))))
        return self.fc(x.mean((1, 2)))


def resnet20_cifar10(
    num_classes: int = 10, in_channels: int = 3, initializers: Sequence[Initializer] = (), *, rngs: nnx.Rngs
) -> CifarResNet:
    """ResNet-20: 272,474 parameters."""
    return CifarResNet(20, num_classes, in_channels, initializers, rngs=rngs)


def resnet56_cifar10(
    num_classes: int = 10, in_channels: int = 3, initializers: Sequence[Initializer] = (), *, rngs: nnx.Rngs
) -> CifarResNet:
    """ResNet-56: 855,770 parameters."""
    return CifarResNet(56, num_classes, in_channels, initializers, rngs=rngs)
