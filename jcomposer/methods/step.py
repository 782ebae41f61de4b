"""`make_step`: the trainer's compiled step, for a loop of one's own."""

from collections.abc import Iterable, Mapping
from typing import Any

import optax

from ..core.model.abstract_model import ModelSource
from ..core.step.method import Method, plan_timeline
from ..core.step.state import TrainState
from ..core.step.step import Step
from ..core.task.task import Task
from ..core.timeline.timeline import Timeline
from ..utils.errors import at, require
from ..utils.time import Time
from . import METHODS

__all__ = ["make_step"]


def make_step(
    model: ModelSource,
    task: Task,
    optimizer: optax.GradientTransformation,
    methods: Iterable[Any] = (),
    *,
    max_duration: Time | str | int | None = None,
    batches_per_epoch: int | None = None,
    batch_size: int | None = None,
    seed: int = 17,
    **options: Any,
) -> tuple[Step, TrainState]:
    """A training step with `methods` in it, and the state to start from: `state, metrics = step(state, batch)`.

    Args:
        model: An `nnx.Module`, which is left as it is; or a function from `nnx.Rngs` to one, whose weights
            are then created already sharded; or a Linen module, with a `sample`.
        task: The loss, and how to call the model.
        optimizer: Any Optax transformation. It sees the parameters as a flat dict by dotted path.
        methods: Speed-up methods, in any order: objects, or as a config names them.
        max_duration: The length of the run, which methods that follow progress need.
        batches_per_epoch: Needed for times given in epochs.
        batch_size: Needed for times given in samples, and for a batch-size warm-up.
        seed: The source of all randomness.
        **options: Those of `Step`, such as `microbatches`, `precision` and `layout`.
    """
    require(isinstance(task, Task), "task", "must be a Task object, such as jcomposer.models.Classification().")
    with at("methods"):
        methods = METHODS.build_all(methods if isinstance(methods, str | Mapping) else list(methods), Method)
    timeline = plan_timeline(Timeline.of(batch_size, batches_per_epoch).lasting(max_duration), methods)
    step = Step(model, task, optimizer, methods, timeline, **options)
    return step, step.init(seed)
