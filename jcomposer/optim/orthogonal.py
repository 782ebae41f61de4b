"""Muon's Newton-Schulz iterations, with each matrix whole on one device of a mesh."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from ..core.model.layout import current_layout

__all__ = ["orthogonalize"]

Fans = Callable[[Any, jax.Array], tuple[int, int]]  # a leaf's inputs and outputs, from its path


def orthogonalize(updates: Any, fans: Fans, steps: int, dtype: Any) -> Any:
    """Each leaf is a matrix or a stack of them. The iterations run in `dtype`, or else in the leaf's own."""
    layout = current_layout.get()
    like_the_weights = layout.scatter if layout else lambda tree: tree
    leaves, tree = jax.tree.flatten_with_path(like_the_weights(optax.tree.cast(updates, dtype)))
    stacks = [x.reshape(-1, *fans(path, x)) for path, x in leaves]
    if layout and layout.mesh.size > 1:
        stacks = _iterate_apart(stacks, steps, layout.mesh)
    else:
        stacks = [_iterate(x, steps) for x in stacks]
    results = jax.tree.unflatten(tree, [x.reshape(like.shape) for x, (_, like) in zip(stacks, leaves, strict=True)])
    return optax.tree.cast_like(like_the_weights(results), updates)


def _iterate_apart(stacks: list[jax.Array], steps: int, mesh: Any) -> list[jax.Array]:
    """Deals out the matrices of each shape. On shards of a matrix, every iteration would communicate."""
    # XLA moves one mesh axis at a time well. Among several, it would gather each matrix on every device.
    first, *others = sorted(mesh.axis_names, key=lambda name: (mesh.shape[name] == 1, name != "fsdp"))
    by_rows, by_matrix, spread = PartitionSpec(None, first), PartitionSpec(first), PartitionSpec((first, *others))

    def moved(x: jax.Array, *specs: PartitionSpec) -> jax.Array:
        for spec in specs:
            x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
        return x

    def upright(index: int, x: jax.Array) -> jax.Array:
        """With the longer side first, which FSDP splits. It is its own inverse."""
        return x.mT if stacks[index].shape[1] < stacks[index].shape[2] else x

    alike, results = collections.defaultdict[Any, list[int]](list), list(stacks)
    for index, x in enumerate(stacks):
        alike[upright(index, x).shape[1:], x.dtype].append(index)
    for indices in alike.values():
        whole = jnp.concatenate([moved(upright(index, stacks[index]), by_rows) for index in indices])
        whole = jnp.pad(whole, [(0, -len(whole) % mesh.size), (0, 0), (0, 0)])
        whole = moved(_iterate(moved(whole, by_rows, by_matrix, spread), steps), spread, by_matrix, by_rows)
        for index in indices:
            own, whole = jnp.split(whole, [len(stacks[index])])
            results[index] = upright(index, own)
    return results


def _iterate(stack: jax.Array, steps: int) -> jax.Array:
    axes = optax.contrib.MuonDimensionNumbers(1, 2)
    rule = optax.contrib.scale_by_muon(ns_steps=steps, beta=0, nesterov=False, weight_dimension_numbers=axes)
    return rule.update(stack, rule.init(stack))[0]
