"""Selective backprop: training on the examples with a high loss (Jiang et al. 2019, arXiv:1910.00762)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arguments import NonNegativeInt, Share, UpToOne, checked
from ..core.model.job import Job
from ..core.random import needs_key
from ..core.step.method import Context, Method, SearchSpace, Stage
from ..core.task.batch import Batch, Key, with_entry
from ..utils.errors import ConfigError, require, warn
from .image_batches import check_smaller_images, loss_shapes
from .keys import input_key_of, require_task_target

__all__ = [
    "SelectiveBackprop",
    "do_selective_backprop",
    "select_using_loss",
    "selective_backprop",
    "should_selective_backprop",
]

_SMALLEST_GROUP = 16


def should_selective_backprop(
    current_duration: float, batch_idx: int, start: float = 0.5, end: float = 0.9, interrupt: int = 2
) -> bool:
    """Whether to select, once `current_duration` of the run is done, in this batch of its epoch."""
    return start <= current_duration < end and (interrupt == 0 or (batch_idx + 1) % interrupt != 0)


@checked
def select_using_loss(
    input: Any,
    target: Any,
    model: Callable[[Any], Any],
    loss_fun: Callable[[Any, Any], jax.Array],
    keep: UpToOne = 0.5,
    scale_factor: UpToOne = 1.0,
    *,
    key: jax.Array | None = None,
    ranks: jax.Array | None = None,
) -> tuple[Any, Any]:
    """The inputs and targets of `keep` of the examples: those at `ranks` by rising loss, or else drawn from `key`.

    `loss_fun(outputs, targets)` gives one row an example. `model`, which should be in eval mode, sees the
    inputs shrunk by `scale_factor`.
    """
    losses = loss_fun(model(_shrink(input, scale_factor)), target)
    require(jnp.ndim(losses), "loss_fun", "must return one loss per example, not a scalar.")
    losses = losses.reshape(len(losses), -1).mean(-1)
    if ranks is not None:
        return jax.tree.map(lambda x: jnp.asarray(x)[jnp.argsort(losses)[ranks]], (input, target))
    return _select_rows((input, target), losses, keep, needs_key(key))


do_selective_backprop, selective_backprop = should_selective_backprop, select_using_loss


def rank_log_weights(count: int, keep: float) -> np.ndarray:
    """How strongly each of `count` examples is favoured, in the order of rising loss."""
    return (1 / keep - 1) * np.log((np.arange(count) + 0.5) / count)


def _select_rows(tree: Any, losses: jax.Array, keep: float, key: jax.Array) -> Any:
    """Draws within groups of neighbours, which do not depend on the mesh and keep a sharded batch in place."""
    rows = len(losses)
    size = next((size for size in range(_SMALLEST_GROUP, rows) if rows % size == 0), rows)
    by_rank = jnp.argsort(losses.reshape(-1, size))
    # The largest of the log weights plus Gumbel noise are a weighted draw without replacement.
    scores = rank_log_weights(size, keep) + jax.random.gumbel(key, by_rank.shape)
    ranks = jnp.argsort(-scores)[:, : max(1, int(round(keep * size, 6)))]
    kept = jnp.sort(jnp.take_along_axis(by_rank, ranks, axis=1))  # else some microbatch gets all the hardest

    def take(x: jax.Array) -> jax.Array:
        groups = x.reshape(-1, size, *x.shape[1:])
        return jax.vmap(lambda group, kept: group[kept])(groups, kept).reshape(-1, *x.shape[1:])

    return jax.tree.map(take, tree)


def _shrink(input: Any, scale_factor: float) -> Any:
    """Linearly, along every axis between the batch's and the channels'."""
    if scale_factor == 1:
        return input
    is_spatial = getattr(input, "ndim", 0) >= 3
    require(is_spatial, "scale_factor", "must be 1, since the input is not an array with spatial axes to shrink.")
    sides = (max(1, int(side * scale_factor)) for side in input.shape[1:-1])
    shape = (len(input), *sides, input.shape[-1])
    return jax.image.resize(input, shape, "linear", antialias=False).astype(input.dtype)


@dataclass(frozen=True)
class SelectiveBackprop(Method):
    """Scores each batch with a forward pass, and trains on a part of it that favours high losses."""

    start: Share = 0.5
    end: float = 0.9
    keep: UpToOne = 0.5
    scale_factor: UpToOne = 1.0
    interrupt: NonNegativeInt = 2
    input_key: Key | None = None
    target_key: Key | None = None

    stage = Stage.SELECT

    def __post_init__(self) -> None:
        require(self.start <= self.end <= 1, "end", "must lie between start and 1.")

    @classmethod
    def search_space(cls, job: Job) -> SearchSpace | None:
        return {"start": (0.25, 0.5), "keep": (0.5, 0.25)} if job.timeline.planned_epochs >= 20 else None

    def check(self, job: Job) -> None:
        if self.keep == 1:
            return
        require_task_target(job, self.target_key)
        if not all(part.ndim for part in jax.tree.leaves(loss_shapes(job, job.batch))):
            raise ConfigError("ranks examples by their loss. Return one loss per example, not a scalar.")
        if self.scale_factor < 1:
            smaller = jax.eval_shape(lambda batch: self._for_scoring(job, batch), job.batch)
            check_smaller_images(job, smaller, input_key_of(job, self.input_key))
        total = job.timeline.total_steps
        window = range(int(self.start * total), math.ceil(self.end * total))
        if self.interrupt == 1:
            warn("selective_backprop never selects with interrupt: 1. Try 2 for every other step, or 0 for all.")
        elif not any(self.phase(step, job) for step in window):
            warn(f"selective_backprop selects in none of this run's {total} steps. Try start: 0, end: 0.9.")

    def phase(self, step: int, job: Job) -> bool:
        epoch = job.timeline.batches_per_epoch
        when = job.timeline.progress(step), step % epoch if epoch else step
        return self.keep < 1 and should_selective_backprop(*when, self.start, self.end, self.interrupt)

    def select(self, context: Context, batch: Batch, loss: Callable[[Batch], jax.Array]) -> Batch:
        if not context.phase:
            return batch
        return _select_rows(batch, loss(self._for_scoring(context.job, batch)), self.keep, context.key)

    def _for_scoring(self, job: Job, batch: Batch) -> Batch:
        if self.scale_factor == 1:
            return batch
        key = input_key_of(job, self.input_key)
        return with_entry(batch, key, _shrink(batch[key], self.scale_factor))
