"""Ghost batch norm: statistics over small chunks of the batch (Hoffer et al. 2017, arXiv:1705.08741)."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..core.arguments import PositiveInt, checked
from ..core.model.job import Job
from ..core.model.modules import extend
from ..core.step.method import Method, Stage
from ..core.task.batch import count_rows
from ..layers.surgery import replace_layers, returns_copy
from ..utils.errors import require, warn

__all__ = ["ChunkedBatchNorm", "GhostBatchNorm", "apply_ghost_batchnorm"]


class ChunkedBatchNorm(nnx.BatchNorm):
    """Runs the batch norm that it extends on each chunk of rows alone, so that one's kind of variance is kept."""

    ghost_batch_size = 32

    def __call__(self, x: Any, use_running_average: bool | None = None, **options: Any) -> jax.Array:
        running = self.use_running_average if use_running_average is None else use_running_average
        if running is not False or len(x) <= self.ghost_batch_size:
            return super().__call__(x, use_running_average, **options)

        has_spread = self.ghost_batch_size > 1 or x[0].size > self.num_features or self.axis_name
        require(has_spread, "ghost_batch_size", "must be 2 or more for this model: one value alone is normalised to 0.")
        mask = options.pop("mask", None)
        rows = (x, None if mask is None else jnp.broadcast_to(mask, x.shape))
        normalize = jax.vmap(lambda chunk: self._normalize(*chunk, **options))
        outputs, means, variances = zip(*map(normalize, _stacked_chunks(rows, self.ghost_batch_size)), strict=True)
        for statistic, observed in ((self.mean, means), (self.var, variances)):
            change = jnp.concatenate(observed) - statistic[...]
            statistic[...] += (_shares(len(change), self.momentum)[:, None] * change).sum(0)
        return jnp.concatenate([stack.reshape(-1, *stack.shape[2:]) for stack in outputs])

    def _normalize(self, x: jax.Array, mask: jax.Array | None, **options: Any) -> tuple[jax.Array, ...]:
        """One chunk's outputs, mean and variance."""
        layer = nnx.clone(self)
        layer.momentum = 0.0
        counts = True if mask is None else mask.any()
        if mask is not None:
            options["mask"] = jnp.where(counts, mask, True)  # a chunk of nothing but padding would give NaN
        y = super(ChunkedBatchNorm, layer).__call__(x, False, **options)
        return y, jnp.where(counts, layer.mean[...], self.mean[...]), jnp.where(counts, layer.var[...], self.var[...])


def _stacked_chunks(rows: Any, most: int) -> list[Any]:
    """Runs of consecutive rows, which a reshape leaves on their devices. Shorter ones have their own stack."""
    total = count_rows(rows)
    count = min(math.ceil(total / most), total // min(most, 2))  # a row alone would be normalised to 0
    size = math.ceil(total / count)
    missing = count * size - total
    shorter = min(missing, 1) if 2 * missing <= size else missing  # Composer's last chunk, while that is half full
    cut = (count - shorter) * size

    def stack(part: slice, chunks: int) -> Any:
        return jax.tree.map(lambda x: x[part].reshape(chunks, -1, *x.shape[1:]), rows)

    first = stack(np.s_[:cut], count - shorter)
    return [first, stack(np.s_[cut:], shorter)] if shorter else [first]


def _shares(chunks: int, momentum: float) -> np.ndarray:
    """What each chunk adds to a running statistic, after updates in turn at `1 / chunks` of the usual rate."""
    rate = (1 - momentum) / chunks
    decay = 1 - rate if momentum else 1.0  # without momentum, nothing of the old value may remain
    return np.asarray(rate * decay ** np.arange(chunks)[::-1], np.float32)


@returns_copy
@checked
def apply_ghost_batchnorm(model: nnx.Module, ghost_batch_size: PositiveInt = 32) -> nnx.Module:
    """A copy of `model` whose batch norms train on chunks of at most `ghost_batch_size` rows."""

    def chunked(path: str, layer: Any) -> nnx.Module | None:
        if not isinstance(layer, nnx.BatchNorm):
            return None
        ghost = extend(layer, ChunkedBatchNorm)
        ghost.ghost_batch_size = ghost_batch_size
        return ghost

    return replace_layers(model, chunked, looking_for="an nnx.BatchNorm", skip=ChunkedBatchNorm)


@dataclass(frozen=True)
class GhostBatchNorm(Method):
    """Normalises small chunks of the batch, each by its own statistics."""

    ghost_batch_size: PositiveInt = 32

    name = "ghost_batchnorm"
    stage = Stage.REWRITE + 40
    by_hand = "flax.linen.vmap of BatchNorm over chunks of the batch"

    def rewrite(self, model: nnx.Module, key: jax.Array, job: Job) -> nnx.Module:
        return apply_ghost_batchnorm(model, self.ghost_batch_size)

    def check(self, job: Job) -> None:
        if (rows := math.ceil(count_rows(job.batch) / job.microbatches)) <= self.ghost_batch_size:
            warn(
                f"ghost_batchnorm changes nothing, since a microbatch of {rows} fits in one chunk. "
                f"Try ghost_batch_size: {max(1, rows // 4)}."
            )
