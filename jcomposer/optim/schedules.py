"""Composer's schedulers: multipliers of the rate, by the number of updates done."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from ..core.arguments import NonNegative, Range, Share, TakesSettings, countable
from ..core.timeline.timeline import Timeline
from ..utils.errors import at, require, warn
from ..utils.time import Time

__all__ = [
    "Constant",
    "CosineDecay",
    "CosineWarmRestart",
    "Curve",
    "Exponential",
    "Linear",
    "MultiStep",
    "Polynomial",
    "Scheduler",
    "Step",
    "Warmup",
    "WarmupStableDecay",
    "check_warmup",
]


Curve = Callable[[jax.Array], jax.Array]


@dataclass(frozen=True)
class Scheduler(metaclass=TakesSettings):
    """A curve after an optional linear warm-up from 0.

    Attributes:
        t_warmup: The length of the warm-up.
        warmup_ratio: The same, as a fraction of the run.
        scale_warmup: Whether `scale_schedule_ratio` stretches a warm-up given in absolute time.
    """

    _: KW_ONLY
    t_warmup: Time | str = "0ba"
    warmup_ratio: Share | None = None
    scale_warmup: bool = False

    renamed: ClassVar[dict[str, str]] = {
        "warmup_time": "t_warmup",
        "total_time": "t_max",
        "T_max": "t_max",
        "T_0": "t_0",
        "T_mult": "t_mult",
        "factor": "alpha",
        "start_factor": "alpha_i",
        "end_factor": "alpha_f",
        "min_factor": "alpha_f",
    }

    def curve(self, timeline: Timeline, warmup: int) -> Curve:
        """The multiplier from step `warmup` on."""
        raise NotImplementedError

    def peak(self) -> float:
        return 1.0

    def plan(self, timeline: Timeline) -> Curve:
        with at("t_warmup"):
            warmup = (timeline.scaled_steps if self.scale_warmup else timeline.steps)(self.t_warmup)
        if self.warmup_ratio is not None:
            require(not Time.parse(self.t_warmup).value, "warmup_ratio", "and t_warmup are both set. Keep one.")
            with at("warmup_ratio"):
                warmup = timeline.steps(Time(self.warmup_ratio, "dur"))
        curve = self.curve(timeline, countable(warmup, "t_warmup"))
        check_warmup(warmup, timeline, "t_warmup")
        if warmup == 0:
            return curve
        return lambda step: jnp.where(step < warmup, self.peak() * step / warmup, curve(step))


def check_warmup(steps: int, timeline: Timeline, key: str) -> None:
    """No refusal, since a trial of a recipe is meant to take the first steps of the whole run."""
    if countable(steps, key) and (total := timeline.planned_steps) and steps >= total:
        warn(
            f"The warm-up takes {steps} steps and this run has {total}, so the learning rate never reaches lr. "
            f"Unless the run is a trial, shorten {key}."
        )


def _steps(timeline: Timeline, key: str, time: Time | str, *, positive: bool = False) -> int:
    with at(key):
        steps = countable(timeline.scaled_steps(time))
    require(steps or not positive, key, f"{time} is less than one step. Make it longer.")
    return steps


def _check_drop(first: int, timeline: Timeline, key: str) -> None:
    if (total := timeline.planned_steps) and first >= total:
        warn(f"The learning rate would first drop at step {first}, and this run has {total}. Give {key} in dur.")


def _period(timeline: Timeline, key: str, time: Time | str) -> int:
    problem = f"{time} is a varying number of steps under batch_size_warmup. Give it in ba or dur."
    require(not timeline.is_uneven(time), key, problem)
    return _steps(timeline, key, time, positive=True)


def _fraction(timeline: Timeline, t_max: Time | str, warmup: int) -> Curve:
    """How much of the stretch from the warm-up's end to `t_max` is over."""
    end = _steps(timeline, "t_max", t_max, positive=True)
    if warmup and timeline.planned_steps:
        problem = f"{t_max} ends before the run does. After a warm-up it must be at least 1dur."
        require(end >= timeline.planned_steps, "t_max", problem)
    if end <= warmup:
        return lambda step: jnp.zeros_like(step, jnp.float32)
    return lambda step: jnp.clip((step - warmup) / (end - warmup), 0, 1)


def _cosine(fraction: jax.Array, final: float) -> jax.Array:
    return final + (1 - final) * (1 + jnp.cos(jnp.pi * fraction)) / 2


@dataclass(frozen=True)
class Constant(Scheduler):
    """`alpha` until `t_max`, then 1. After a warm-up, or with `t_max` left alone, it stays at `alpha`."""

    alpha: NonNegative = 1.0
    t_max: Time | str = "1dur"

    def peak(self) -> float:
        return self.alpha

    def curve(self, timeline: Timeline, warmup: int) -> Curve:
        if warmup or Time.parse(self.t_max) == Time(1, "dur"):
            return lambda step: jnp.full_like(step, self.alpha, jnp.float32)
        end = _steps(timeline, "t_max", self.t_max)
        return lambda step: jnp.where(step < end, self.alpha, 1.0)


@dataclass(frozen=True)
class Step(Scheduler):
    """Falls by `gamma` every `step_size`."""

    step_size: Time | str
    gamma: NonNegative = 0.1

    def curve(self, timeline: Timeline, warmup: int) -> Curve:
        size = _period(timeline, "step_size", self.step_size)
        _check_drop(size, timeline, "step_size")
        return lambda step: jnp.float32(self.gamma) ** (step // size)


@dataclass(frozen=True)
class MultiStep(Scheduler):
    """Falls by `gamma` at each milestone. Milestones count from the start, warm-up included."""

    milestones: Sequence[Any]
    gamma: NonNegative = 0.1

    def curve(self, timeline: Timeline, warmup: int) -> Curve:
        milestones = [_steps(timeline, "milestones", time) for time in self.milestones]
        _check_drop(min(milestones, default=0), timeline, "milestones")
        return lambda step: jnp.float32(self.gamma) ** sum(step >= milestone for milestone in milestones)


@dataclass(frozen=True)
class Exponential(Scheduler):
    """Falls smoothly, by `gamma` in each `decay_period`."""

    gamma: NonNegative
    decay_period: Time | str = "1ep"

    def curve(self, timeline: Timeline, warmup: int) -> Curve:
        period = _period(timeline, "decay_period", self.decay_period)
        return lambda step: self.gamma ** ((step - warmup) / period)


@dataclass(frozen=True)
class Linear(Scheduler):
    """A straight line from `alpha_i` to `alpha_f`."""

    alpha_i: NonNegative = 1.0
    alpha_f: NonNegative = 0.0
    t_max: Time | str = "1dur"

    def peak(self) -> float:
        return self.alpha_i

    def curve(self, timeline: Timeline, warmup: int) -> Curve:
        fraction = _fraction(timeline, self.t_max, warmup)
        return lambda step: self.alpha_i + fraction(step) * (self.alpha_f - self.alpha_i)


@dataclass(frozen=True)
class CosineDecay(Scheduler):
    """Half a cosine from 1 to `alpha_f`."""

    t_max: Time | str = "1dur"
    alpha_f: NonNegative = 0.0

    def curve(self, timeline: Timeline, warmup: int) -> Curve:
        fraction = _fraction(timeline, self.t_max, warmup)
        return lambda step: _cosine(fraction(step), self.alpha_f)


@dataclass(frozen=True)
class CosineWarmRestart(Scheduler):
    """Cosine cycles: the first lasts `t_0`, and each next one `t_mult` times as long."""

    t_0: Time | str = "1dur"
    t_mult: Annotated[float, Range(1)] = 1.0
    alpha_f: NonNegative = 0.0

    def curve(self, timeline: Timeline, warmup: int) -> Curve:
        starts, lengths = [warmup], [_period(timeline, "t_0", self.t_0)]
        while starts[-1] + lengths[-1] + (length := int(self.t_mult * lengths[-1])) < 2**31:
            if length == lengths[-1]:
                break  # the last cycle repeats
            starts.append(starts[-1] + lengths[-1])
            lengths.append(length)

        def curve(step: jax.Array) -> jax.Array:
            cycle = jnp.searchsorted(jnp.array(starts), step, side="right", method="compare_all") - 1
            start, length = jnp.array(starts)[cycle], jnp.array(lengths)[cycle]
            return _cosine((step - start) % length / length, self.alpha_f)

        return curve


@dataclass(frozen=True)
class Polynomial(Scheduler):
    """From 1 to `alpha_f`, as the time left to the given `power`."""

    power: NonNegative = 2.0
    t_max: Time | str = "1dur"
    alpha_f: NonNegative = 0.0

    def curve(self, timeline: Timeline, warmup: int) -> Curve:
        fraction = _fraction(timeline, self.t_max, warmup)
        return lambda step: self.alpha_f + (1 - self.alpha_f) * (1 - fraction(step)) ** self.power


@dataclass(frozen=True)
class Warmup(Scheduler):
    """From `warmup_factor` to 1, to list beside another scheduler."""

    warmup_iters: Time | str = "5ba"
    warmup_factor: NonNegative = 1 / 3
    warmup_method: Literal["linear", "constant"] = "linear"

    def curve(self, timeline: Timeline, warmup: int) -> Curve:
        with at("warmup_iters"):
            end = (timeline.scaled_steps if self.scale_warmup else timeline.steps)(self.warmup_iters)
        check_warmup(end, timeline, "warmup_iters")
        slope = (1 - self.warmup_factor) / max(end, 1) if self.warmup_method == "linear" else 0
        return lambda step: jnp.where(step < end, self.warmup_factor + slope * step, 1.0)


_DECAYS: dict[str, Curve] = {
    "linear": lambda fraction: 1 - fraction,
    "cosine": lambda fraction: _cosine(fraction, 0.0),
    "sqrt": lambda fraction: 1 - jnp.sqrt(fraction),
}


@dataclass(frozen=True)
class WarmupStableDecay(Scheduler):
    """Stays at 1 after the warm-up, and falls to `alpha_f` over the run's last `t_decay`."""

    t_decay: Time | str = "0.2dur"
    alpha_f: NonNegative = 0.0
    decay_shape: Literal["linear", "cosine", "sqrt"] = "linear"

    def curve(self, timeline: Timeline, warmup: int) -> Curve:
        length, total = _steps(timeline.steady, "t_decay", self.t_decay, positive=True), timeline.total_steps
        problem = f"takes {length} steps and the warm-up {warmup}, but the run has {total}. Shorten one of them."
        require(warmup + length <= total, "t_decay", problem)
        start, left = total - length, _DECAYS[self.decay_shape]
        return lambda step: self.alpha_f + (1 - self.alpha_f) * left(jnp.clip((step - start) / length, 0, 1))
