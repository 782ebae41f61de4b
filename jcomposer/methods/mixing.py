"""What the methods that mix pairs of examples share."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ..core.model.job import Job
from ..core.random import needs_key
from ..core.task.batch import Batch, Key, find_target
from ..core.task.losses import cross_entropy, dense_targets, one_vs_rest_cross_entropy
from ..core.task.task import Blend, Weighted
from ..utils.errors import ConfigError

__all__ = ["check_mixable_targets", "check_takes_distributions", "mix_targets", "partners", "with_weights"]

_GROUP_SIZE = 16


def partners(tree: Any, key: jax.Array | None, indices: jax.Array | None = None) -> Any:
    """Each row's partner: row `indices[i]` if given, and else another row of its group of neighbours.

    Groups do not depend on the mesh, and keep a sharded batch from being gathered on every device.
    """
    rows = len(jax.tree.leaves(tree)[0])
    if wrong := [jnp.shape(x) for x in jax.tree.leaves(tree) if jnp.shape(x)[:1] != (rows,)]:
        raise ConfigError(f"needs one target for each of {rows} inputs, and got the shape {wrong[0]}.")
    if indices is not None:
        return jax.tree.map(lambda x: jnp.asarray(x)[indices], tree)
    size = math.gcd(rows, _GROUP_SIZE) if rows % 2 == 0 else rows
    order = (jnp.arange(size) + jax.random.randint(needs_key(key), (), 1, max(size, 2))) % size
    return jax.tree.map(lambda x: jnp.asarray(x).reshape(-1, size, *x.shape[1:])[:, order].reshape(x.shape), tree)


def check_mixable_targets(job: Job, target_key: Key, interpolate_loss: bool) -> None:
    has_labels = not jnp.issubdtype(job.batch[target_key].dtype, jnp.floating)
    if job.task.criterion is None and (has_labels or interpolate_loss):
        raise ConfigError(
            "cannot mix the targets inside your own loss. Give the Task a criterion(outputs, targets) "
            "in place of its loss, or give targets as floats and leave interpolate_loss off."
        )
    if has_labels and not interpolate_loss:
        check_takes_distributions(job, "Set interpolate_loss: true.")


def check_takes_distributions(job: Job, advice: str) -> None:
    """Refuses a task whose criterion needs class indices, or whose outputs are not one array."""
    assert job.task.criterion is not None
    if not hasattr(job.outputs, "shape"):
        raise ConfigError(f"needs one array of logits, and the model returns several. {advice}")
    try:
        jax.eval_shape(job.task.criterion, job.outputs, jax.ShapeDtypeStruct(job.outputs.shape, jnp.float32))
    except (TypeError, ValueError, AssertionError) as error:
        raise ConfigError(
            f"turns classes into distributions, which the task's criterion does not take. {advice}"
        ) from error


def with_weights(job: Job, batch: Batch, target_key: Key) -> Any:
    """The targets to mix. They bring their weights where the task has its own, which it may read from the labels."""
    task, targets = job.task, batch[target_key]
    has_weights = task.weights or getattr(task, "class_weights", None)
    is_weighed = has_weights and task.criterion and target_key == find_target(batch, task.target_key)
    return Weighted(targets, task.loss_weights(batch)) if is_weighed and not isinstance(targets, Weighted) else targets


def mix_targets(job: Job, own: Any, partner: Any, share: jax.Array, interpolate_loss: bool) -> Any:
    """Targets that are `share` the partner's. Mixed as distributions, they commute with label smoothing."""
    if isinstance(own, Weighted):
        weights = (1 - share) * own.weights + share * partner.weights
        is_classes = job.task.criterion in (cross_entropy, one_vs_rest_cross_entropy) or _has_indices(job, own.targets)
        if is_classes or interpolate_loss or isinstance(own.targets, Blend):
            # Each label's loss then counts with its own weight.
            share = share * partner.weights / jnp.where(weights == 0, 1, weights)
        return Weighted(mix_targets(job, own.targets, partner.targets, share, interpolate_loss), weights)
    if interpolate_loss or isinstance(own, Blend):
        return Blend(own, partner, share if jnp.ndim(share) else jnp.full(len(jax.tree.leaves(own)[0]), share))
    if _has_indices(job, own):
        logits = jax.ShapeDtypeStruct((*own.shape, job.outputs.shape[-1]), jnp.float32)
        own, partner = dense_targets(logits, own), dense_targets(logits, partner)
    share = jnp.expand_dims(share, range(jnp.ndim(share), own.ndim))
    return (1 - share) * own + share * partner


def _has_indices(job: Job, targets: Any) -> bool:
    if isinstance(targets, Blend) or jnp.issubdtype(targets.dtype, jnp.floating):
        return False
    return bool(targets.ndim < getattr(job.outputs, "ndim", 0) and job.outputs.shape[-1] > 1)
