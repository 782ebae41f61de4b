"""The schedulers that a config can name, and their product as an Optax schedule."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..core.timeline.timeline import Timeline
from ..utils.components import Registry
from ..utils.errors import at
from ..utils.time import Time
from . import schedules
from .composed import Composed
from .schedules import Scheduler

__all__ = ["SCHEDULERS", "make_schedule", "plan_schedule"]

_ENTRIES = {
    "cosine_decay": schedules.CosineDecay,
    "constant": schedules.Constant,
    "step": schedules.Step,
    "multistep": schedules.MultiStep,
    "exponential": schedules.Exponential,
    "linear": schedules.Linear,
    "cosine_warmrestart": schedules.CosineWarmRestart,
    "polynomial": schedules.Polynomial,
    "warmup": schedules.Warmup,
    "warmup_stable_decay": schedules.WarmupStableDecay,
    "composed": Composed,
}
SCHEDULERS = Registry(
    "scheduler",
    _ENTRIES,
    aliases={"linear_decay": "linear", "linear_decay_with_warmup": "linear"}
    | {f"{name}_with_warmup": name for name in ("constant", "multistep", "linear", "cosine_decay", "polynomial")},
)


def plan_schedule(specs: Any, timeline: Timeline, *, every_batch: bool = True) -> optax.Schedule:
    """The product of the schedulers in `specs`. An Optax schedule among them is a multiplier too."""
    curves = []
    for index, scheduler in enumerate(SCHEDULERS.build_all(specs, Scheduler | Callable)):
        with at(index, *(name for name, kind in _ENTRIES.items() if type(scheduler) is kind)):
            curves.append(scheduler.plan(timeline) if isinstance(scheduler, Scheduler) else scheduler)
    period = 1 if every_batch else timeline.period("1ep")

    def schedule(step: jax.typing.ArrayLike) -> jax.Array:
        held = jnp.asarray(step) // period * period
        return math.prod((curve(held) for curve in curves), start=jnp.ones_like(held, jnp.float32))

    return schedule


def make_schedule(
    specs: Any,
    max_duration: Time | str | int | None = None,
    batches_per_epoch: int | None = None,
    scale_schedule_ratio: float = 1.0,
    *,
    batch_size: int | None = None,
    tokens_per_sample: float | None = None,
) -> optax.Schedule:
    """An Optax schedule from the number of updates done to a multiplier of the rate.

    `specs` is one scheduler, such as `{"cosine_decay": {"t_warmup": "1ep"}}`, or a list of them, which
    multiply. `batch_size` and `tokens_per_sample` are needed only for times in samples and tokens.
    """
    sizes = Timeline.of(batch_size, batches_per_epoch, tokens_per_sample)
    return plan_schedule(specs, sizes.lasting(max_duration, scale_schedule_ratio))
