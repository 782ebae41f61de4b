"""Z-loss: keeps the softmax's normaliser near 1 (Chowdhery et al. 2022, arXiv:2204.02311)."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from ..core.arguments import NonNegative, checked
from ..core.model.job import Job
from ..core.step.method import Context, Method, Stage
from ..core.task.losses import binary_cross_entropy, is_counted, one_vs_rest_cross_entropy, squared_error
from ..core.task.task import Criterion, Losses
from ..utils.errors import ConfigError

__all__ = ["ZLoss", "z_loss"]


@checked
def z_loss(logits: jax.Array, target: jax.Array | None = None, coefficient: float = 1e-4) -> jax.Array:
    """`coefficient * logsumexp(logits) ** 2` for each example or token, in float32. An ignored label gives 0."""
    penalty = coefficient * jnp.square(jax.nn.logsumexp(jnp.asarray(logits, jnp.float32), axis=-1))
    return penalty if target is None else jnp.where(_counted(logits, target), penalty, 0.0)


def _counted(logits: jax.Array, target: jax.Array) -> jax.Array:
    return is_counted(jnp.asarray(target, jnp.float32) if target.shape == logits.shape else target)


@dataclass(frozen=True)
class ZLoss(Method):
    """Penalises logits that drift away from zero together, which cross-entropy cannot see."""

    coefficient: NonNegative = 1e-4

    name = "z_loss"
    stage = Stage.DEFAULT + 10  # around label smoothing

    def check(self, job: Job) -> None:
        shape: tuple[int, ...] = getattr(job.outputs, "shape", ())
        without_softmax = (squared_error, binary_cross_entropy, one_vs_rest_cross_entropy)
        if job.task.criterion in without_softmax or len(shape) < 2 or shape[-1] < 2:
            raise ConfigError("needs one array of logits, for a softmax over two or more classes.")

    def criterion(self, context: Context, criterion: Criterion) -> Criterion:
        def penalised(logits: jax.Array, targets: jax.Array) -> Losses:
            losses, penalty = criterion(logits, targets), z_loss(logits, targets, self.coefficient)
            parts = dict(losses) if isinstance(losses, Mapping) else {"total": losses}
            if "z_loss" in parts:
                raise ConfigError("The task's loss has a part named z_loss already. Drop it, or the method z_loss.")
            if "total" in parts:  # which may be a mean already, over tokens or over the batch
                averaged = tuple(range(jnp.ndim(parts["total"]), penalty.ndim))
                penalty = penalty.sum(averaged) / jnp.maximum(_counted(logits, targets).sum(averaged), 1)
                parts["total"] += jnp.expand_dims(penalty, range(penalty.ndim, jnp.ndim(parts["total"])))
            return parts | {"z_loss": penalty}

        return penalised
