"""Where arrays live: a mesh, the axes that split a batch, and a rule for everything else."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .batch import count_rows

__all__ = ["Layout"]

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Layout:
    """`jcomposer.parallel.make_layout` builds these. One device is the mesh of size one."""

    mesh: Mesh
    batch_axes: tuple[str, ...]
    partition: Callable[[tuple[int, ...]], PartitionSpec]  # how an array of the state is split, by shape

    @classmethod
    def single(cls) -> "Layout":
        mesh = Mesh(np.array(jax.local_devices()[:1]), ("replicas",))
        return cls(mesh, ("replicas",), lambda shape: PartitionSpec())

    @property
    def device(self) -> Any:
        return self.mesh.devices.flat[0]

    @functools.cached_property
    def batch_shards(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.batch_axes)

    @functools.cached_property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @functools.cached_property
    def by_rows(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.batch_axes))

    def shardings(self, state: Any) -> Any:
        """A sharding for each leaf. Moments and averages have their parameter's shape, so they follow it."""
        return jax.tree.map(lambda leaf: NamedSharding(self.mesh, self.partition(np.shape(leaf))), state)

    def put(self, batch: Tree) -> Tree:
        """Starts a batch on its way to the devices. Rows that do not divide are split inside the step."""
        if self._is_host:
            return batch  # a compiled call reads it in place, and `device_put` costs a third of a small step
        return jax.device_put(batch, self._placement(batch))

    def as_put(self, shapes: Tree) -> Tree:
        """A batch's shapes as `put` would leave them, so that a trace of those serves the real call too."""
        sharding = None if self._is_host else self._placement(shapes)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)

    def reading_batches(self) -> AbstractContextManager[Any]:
        """Marks it as intended that a compiled call takes what `put` left on the host."""
        return jax.transfer_guard_host_to_device("allow") if self._is_host else nullcontext()

    def split_rows(self, batch: Tree) -> Tree:
        return self._constrain(batch, self.by_rows)

    def gather(self, params: Tree) -> Tree:
        """Whole weights at the point of use; XLA would otherwise move activations to the weights' shards."""
        return self._constrain(params, self.replicated)

    def scatter(self, state: Tree) -> Tree:
        return self._constrain(state, self.shardings(state))

    @functools.cached_property
    def _is_host(self) -> bool:
        return self.mesh.size == 1 and self.device.platform == "cpu"

    def _placement(self, batch: Any) -> NamedSharding:
        return self.by_rows if self.batch_shards == 1 or count_rows(batch) % self.batch_shards == 0 else self.replicated

    def _constrain(self, tree: Tree, shardings: Any) -> Tree:
        return tree if self.mesh.size == 1 else jax.lax.with_sharding_constraint(tree, shardings)
