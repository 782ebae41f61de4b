"""Composer's small convolutional network for MNIST."""

from collections.abc import Sequence
from typing import ClassVar

import jax
from flax import nnx

from ..layers import adaptive_average_pool
from .parts import Initializer, Parts, flatten_channels_first
from .sizes import check_size

__all__ = ["MnistClassifier"]


class MnistClassifier(nnx.Module):
    """Two convolutions and two linear layers: 21,610 parameters."""

    tensor_plan: ClassVar[dict[str, str]] = {"conv2": "colwise", "bn": "colwise", "fc1": "rowwise"}

    def __init__(
        self,
        num_classes: int = 10,
        in_channels: int = 1,
        initializers: Sequence[Initializer] = (),
        *,
        rngs: nnx.Rngs,
    ) -> None:
        check_size(num_classes, "num_classes")
        parts = Parts(rngs, initializers)
        self.conv1 = parts.conv(in_channels, 16, 3, padded=False, bias=True)
        self.conv2 = parts.conv(16, 32, 3, padded=False, bias=True)
        self.bn = parts.batch_norm(32)
        self.fc1 = parts.linear(32 * 4 * 4, 32)
        self.fc2 = parts.linear(32, num_classes)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.bn(self.conv2(nnx.relu(self.conv1(images)))))
        x = flatten_channels_first(adaptive_average_pool(x, 4))
        return self.fc2(nnx.relu(self.fc1(x)))
