"""Where arrays live: a mesh, what its axes split, and a place for each of the model's variables."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..task.batch import count_rows
from .variables import Variables

__all__ = ["Layout", "Placement", "Rules", "Shape", "Sharded", "current_layout"]

Tree = TypeVar("Tree")
Shape = tuple[int, ...]
Axes = tuple[str | None, ...]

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
            experts, `expert_copies` splits the batch and `expert_units` each expert's hidden units.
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

    @contextmanager
    def in_effect(self) -> Iterator[None]:
        """While this lasts, code that takes no layout, such as an optimizer, finds it in `current_layout`."""
        token = current_layout.set(self)
        try:
            yield
        finally:
            current_layout.reset(token)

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

    @functools.cached_property
    def shards_weights(self) -> bool:
        """Whether any must be gathered before it is used."""
        return any(placement.stored != placement.in_use for placement in self.placements.values())

    def shards(self, axis: str | None) -> int:
        return math.prod(self.mesh.shape[name] for name in self.axes.get(axis or "", ()))

    def sharding(self, *axes: str | None) -> NamedSharding:
        """For an activation whose leading axes have these names."""
        return NamedSharding(self.mesh, PartitionSpec(*(self.axes.get(axis or "") or None for axis in axes)))

    def per_device(self, function: Callable[..., jax.Array], inputs: Sequence[Any], output: Axes) -> Callable[..., Any]:
        """`function` on each device's own parts, with the named axes split. Zeros pad those that do not divide.

        Each entry of `inputs` is the axes of one argument's arrays, or a dict of them for a dict of arrays.
        """
        if self.mesh.size == 1:
            return function

        def by_axes(change: Callable[..., Any], *trees: Any) -> Any:
            return jax.tree.map(change, list(inputs), *trees, is_leaf=lambda axes: isinstance(axes, tuple))

        def padded(axes: Axes, x: jax.Array | None) -> jax.Array | None:
            if x is None:
                return None
            return jnp.pad(x, [(0, -size % self.shards(axis)) for size, axis in itertools.zip_longest(x.shape, axes)])

        in_specs, out_specs = tuple(by_axes(lambda axes: self.sharding(*axes).spec)), self.sharding(*output).spec
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return lambda *operands: mapped(*by_axes(padded, list(operands)))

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

    def scatter_sum(self, grad: jax.Array) -> jax.Array:
        """The gradient that a loop has summed for a weight. XLA then adds the devices' shares once, after the loop."""
        for placement in [each for each in self.placements.values() if each.shape == grad.shape][-1:]:
            for spec in (placement.in_use, placement.stored):
                grad = self.constrain(grad, NamedSharding(self.mesh, spec))
        return grad

    def gather_weight(self, x: jax.Array, placement: Placement) -> jax.Array:
        """A weight as it is used. Its gradient goes straight to the shards, as a reduce-scatter."""
        stored, in_use = (NamedSharding(self.mesh, spec) for spec in (placement.stored, placement.in_use))
        if stored == in_use:
            return self.constrain(x, stored)

        def gather(x: jax.Array) -> jax.Array:
            return self.constrain(self.constrain(x, stored), in_use)

        gathered = jax.custom_jvp(gather)
        gathered.defjvp(lambda primals, tangents: (gather(*primals), self.constrain(tangents[0], stored)))
        return gathered(x)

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

    def by_device(self, x: jax.Array) -> jax.Array:
        """`x` with a new first axis, which has each device's rows. It has one entry if they do not divide."""
        if self.batch_shards == 1 or not x.ndim or len(x) % self.batch_shards:
            return x[None]
        spec = PartitionSpec(self.axes["batch"], *[PartitionSpec.UNCONSTRAINED] * x.ndim)
        return self.constrain(x.reshape(self.batch_shards, -1, *x.shape[1:]), NamedSharding(self.mesh, spec))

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


current_layout = ContextVar[Layout | None]("current_layout", default=None)


class Sharded(nnx.Module):
    """A layer that names the axes of its activations. Outside a step that has no effect."""

    # The step sets these, in its private copy.
    layout: Layout | None = None
    gpu_kernels: bool = False

    def shard(self, x: jax.Array, *axes: str | None) -> jax.Array:
        """`x`, split as its leading axes are: `batch`, `length`, `heads` or `features`, or None for not at all."""
        return x if self.layout is None else self.layout.constrain(x, self.layout.sharding(*axes))
