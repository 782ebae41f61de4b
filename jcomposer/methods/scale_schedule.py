"""Scale schedule: a shorter or longer run, with its schedules stretched to match."""

from dataclasses import dataclass
from typing import Literal

import optax

from ..core.arguments import Positive
from ..core.step.method import Method, Stage
from ..core.timeline.timeline import Timeline
from ..utils.errors import require
from ..utils.time import Time

__all__ = ["ScaleSchedule", "scale_schedule", "scale_scheduler"]


def scale_schedule(duration: Time | str | int, ratio: float, batches_per_epoch: int | None = None) -> int:
    """The steps of a run of `duration`, stretched by `ratio`. Give `make_schedule` the same ratio."""
    return Timeline(batches_per_epoch=batches_per_epoch).lasting(duration, ratio).total_steps


def scale_scheduler(schedule: optax.Schedule, ssr: float) -> optax.Schedule:
    """Any Optax schedule, stretched by the ratio `ssr`, its warm-up included."""
    require(callable(schedule), "schedule", "must be a function of the step. jcomposer.optim.make_schedule gives one.")
    require(ssr > 0, "ssr", "must be above 0.")
    return lambda step: schedule(step / ssr)


@dataclass(frozen=True)
class ScaleSchedule(Method):
    """Stretches the run and its schedules, as the key scale_schedule_ratio does."""

    ratio: Positive = 1.0
    method: Literal["epoch"] = "epoch"  # the only value that Composer ever implemented

    stage = Stage.SELECT - 2  # before a batch-size ramp is planned

    def timeline(self, timeline: Timeline) -> Timeline:
        is_alone = 1 in (self.ratio, timeline.scale_schedule_ratio)
        require(is_alone, "ratio", "and scale_schedule_ratio are both set. Keep one.")
        require(timeline.max_duration, "ratio", "needs a max_duration to stretch.")
        return timeline.lasting(timeline.max_duration, self.ratio * timeline.scale_schedule_ratio)
