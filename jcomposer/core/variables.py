"""A model as plain arrays by name, and the skeleton that makes it a model again."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from .paths import path_name
from .random import named_key

__all__ = ["Arrays", "Skeleton", "StepCounter", "Variables", "copy_of", "split"]

Arrays = dict[str, jax.Array]


class Variables(NamedTuple):
    """What a model holds: the trained parameters, and the rest, such as batch-norm statistics."""

    params: Arrays
    buffers: Arrays

    def replaced(self, others: "Variables") -> "Variables":
        return Variables(self.params | others.params, self.buffers | others.buffers)


class StepCounter(nnx.Variable):
    """Holds the number of updates done, for a layer that follows progress. The step sets it, and never saves it."""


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

    def merge(self, variables: Variables, key: jax.Array, step: jax.typing.ArrayLike = 0) -> nnx.Module:
        """A new model around `variables`, whose generators start from `key`."""
        streams = {name: _start(like, named_key(key, name)) for name, like in self.streams.items()}
        arrays = (
            variables.params
            | variables.buffers
            | streams
            | {name: jnp.asarray(step, jnp.int32) for name in self.counters}
        )
        held = jax.tree.unflatten(self.treedef, [arrays[name] for name in self.names])
        return nnx.merge(self.graphdef, nnx.from_flat_state(zip(self.paths, held, strict=True)))


def split(model: nnx.Module) -> tuple[Skeleton, Variables]:
    """Takes a model apart. A shared variable appears once, and generator state is left behind."""
    graphdef, state = nnx.split(model)
    flat = list(nnx.to_flat_state(state))
    variables, streams, names, counters, statistics = Variables({}, {}), {}, [], [], []
    for path, held in flat:
        for inner, leaf in jax.tree.leaves_with_path(held):
            name = ".".join([*map(str, path), path_name(inner)]).rstrip(".")
            names.append(name)
            if isinstance(held, nnx.RngState):
                streams[name] = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
            elif isinstance(held, StepCounter):
                counters.append(name)
            elif isinstance(held, nnx.Param) and jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
                variables.params[name] = leaf
            else:
                variables.buffers[name] = leaf
                statistics += [name] * isinstance(held, nnx.BatchStat)
    treedef = jax.tree.structure([held for _, held in flat])
    paths = tuple(path for path, _ in flat)
    return Skeleton(graphdef, paths, treedef, tuple(names), streams, tuple(counters), tuple(statistics)), variables


def copy_of(tree: Any) -> Any:
    """Arrays that outlive the next step, which donates its own."""
    return jax.device_put(tree, jax.tree.map(lambda x: x.sharding, tree), may_alias=False)


def _start(like: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
    if not jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jnp.zeros(like.shape, like.dtype)
    return jax.random.split(key, like.shape) if like.shape else key
