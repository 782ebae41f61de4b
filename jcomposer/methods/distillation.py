"""Distillation: learning from a teacher's softened outputs (Hinton et al. 2015, arXiv:1503.02531)."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.arguments import Positive, Share, checked
from ..core.model.job import Job
from ..core.model.modes import pass_mode, set_mode
from ..core.model.modules import extend
from ..core.model.precision import compute_in
from ..core.model.variables import Skeleton, Variables, split
from ..core.step.method import Context, Method
from ..core.task.batch import Batch
from ..core.task.task import Loss, Losses, Task
from ..utils.errors import require

__all__ = ["Distillation", "distillation_loss"]


@checked
def distillation_loss(logits: jax.Array, teacher_logits: jax.Array, temperature: Positive = 2.0) -> jax.Array:
    """The divergence of the softened classes from the teacher's, scaled so that gradients keep their size."""
    own, taught = (jax.nn.log_softmax(x.astype(jnp.float32) / temperature) for x in (logits, teacher_logits))
    taught = jax.lax.stop_gradient(taught)
    return temperature**2 * jnp.sum(jnp.where(taught > -jnp.inf, jnp.exp(taught) * (taught - own), 0), -1)


class _CalledOnce(nnx.Module):
    """So that two losses share one forward pass."""

    once: Callable[[Callable[[], Any]], Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.once(functools.partial(super().__call__, *args, **kwargs))


@dataclass(frozen=True)
class Distillation(Method):
    """Trains on a teacher's outputs beside the labels. The teacher sees each batch as the other methods leave it.

    Attributes:
        teacher: A model. In a run's config, also a run's folder or a name on the hub.
        weight: The teacher's share of the loss.
    """

    teacher: Any = None
    temperature: Positive = 2.0
    weight: Share = 0.5

    teacher_task: ClassVar[Task | None] = None

    def with_teacher(self, teacher: nnx.Module, task: Task) -> "Distillation":
        """With the loaded model, and the task that calls it. By default it is called as the student is."""
        method = dataclasses.replace(self, teacher=teacher)
        object.__setattr__(method, "teacher_task", task)
        return method

    @functools.cached_property
    def _parts(self) -> tuple[Skeleton, Variables]:
        problem = "must be an nnx model. In a run's config, it may also be a run's folder or a name on the hub."
        require(isinstance(self.teacher, nnx.Module), "teacher", problem)
        return split(self.teacher)

    def given_state(self) -> Variables:
        return self._parts[1]

    def check(self, job: Job) -> None:
        own = job.outputs
        require(
            job.task.has_classes and hasattr(own, "shape"), "teacher", "needs a task that chooses one class or token."
        )
        taught = jax.eval_shape(functools.partial(self._taught, job), self._parts[1], job.batch)
        problem = f"gives outputs of shape {getattr(taught, 'shape', '?')}, and the model {own.shape}."
        require(getattr(taught, "shape", None) == own.shape, "teacher", f"{problem} Both need the same classes.")

    def loss(self, context: Context, loss: Loss) -> Loss:
        def distilled(model: Any, batch: Batch, key: jax.Array) -> Losses:
            results: list[Any] = []

            def once(call: Callable[[], Any]) -> Any:
                results[:] = results or [call()]
                return results[0]

            extend(model, _CalledOnce).once = once
            own = loss(model, batch, key)
            parts = dict(own) if isinstance(own, Mapping) else {"labels": own}
            total = parts.pop("total") if "total" in parts else sum(parts.values())
            logits, taught = context.job.task.outputs(model, batch), self._taught(context.job, context.state, batch)
            soft = distillation_loss(logits, taught, self.temperature)
            return {"total": (1 - self.weight) * total + self.weight * soft, **parts, "distillation": soft}

        return distilled

    def _taught(self, job: Job, variables: Variables, batch: Batch) -> Any:
        teacher = self._parts[0].merge(variables, jax.random.key(0))
        set_mode(teacher, train=False)
        pass_mode(teacher, train=False)
        compute_in(teacher, job.precision)
        return (self.teacher_task or job.task).outputs(teacher, batch)
