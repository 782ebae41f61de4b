"""Kernels on a mesh that splits the batch. XLA cannot partition them, so each device runs them on its own rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, PartitionSpec

__all__ = ["Rows"]


class Rows(NamedTuple):
    """The mesh axes that split the first axis of a batch. Without any, there is one device."""

    mesh: Mesh | None = None
    axes: tuple[str, ...] = ()

    @property
    def shards(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes) if self.mesh else 1

    def map(self, function: Callable[..., Sequence[Any]], inputs: Sequence[bool], outputs: Sequence[bool]) -> Any:
        """The flags say which arrays have rows. Each device gets the other inputs whole, and other outputs add up."""
        if self.shards == 1:
            return function

        def summed(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            results = zip(function(*arrays), outputs, strict=True)
            return tuple(y if has_rows else jax.lax.psum(y, self.axes) for y, has_rows in results)

        ins, outs = (tuple(PartitionSpec(*[self.axes] * flag) for flag in each) for each in (inputs, outputs))
        return jax.shard_map(summed, mesh=self.mesh, in_specs=ins, out_specs=outs, check_vma=False)
