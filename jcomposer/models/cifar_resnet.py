"""The ResNets for CIFAR-10 (He et al. 2015, arXiv:1512.03385), with projection shortcuts."""

from collections.abc import Sequence

import jax
from flax import nnx

from ..utils.errors import require
from .parts import Initializer, Parts, in_turn
from .resnet import BasicBlock
from .sizes import MOST_LAYERS, check_size

__all__ = ["CifarResNet", "resnet20_cifar10", "resnet56_cifar10"]


class Block(BasicBlock):
    """Under Composer's names. One that widens also halves the image."""

    shortcut_name = "shortcut"

    def __init__(self, inputs: int, outputs: int, parts: Parts) -> None:
        super().__init__(inputs, outputs, 1 if inputs == outputs else 2, parts)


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
