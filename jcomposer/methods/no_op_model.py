"""A model that does next to nothing, to time the rest of a run."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.model.job import Job
from ..core.step.method import Context, Method, Stage
from ..core.task.batch import Batch, count_rows
from ..core.task.task import Loss

__all__ = ["NoOp", "NoOpModel", "no_op_loss"]


class NoOp(nnx.Module):
    """One weight, and outputs of zeros in the shapes that the real model gave for one example."""

    unconvertible = "no_op_model replaced the model"

    def __init__(self, outputs: Any = None) -> None:
        self.weight = nnx.Param(jnp.float32(1.5))
        shapes, treedef = jax.tree.flatten(outputs)
        self.outputs = nnx.static((treedef, tuple(like.shape[1:] for like in shapes)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        (treedef, shapes), rows = self.outputs, count_rows((args, kwargs))
        return jax.tree.unflatten(treedef, [jnp.zeros((rows, *shape)) for shape in shapes])


def no_op_loss(model: NoOp, batch: Batch, key: jax.Array | None = None) -> jax.Array:
    """Draws the weight to 1. It reads every value of the batch, so that XLA cannot skip the input pipeline."""
    values = (leaf.reshape(len(leaf), -1).astype(jnp.float32) for leaf in jax.tree.leaves(batch))
    return (model.weight[...] - 1) ** 2 + 0 * sum(leaf.mean(-1) for leaf in values)


@dataclass(frozen=True)
class NoOpModel(Method):
    """Replaces the model by one number, so that a run shows the speed of its input pipeline."""

    stage = Stage.REWRITE - 1  # first, so that another rewrite says that it found nothing

    def rewrite(self, model: nnx.Module, key: jax.Array, job: Job) -> nnx.Module:
        return NoOp(job.outputs)

    def loss(self, context: Context, loss: Loss) -> Loss:
        return no_op_loss
