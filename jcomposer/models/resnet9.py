"""David Page's nine-layer ResNet for CIFAR-10, in Composer's variant."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from ..layers import MaxPool
from ..utils.errors import JComposerError
from .parts import Initializer, Parts, flatten_channels_first, in_turn
from .resnet import BasicBlock
from .sizes import check_size

__all__ = ["ResNet9"]


class ResNet9(nnx.Module):
    """Four convolutions and two residual blocks, for 32x32 images: 2,447,946 parameters."""

    def __init__(
        self,
        num_classes: int = 10,
        in_channels: int = 3,
        initializers: Sequence[Initializer] = (),
        *,
        rngs: nnx.Rngs,
    ) -> None:
        check_size(num_classes, "num_classes")
        parts = Parts(rngs, initializers)

        def unit(inputs: int, outputs: int) -> list[Any]:
            return [parts.conv(inputs, outputs, 3), parts.batch_norm(outputs, momentum=0.1), nnx.relu]

        self.body = nnx.List(unit(in_channels, 64))
        self.body.extend([*unit(64, 128), MaxPool(2), BasicBlock(128, 128, 1, parts)])
        self.body.extend([*unit(128, 256), MaxPool(2)])
        self.body.extend([*unit(256, 256), MaxPool(2), BasicBlock(256, 256, 1, parts), MaxPool(2)])
        self.fc = parts.linear(256 * 2 * 2, num_classes)

    def __call__(self, images: jax.Array) -> jax.Array:
        height, width = images.shape[1:3]
        if (height // 16) * (width // 16) != 2 * 2:
            raise JComposerError(
                f"resnet9_cifar10 is built for 32x32 images, and these are {height}x{width}. "
                "resnet20_cifar10 and resnet18 take any size."
            )
        return self.fc(flatten_channels_first(in_turn(self.body, images)))
