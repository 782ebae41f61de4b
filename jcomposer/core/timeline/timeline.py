"""The plan of a run, which turns every duration into steps before anything compiles."""

import bisect
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from ...utils.errors import ConfigError, at, require
from ...utils.time import Time
from .batch_plan import BatchPlan

__all__ = ["Timeline"]

T = TypeVar("T")

_EPOCH_LENGTH = "batches_per_epoch, or a stream's limit"
_MAX_STEPS = 2**31 - 1  # the step counter on the device is an int32


@dataclass(frozen=True)
class Timeline:
    """What is known of a run's length. A conversion that needs a missing figure asks for it.

    Attributes:
        counted: A number of tokens, and the samples that reach it in the run's own order. Any other number is
            planned from `tokens_per_sample`.
    """

    planned_steps: int | None = None
    batches_per_epoch: int | None = None
    batches: BatchPlan | None = None
    tokens_per_sample: float | None = None
    scale_schedule_ratio: float = 1.0
    max_duration: str | None = field(default=None, compare=False)
    counted: tuple[int, int] | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls, batch_size: int | None, batches_per_epoch: int | None, tokens_per_sample: float | None = None
    ) -> "Timeline":
        """From the sizes that a loop of one's own knows."""
        examples = batch_size * batches_per_epoch if batch_size and batches_per_epoch else None
        return cls(None, batches_per_epoch, BatchPlan(batch_size, examples) if batch_size else None, tokens_per_sample)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Timeline":
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        plan = fields["batches"] and {**fields["batches"], "ramp": tuple(map(tuple, fields["batches"]["ramp"]))}
        counted = fields.get("counted")
        return cls(**{**fields, "batches": plan and BatchPlan(**plan), "counted": counted and tuple(counted)})

    def lasting(self, max_duration: Time | str | int | None, scale_schedule_ratio: float = 1.0) -> "Timeline":
        """This timeline for a run of `max_duration`, stretched by `scale_schedule_ratio`."""
        require(scale_schedule_ratio > 0, "scale_schedule_ratio", "must be above 0.")
        scaled = replace(self, planned_steps=None, scale_schedule_ratio=scale_schedule_ratio)
        if max_duration is None:
            return scaled
        with at("max_duration"):
            duration = Time.parse(max_duration)
            scaled = replace(scaled, max_duration=str(duration))
            if duration.unit not in ("ep", "ba", "sp", "tok"):
                raise ConfigError(f"{duration} cannot limit a run. Give it in ep, ba, sp or tok.")
            if duration.unit == "ep" and self.batches_per_epoch is None and scale_schedule_ratio == 1:
                return scaled  # a stream: its epochs are counted as they end
            steps = scaled.scaled_steps(duration)
            if not 0 < steps <= _MAX_STEPS:
                raise ConfigError(f"{duration} comes to {steps} steps. A run has 1 to {_MAX_STEPS:,}.")
        return replace(scaled, planned_steps=steps)

    @property
    def total_steps(self) -> int:
        if self.planned_steps is None:
            raise ConfigError(
                "the length of the run is needed here, and is not known. "
                f"Give max_duration in batches, or give {_EPOCH_LENGTH}."
            )
        return self.planned_steps

    @property
    def planned_epochs(self) -> float:
        """0 where that is not known."""
        return (self.planned_steps or 0) / (self.batches_per_epoch or math.inf)

    @functools.cached_property  # the loop asks at every step
    def last_token(self) -> int | None:
        """The count of tokens that ends the run, if one does. `planned_steps` may then be an estimate."""
        duration = Time.parse(self.max_duration or 0)
        return int(duration.value) if duration.unit == "tok" and self.scale_schedule_ratio == 1 else None

    @property
    def steady(self) -> "Timeline":
        """As it is once batches have their full size."""
        return replace(self, batches=replace(self.batches, ramp=())) if self.batches and self.batches.ramp else self

    def steps(self, time: Time | str | int) -> int:
        """The number of steps that `time` takes, from the start of the run."""
        time = Time.parse(time)
        match time.unit:
            case _ if time.value == 0:
                return 0
            case "ba":
                return int(time.value)
            case "dur":
                return int(time.value * self.total_steps)
            case "ep":
                steady = int(time.value) * _known(self.batches_per_epoch, time, _EPOCH_LENGTH)
                return self.batches.steps_for_epochs(int(time.value)) if self.batches and self.batches.ramp else steady
            case "sp":
                return _known(self.batches, time, "batch_size").steps_for_samples(int(time.value))
            case "tok" if self.counted and time.value == self.counted[0]:
                return self.steps(Time(self.counted[1], "sp"))
            case "tok":
                tokens = _known(self.tokens_per_sample, time, "data with input_ids")
                return _known(self.batches, time, "batch_size").steps_for_samples(math.ceil(time.value / tokens))
        raise ConfigError(f"{time} cannot be planned in steps. Give it in ep, ba, sp, tok or dur.")

    def period(self, time: Time | str | int) -> int:
        """The number of steps that `time` takes once batches have their full size."""
        return self.steady.steps(time)

    def steps_to_reach(self, time: Time | str | int) -> int:
        """`steps`, but a fraction of the run is rounded up, where Composer's schedulers round it down."""
        time = Time.parse(time)
        if time.unit == "dur" and time.value:
            return math.ceil(round(time.value * self.total_steps, 6))
        return self.steps(time)

    def first_end(self, step: int, *, of_epoch: bool) -> int:
        """The first end of a batch, or of an epoch, at or after `step`."""
        if not of_epoch:
            return max(step, 1)
        epochs = range(1, step + 2)
        return self.steps(epochs[bisect.bisect_left(epochs, step, key=self.steps)])

    def scaled_steps(self, time: Time | str | int) -> int:
        """`steps`, stretched by the schedule ratio. A fraction of the run follows it already."""
        ratio = 1.0 if Time.parse(time).unit == "dur" else self.scale_schedule_ratio
        if ratio == 1 or not self.batches or not self.is_uneven(time):
            return int(self.steps(time) * ratio)
        steady, plan = int(self.period(time) * ratio), self.batches  # the data is scaled, and not the ramp's steps
        epochs, rest = divmod(steady, plan.batches_per_epoch or steady + 1)
        return plan.steps_for_samples(epochs * (plan.samples_per_epoch or 0) + rest * plan.size)

    def is_uneven(self, time: Time | str | int) -> bool:
        """Whether `time` takes more steps at the start of the run than later, as batches grow."""
        return bool(self.batches and self.batches.ramp) and Time.parse(time).unit in ("ep", "sp", "tok")

    def progress(self, step: int) -> float:
        """The fraction of the run that is done after `step` updates."""
        return min(step / self.total_steps, 1.0)

    def traced_progress(self, step: jax.Array) -> jax.Array:
        return jnp.minimum(step / self.total_steps, 1.0)


def _known(figure: T | None, time: Time, needed: str) -> T:
    if not figure:
        raise ConfigError(f"turning {time} into steps needs {needed}. Give that, or use another unit.")
    return figure
