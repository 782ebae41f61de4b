"""Data parallelism and FSDP over a mesh of devices."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AxisType, PartitionSpec

from ..core.errors import ConfigError, require
from ..core.layout import Layout

__all__ = ["Parallelism", "make_layout"]

_MIN_SHARDED_SIZE = 1024  # below this, gathering an array costs more than its memory is worth


@dataclass(frozen=True)
class Parallelism:
    """How many devices each axis of the mesh has. One axis may be -1, to take the devices that are left.

    Attributes:
        replicas: Splits the batch. Each replica holds all the weights.
        fsdp: Splits the batch, and shards weights and optimizer state. Left out, it is -1 unless
            `replicas` is.
    """

    replicas: int = 1
    fsdp: int | None = None
    tensor: int = 1
    sequence: int = 1
    expert: int = 1

    def __post_init__(self) -> None:
        for axis in ("tensor", "sequence", "expert"):
            require(getattr(self, axis) == 1, axis, "parallelism is not implemented. Use replicas and fsdp.")
        for axis, size in dataclasses.asdict(self).items():
            require(size is None or size == -1 or size >= 1, axis, "must be 1 or more, or -1.")
        require((self.replicas, self.fsdp) != (-1, -1), "fsdp", "and replicas are both -1. Only one axis can be.")

    def sizes(self, devices: int) -> dict[str, int]:
        fsdp = self.fsdp or (1 if self.replicas == -1 else -1)
        sizes = {"replicas": self.replicas, "fsdp": fsdp}
        fixed = abs(math.prod(sizes.values()))
        if fixed > devices or (-1 in sizes.values() and devices % fixed):
            raise ConfigError(f"{sizes} does not fit the {devices} device(s) here. Lower a size, or set it to -1.")
        return {axis: devices // fixed if size == -1 else size for axis, size in sizes.items()}


def make_layout(
    parallelism: Parallelism | None = None, *, devices: Sequence[Any] | None = None, **sizes: int
) -> Layout:
    """A layout such as `make_layout(replicas=2, fsdp=4)`. Sizes that need fewer devices take the first ones."""
    devices = jax.devices() if devices is None else devices
    shape = (parallelism or Parallelism(**sizes)).sizes(len(devices))
    # Explicit axes, the default, would refuse ordinary Flax layers.
    mesh = jax.make_mesh(
        tuple(shape.values()),
        tuple(shape),
        (AxisType.Auto,) * len(shape),
        devices=devices[: math.prod(shape.values())],
    )
    return Layout(mesh, ("replicas", "fsdp"), functools.partial(_split_largest_axis, shards=shape["fsdp"]))


def _split_largest_axis(shape: tuple[int, ...], shards: int) -> PartitionSpec:
    """An array that is small, or has no axis that divides, stays whole on every device."""
    axes = [axis for axis, size in enumerate(shape) if size % shards == 0]
    if shards == 1 or math.prod(shape) < _MIN_SHARDED_SIZE or not axes:
        return PartitionSpec()
    return PartitionSpec(*[None] * max(axes, key=lambda axis: shape[axis]), "fsdp")
