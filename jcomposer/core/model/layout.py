"""Where arrays live: a mesh, what its axes split, and a place for each of the model's variables."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..task.batch import count_rows
from .variables import Variables

__all__ = ["Layout", "Placement", "Rules", "Shape", "Sharded"]

Tree = TypeVar("Tree")
Shape = tuple[int, ...]

# XLA looks in its cache of kernels that were chosen by timing before it considers the first option.
_DETERMINISTIC = {"xla_gpu_deterministic_ops": True, "xla_gpu_per_fusion_autotune_cache_dir": ""}


class Placement(NamedTuple):
    """How one array is split: in the state, and while a layer computes with it."""

    shape: Shape
    stored: PartitionSpec
    in_use: PartitionSpec
    rule: str  # why, in words


class Rules(Protocol):
    def for_model(self, shapes: Mapping[str, Shape], tensor_plan: Mapping[str, str]) -> dict[str, Placement]: ...

    def for_shape(self, shape: Shape) -> Placement: ...


@dataclass(frozen=True, eq=False)
class Layout:
    """`jcomposer.parallel.make_layout` builds these. One device is the mesh of size one.

    Attributes:
        axes: The mesh axes that split each axis of an activation: `batch`, `length`, `heads` and `features`;
            and `images`, a batch axis that takes the place of both `batch` and `length`. For a mixture of
            experts, `batch` falls into `experts` and `expert_copies`.
        reshard_after_forward: Whether the backward pass gathers weights again. None leaves it to their size.
        compiler_options: What XLA is told for every program on this mesh.
        placements: By variable, once the layout is `fitted` to a model.
    """

    mesh: Mesh
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    rules: Rules | None = None
    reshard_after_forward: bool | None = None
    compiler_options: Mapping[str, Any] = field(default_factory=dict)
    placements: Mapping[str, Placement] = field(default_factory=dict)

    @classmethod
    def single(cls) -> "Layout":
        return cls(Mesh(np.array(jax.local_devices()[:1]), ("replicas",)))

    def fitted(self, variables: Variables, tensor_plan: Mapping[str, str]) -> "Layout":
        shapes = {name: like.shape for name, like in (variables.params | variables.buffers).items()}
        return dataclasses.replace(self, placements=self.rules.for_model(shapes, tensor_plan) if self.rules else {})

    def deterministic(self) -> "Layout":
        """One whose programs use only kernels that give the same bits every time."""
        return dataclasses.replace(self, compiler_options={**self.compiler_options, **_DETERMINISTIC})

    @functools.cached_property
    def device(self) -> Any:
        """One of this process's."""
        return self.mesh.local_devices[0]

    @functools.cached_property
    def replicated(self) -> NamedSharding:
        return self.sharding()

    @functools.cached_property
    def batch_shards(self) -> int:
        return self.shards("batch")

    def shards(self, axis: str) -> int:
        return math.prod(self.mesh.shape[name] for name in self.axes.get(axis, ()))

    def sharding(self, *axes: str | None) -> NamedSharding:
        """For an activation whose leading axes have these names."""
        return NamedSharding(self.mesh, PartitionSpec(*(self.axes.get(axis or "") or None for axis in axes)))

    # The state.

    def placement(self, name: str | None, shape: Shape) -> Placement:
        if (own := self.placements.get(name or "")) and own.shape == shape:
            return own
        return self.rules.for_shape(shape) if self.rules else Placement(shape, PartitionSpec(), PartitionSpec(), "")

    def shardings(self, state: Any) -> Any:
        """A sharding for each leaf. Moments and averages lie under their parameter's name, and so follow it."""
        return self._shardings(state, "stored")

    def abstract(self, state: Tree) -> Tree:
        """Its shapes, types and shardings."""
        return jax.tree.map(
            lambda like, sharding: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding),
            state,
            self.shardings(state),
        )

    def gather(self, params: Tree) -> Tree:
        """Weights as they are used; XLA would otherwise move activations to the weights' shards."""
        return self.constrain(params, self._shardings(params, "in_use"))

    def scatter(self, state: Tree) -> Tree:
        return self.constrain(state, self.shardings(state))

    def constrain(self, tree: Tree, shardings: Any) -> Tree:
        return tree if self.mesh.size == 1 else jax.lax.with_sharding_constraint(tree, shardings)

    def distribute(self, tree: Tree, shardings: Any = None) -> Tree:
        """Copies values that every process has to the devices, by default whole to each."""
        shardings = jax.tree.map(lambda _: self.replicated, tree) if shardings is None else shardings
        if not self.mesh.is_multi_process:
            return jax.device_put(tree, shardings, may_alias=False)

        def distributed(x: Any, sharding: NamedSharding) -> jax.Array:
            if isinstance(x, jax.Array) and not x.is_fully_addressable:
                return jax.device_put(x, sharding, may_alias=False)
            x = x if isinstance(x, jax.Array) else np.asarray(x)  # `device_put` would compare all processes' values
            return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index].copy())

        return jax.tree.map(distributed, tree, shardings)

    # Batches.

    def share(self, rows: int) -> slice:
        """The part of a global batch that this process's devices hold."""
        if not self.mesh.is_multi_process:
            return slice(0, rows)
        indices = self._for_rows(rows).addressable_devices_indices_map((rows,)).values()
        held = [index[0].indices(rows) for index in indices if index]
        return slice(min(held)[0], max(held)[1])

    def put(self, batch: Tree, rows: int | None = None) -> Tree:
        """Starts a batch on its way to the devices: all of it, or this process's `share` of `rows`."""
        if self._is_host:
            return batch  # a compiled call reads it in place, and `device_put` costs a third of a small step
        sharding = self._for_rows(rows := rows or count_rows(batch))
        if not self.mesh.is_multi_process:
            return jax.device_put(batch, sharding)
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x, (rows, *x.shape[1:])), batch)

    def as_put(self, shapes: Tree) -> Tree:
        """A batch's shapes as `put` would leave them, so that a trace of those serves the real call too."""
        sharding = None if self._is_host else self._for_rows(count_rows(shapes))
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype), sharding=sharding), shapes
        )

    def reading_batches(self) -> AbstractContextManager[Any]:
        """Marks it as intended that a compiled call takes what `put` left on the host."""
        return jax.transfer_guard_host_to_device("allow") if self._is_host else nullcontext()

    def split_rows(self, batch: Tree) -> Tree:
        return self.constrain(batch, self._by_rows)

    def split_inputs(self, batch: Tree) -> Tree:
        """By rows, and along the second axis of token ids and sequences."""
        if self.shards("length") == 1:
            return self.split_rows(batch)
        return self.constrain(batch, jax.tree.map(lambda x: self.sharding(*self.input_axes(x)), batch))

    def input_axes(self, x: Any) -> tuple[str, ...]:
        if x.ndim > 3:
            return ("images",)
        is_sequence = x.ndim == 3 or (x.ndim == 2 and jnp.issubdtype(x.dtype, jnp.integer))
        return ("batch", "length") if is_sequence and x.shape[1] % self.shards("length") == 0 else ("batch",)

    @functools.cached_property
    def _is_host(self) -> bool:
        return self.mesh.size == 1 and self.device.platform == "cpu"

    @functools.cached_property
    def _by_rows(self) -> NamedSharding:
        return self.sharding("batch")

    def _for_rows(self, rows: int) -> NamedSharding:
        """Rows that do not divide are split inside the step."""
        return self._by_rows if rows % self.batch_shards == 0 else self.replicated

    def _shardings(self, tree: Any, when: str) -> Any:
        def sharding(path: jax.tree_util.KeyPath[Any], leaf: Any) -> NamedSharding:
            keys = (getattr(entry, "key", None) for entry in reversed(path))
            name = next((key for key in keys if key in self.placements), None)
            return NamedSharding(self.mesh, getattr(self.placement(name, np.shape(leaf)), when))

        return jax.tree.map_with_path(sharding, tree)


class Sharded(nnx.Module):
    """A layer that names the axes of its activations. Outside a step that has no effect."""

    layout: Layout | None = None  # the step sets it, in its private copy

    def shard(self, x: jax.Array, *axes: str | None) -> jax.Array:
        """`x`, split as its leading axes are: `batch`, `length`, `heads` or `features`, or None for not at all."""
        return x if self.layout is None else self.layout.constrain(x, self.layout.sharding(*axes))
