"""Keeps convolutions away from the splits that XLA's partitioner gets wrong.

Beside a `tensor` axis, it has given wrong outputs for a convolution that is split along its window, and wrong
gradients or an abort for one with groups. So those run on each device's own rows, where nothing is partitioned.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx
from jax.extend.core import jaxprs_in_params
from jax.sharding import PartitionSpec

from ...utils.errors import ConfigError
from .layout import Layout, Sharded
from .modules import extend

__all__ = ["guard_convolutions", "refuse_unguarded"]


def guard_convolutions(model: nnx.Module, layout: Layout) -> None:
    """Changes `model` in place. A subclass with statistics or generators may look across rows, and is left alone."""
    for _, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, nnx.Conv | nnx.ConvTranspose):
            is_grouped = getattr(layer, "feature_group_count", 1) > 1
            is_at_risk = layout.shards("length") > 1 or (is_grouped and layout.shards("features") > 1)
            if is_at_risk and not nnx.state(layer, nnx.Not(nnx.Param)):
                extend(layer, _ByRows).layout = layout


def refuse_unguarded(jaxpr: Any, layout: Layout) -> None:
    """For the convolutions that are no `nnx.Conv`, such as Linen's, on a mesh with a `tensor` axis."""
    for groups in _unguarded(jaxpr):
        if groups > 1 or layout.shards("length") > 1:
            kind, axis = ("with groups ", "tensor") if groups > 1 else ("", "sequence")
            raise ConfigError(
                f"cannot be used with a convolution {kind}that is not an nnx.Conv: XLA can split it wrongly here. "
                f"Use nnx.Conv, or set {axis}: 1.",
                ("parallelism", axis),
            )


class _ByRows(Sharded):
    kernel_size: Any

    def __call__(self, x: jax.Array, *args: Any, **options: Any) -> jax.Array:
        assert self.layout is not None
        mesh, (graphdef, params) = self.layout.mesh, nnx.split(self)
        rows = len(x) if x.ndim > len(self.kernel_size) + 1 else 1
        axes = list(mesh.axis_names)
        while rows % math.prod(mesh.shape[axis] for axis in axes):
            axes.pop()

        def run(params: nnx.State, x: jax.Array) -> jax.Array:
            return super(_ByRows, nnx.merge(graphdef, params)).__call__(x, *args, **options)

        split = PartitionSpec(tuple(axes) or None)
        by_rows = jax.shard_map(run, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False)
        # By way of the batch's own split, or XLA would gather all of it to get from one to the other.
        around = ["images" if x.ndim > 3 else "batch"] * (rows > 1)
        return self.shard(by_rows(params, self.shard(x, *around)), *around)


def _unguarded(jaxpr: Any) -> Iterator[int]:
    """The number of groups of each convolution."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "conv_general_dilated":
            yield equation.params["feature_group_count"] * equation.params["batch_group_count"]
        elif equation.primitive.name != "shard_map":
            for inner in jaxprs_in_params(equation.params):
                yield from _unguarded(inner)
