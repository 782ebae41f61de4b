"""Batch-size warm-up: small batches while gradients carry more signal than noise (arXiv:1812.06162)."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated

from ..core.arguments import Range, countable
from ..core.model.job import Job
from ..core.step.method import Context, Method, Stage
from ..core.task.batch import Batch, count_rows
from ..core.timeline.timeline import Timeline
from ..utils.errors import ConfigError, at, require
from ..utils.time import Time

__all__ = ["BatchSizeWarmup", "batch_size_ramp"]


def batch_size_ramp(batch_size: int, samples: int, doublings: int = 2) -> tuple[tuple[int, int], ...]:
    """Pairs of a step and the batch size before it. Each smaller size gets an equal share of `samples`."""
    sizes = sorted({math.ceil(batch_size / 2 ** (count + 1)) for count in range(doublings)} - {batch_size})
    ramp, step = [], 0
    for size in sizes:
        step += math.ceil(samples / len(sizes) / size)
        ramp.append((step, size))
    return tuple(ramp)


@dataclass(frozen=True)
class BatchSizeWarmup(Method):
    """Starts with smaller batches, and doubles them up to batch_size."""

    duration: Time | str = "0.1dur"  # measured at the full batch size, so that it is a number of samples
    doublings: Annotated[int, Range(1, 8, advice="Each doubling costs a compile.")] = 2

    stage = Stage.SELECT - 1

    def timeline(self, timeline: Timeline) -> Timeline:
        if timeline.batches is None:
            raise ConfigError(
                "needs the full batch size. Pass batch_size=, and cut your batches to step.batch_size(n)."
            )
        size = timeline.batches.size
        with at("duration"):
            steps = countable(timeline.steps_to_reach(self.duration))
        require(steps, "duration", "is less than one step. Make it longer.")
        # The ramp is planned step by step, so one that is far too long is refused first.
        is_far_too_long = timeline.planned_steps and steps > 2 * timeline.planned_steps
        require(not is_far_too_long, "duration", "is longer than the run, which never reaches batch_size. Shorten it.")
        require(size > 1, "doublings", "needs a batch_size above 1.")
        batches = dataclasses.replace(timeline.batches, ramp=batch_size_ramp(size, steps * size, self.doublings))
        ramped = dataclasses.replace(timeline, batches=batches).lasting(
            timeline.max_duration, timeline.scale_schedule_ratio
        )
        if ramped.planned_steps and batches.ramp[-1][0] >= ramped.planned_steps:
            problem = f"takes {batches.ramp[-1][0]} steps, so a run of {ramped.planned_steps} never reaches batch_size."
            raise ConfigError(f"{problem} Shorten it, or give max_duration in ep, sp or tok.", ("duration",))
        return ramped

    def phase(self, step: int, job: Job) -> int:
        assert job.timeline.batches is not None
        return job.timeline.batches.size_at(step)

    def select(self, context: Context, batch: Batch, loss: object) -> Batch:
        if count_rows(batch) > context.phase:
            raise ConfigError(
                f"batch_size_warmup planned {context.phase} rows for this step. Cut the batch to step.batch_size(n)."
            )
        context.log("batch_size_warmup/batch_size", context.phase)
        return batch
