"""Label smoothing: softer targets (Szegedy et al. 2015, arXiv:1512.00567)."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from ..core.arguments import Share, checked
from ..core.model.job import Job
from ..core.step.method import Context, Method, SearchSpace
from ..core.task.batch import Key
from ..core.task.losses import dense_targets, squared_error
from ..core.task.task import Criterion
from ..utils.errors import ConfigError
from .keys import require_task_target
from .mixing import check_takes_distributions

__all__ = ["LabelSmoothing", "smooth_labels"]


@checked
def smooth_labels(logits: jax.Array, target: jax.Array, smoothing: Share = 0.1) -> jax.Array:
    """Targets as distributions, with `smoothing` of their mass spread over all classes (the last axis).

    An ignored label has no mass, and stays a row of zeros.
    """
    dense = dense_targets(logits, target)
    return (1 - smoothing) * dense + smoothing * jnp.mean(dense, axis=-1, keepdims=True)


@dataclass(frozen=True)
class LabelSmoothing(Method):
    """Moves a little of each target's probability to the other classes."""

    smoothing: Share = 0.1
    target_key: Key | None = None

    renamed: ClassVar[dict[str, str]] = {"alpha": "smoothing"}

    @classmethod
    def search_space(cls, job: Job) -> SearchSpace | None:
        return {"smoothing": (0.1, 0.2, 0.05)} if job.outputs.ndim == 2 else None

    def check(self, job: Job) -> None:
        check_takes_distributions(job, "Use a criterion such as optax.softmax_cross_entropy.")
        if job.task.criterion is squared_error or job.outputs.ndim < 2 or job.outputs.shape[-1] < 2:
            raise ConfigError("needs a task with two or more classes.")
        require_task_target(job, self.target_key)

    def criterion(self, context: Context, criterion: Criterion) -> Criterion:
        return lambda logits, targets: criterion(logits, smooth_labels(logits, targets, self.smoothing))
