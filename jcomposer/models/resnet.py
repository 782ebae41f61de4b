"""The ResNets for ImageNet (He et al. 2015, arXiv:1512.03385), as torchvision builds and names them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
from flax import nnx

from ..layers import MaxPool, Residual
from ..utils.errors import require
from .parts import Initializer, Parts, in_turn
from .transformer_parts import record_settings

__all__ = ["BasicBlock", "ResNet", "ResNetBottleneck", "resnet18", "resnet34", "resnet50", "resnet101", "resnet152"]

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class _Block(Residual):
    shortcut_name: ClassVar[str] = "downsample"

    def _add_shortcut(self, inputs: int, outputs: int, stride: int, parts: Parts) -> None:
        projects = stride > 1 or inputs != outputs
        layers = [parts.conv(inputs, outputs, 1, stride), parts.batch_norm(outputs)] if projects else []
        setattr(self, self.shortcut_name, nnx.List(layers))

    def __call__(self, x: jax.Array) -> jax.Array:
        branch = self.branch(x)
        return nnx.relu(in_turn(getattr(self, self.shortcut_name), x) + branch)


class BasicBlock(_Block):
    """Two 3x3 convolutions."""

    last_layer = "bn2"
    tensor_plan: ClassVar[dict[str, str]] = {"conv1": "colwise", "bn1": "colwise", "conv2": "rowwise"}

    def __init__(self, inputs: int, outputs: int, stride: int, parts: Parts) -> None:
        self.conv1, self.bn1 = parts.conv(inputs, outputs, 3, stride), parts.batch_norm(outputs)
        self.conv2, self.bn2 = parts.conv(outputs, outputs, 3), parts.batch_norm(outputs)
        self._add_shortcut(inputs, outputs, stride, parts)

    def branch(self, x: jax.Array) -> jax.Array:
        return self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))


class ResNetBottleneck(_Block):
    """Narrows to `width` for a 3x3 convolution, which also takes the stride (version 1.5)."""

    last_layer = "bn3"
    tensor_plan: ClassVar[dict[str, str]] = {"conv2": "colwise", "bn2": "colwise", "conv3": "rowwise"}

    def __init__(self, inputs: int, width: int, outputs: int, stride: int, groups: int, parts: Parts) -> None:
        self.conv1, self.bn1 = parts.conv(inputs, width, 1), parts.batch_norm(width)
        self.conv2, self.bn2 = parts.conv(width, width, 3, stride, groups=groups), parts.batch_norm(width)
        self.conv3, self.bn3 = parts.conv(width, outputs, 1), parts.batch_norm(outputs)
        self._add_shortcut(inputs, outputs, stride, parts)

    def branch(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.bn1(self.conv1(x)))
        x = nnx.relu(self.bn2(self.conv2(x)))
        return self.bn3(self.conv3(x))


class ResNet(nnx.Module):
    """Four stages of residual blocks: basic ones at a `depth` of 18 or 34, and bottlenecks at 50, 101 or 152.

    A first-stage bottleneck is `groups * width_per_group` wide. 32 and 4 make a ResNeXt; 1 and 128, a Wide ResNet.
    """

    settings: Mapping[str, Any]
    layer1: nnx.List
    layer2: nnx.List
    layer3: nnx.List
    layer4: nnx.List

    def __init__(
        self,
        depth: int,
        num_classes: int = 1000,
        in_channels: int = 3,
        initializers: Sequence[Initializer] = (),
        groups: int = 1,
        width_per_group: int = 64,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        require(depth in _BLOCKS, "depth", "must be 18, 34, 50, 101 or 152.")
        sizes = {"depth": depth, "num_classes": num_classes, "in_channels": in_channels}
        record_settings(self, sizes | {"groups": groups, "width_per_group": width_per_group})
        basic = depth < 50
        for name, value, usual in [("groups", groups, 1), ("width_per_group", width_per_group, 64)]:
            require(not basic or value == usual, name, f"must be {usual}, since ResNet-{depth} has no bottlenecks.")
        parts = Parts(rngs, initializers, nnx.initializers.variance_scaling(2, "fan_out", "normal"))

        def block(inputs: int, outputs: int, stride: int) -> Residual:
            if basic:
                return BasicBlock(inputs, outputs, stride, parts)
            return ResNetBottleneck(inputs, outputs // 256 * groups * width_per_group, outputs, stride, groups, parts)

        self.conv1, self.bn1 = parts.conv(in_channels, 64, 7, 2), parts.batch_norm(64)
        self.maxpool = MaxPool(3, 2, 1)
        inputs = 64
        for stage, count in enumerate(_BLOCKS[depth]):
            outputs = (64 if basic else 256) * 2**stage
            first = block(inputs, outputs, 2 if stage else 1)
            rest = [block(outputs, outputs, 1) for _ in range(1, count)]
            setattr(self, f"layer{stage + 1}", nnx.List([first, *rest]))
            inputs = outputs
        self.fc = parts.linear(inputs, num_classes)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.maxpool(nnx.relu(self.bn1(self.conv1(images))))
        x = in_turn([*self.layer1, *self.layer2, *self.layer3, *self.layer4], x)
        return self.fc(x.mean((1, 2)))


def _of_depth(depth: int, parameters: int) -> Callable[..., ResNet]:
    def build(
        num_classes: int = 1000,
        in_channels: int = 3,
        initializers: Sequence[Initializer] = (),
        groups: int = 1,
        width_per_group: int = 64,
        *,
        rngs: nnx.Rngs,
    ) -> ResNet:
        return ResNet(depth, num_classes, in_channels, initializers, groups, width_per_group, rngs=rngs)

    build.__name__ = build.__qualname__ = f"resnet{depth}"
    build.__doc__ = f"ResNet-{depth}: {parameters:,} parameters."
    return build


resnet18 = _of_depth(18, 11_689_512)
resnet34 = _of_depth(34, 21_797_672)
resnet50 = _of_depth(50, 25_557_032)
resnet101 = _of_depth(101, 44_549_160)
resnet152 = _of_depth(152, 60_192_808)
