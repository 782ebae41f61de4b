"""A model as plain arrays by name, and the skeleton that makes it a model again."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from ..paths import path_name
from ..random import named_key

__all__ = [
    "Arrays",
    "Frozen",
    "Penalty",
    "Skeleton",
    "StepCounter",
    "Variables",
    "copy_of",
    "penalties_of",
    "retype",
    "split",
]

Arrays = dict[str, jax.Array]


class Variables(NamedTuple):
    """What a model holds: the trained parameters, and the rest, such as batch-norm statistics."""

    params: Arrays
    buffers: Arrays

    def replaced(self, others: "Variables") -> "Variables":
        return Variables(self.params | others.params, self.buffers | others.buffers)


class StepCounter(nnx.Variable):
    """Holds the number of updates done, for a layer that follows progress. The step sets it, and never saves it."""


class Frozen(nnx.Variable):
    """A weight that never trains. It has no gradient, moments or average, and may be stored in 16 bits."""


class Penalty(nnx.Variable):
    """A scalar that a layer sets as it runs. The step adds it to the training loss, and never saves it."""


@dataclass(frozen=True, eq=False)
class Skeleton:
    """A model without its arrays."""

    graphdef: nnx.GraphDef[nnx.Module]
    paths: tuple[tuple[Any, ...], ...]
    treedef: Any
    names: tuple[str, ...]
    streams: Mapping[str, jax.ShapeDtypeStruct]  # the keys and counts of the model's own generators
    counters: tuple[str, ...]
    statistics: tuple[str, ...]  # the buffers that are batch statistics
    frozen: frozenset[str]  # and those that are weights
    penalties: tuple[str, ...]

    def changing(self, variables: Variables) -> Variables:
        """Without the frozen weights."""
        return Variables(variables.params, {n: x for n, x in variables.buffers.items() if n not in self.frozen})

    def weights(self, variables: Variables) -> Arrays:
        """The parameters and the frozen weights."""
        return variables.params | {name: x for name, x in variables.buffers.items() if name in self.frozen}

    def merge(self, variables: Variables, key: jax.Array, step: jax.typing.ArrayLike = 0) -> nnx.Module:
        """A new model around `variables`, whose generators start from `key`."""
        streams = {name: _start(like, named_key(key, name)) for name, like in self.streams.items()}
        arrays = (
            variables.params
            | variables.buffers
            | streams
            | {name: jnp.asarray(step, jnp.int32) for name in self.counters}
            | {name: jnp.zeros((), jnp.float32) for name in self.penalties}
        )
        held = jax.tree.unflatten(self.treedef, [arrays[name] for name in self.names])
        return nnx.merge(self.graphdef, nnx.from_flat_state(zip(self.paths, held, strict=True)))


def split(model: nnx.Module) -> tuple[Skeleton, Variables]:
    """Takes a model apart. A shared variable appears once, and generator state is left behind."""
    graphdef, state = nnx.split(model)
    flat = list(nnx.to_flat_state(state))
    variables, streams, names, counters, penalties = Variables({}, {}), {}, [], [], []
    statistics, frozen = [], []
    for path, held in flat:
        for inner, leaf in jax.tree.leaves_with_path(held):
            name = ".".join([*map(str, path), path_name(inner)]).rstrip(".")
            names.append(name)
            if isinstance(held, nnx.RngState):
                streams[name] = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
            elif isinstance(held, StepCounter):
                counters.append(name)
            elif isinstance(held, Penalty):
                penalties.append(name)
            elif isinstance(held, nnx.Param) and jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
                variables.params[name] = leaf
            else:
                variables.buffers[name] = leaf
                statistics += [name] * isinstance(held, nnx.BatchStat)
                frozen += [name] * isinstance(held, Frozen)
    treedef = jax.tree.structure([held for _, held in flat])
    paths = tuple(path for path, _ in flat)
    kinds = tuple(counters), tuple(statistics), frozenset(frozen), tuple(penalties)
    return Skeleton(graphdef, paths, treedef, tuple(names), streams, *kinds), variables


def retype(held: nnx.Variable, kind: type[nnx.Variable]) -> None:
    """In place, so that a tied weight stays one variable."""
    object.__setattr__(held, "__class__", kind)


def penalties_of(model: nnx.Module) -> Arrays:
    """What the last call in training mode left in the model's `Penalty` variables, summed by their name."""
    sums: Arrays = {}
    for (*_, name), held in nnx.to_flat_state(nnx.state(model, Penalty)):
        sums[str(name)] = sums.get(str(name), 0) + held[...]
    return sums


def copy_of(tree: Any) -> Any:
    """Arrays that outlive the next step, which donates its own."""
    return jax.device_put(tree, jax.tree.map(lambda x: x.sharding, tree), may_alias=False)


def _start(like: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
    if not jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jnp.zeros(like.shape, like.dtype)
    return jax.random.split(key, like.shape) if like.shape else key
