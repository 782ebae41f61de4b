"""A list of schedulers as Composer 0.2 and 0.3 ran it: each on a clock of its own, and all behind one warm-up."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp

from ..core.timeline.timeline import Timeline
from ..utils.components import Component, Registry
from ..utils.errors import at, require
from ..utils.validation import validate
from . import schedules
from .schedules import Curve, Scheduler

__all__ = ["PARTS", "Composed"]

_Interval = Literal["epoch", "epochs", "batch", "batches", "step", "steps"]
_Time = int | str  # a number of ticks; or 12ep, 90ba, 12ep32ba or 0.1dur


@dataclass(frozen=True)
class _Clock:
    """It ticks once in `period` steps."""

    timeline: Timeline
    period: int

    @property
    def ratio(self) -> float:
        return self.timeline.scale_schedule_ratio

    def ticks(self, key: str, time: _Time, *, scaled: bool = True) -> int:
        with at(key):
            count = time if isinstance(time, int) else self._count(time.strip().lower())
        require(count >= 0, key, "must be 0 or more.")
        return int(count * self.ratio) if scaled and not _is_fraction(time) else count

    def span(self, key: str, ticks: int) -> str:
        """For a scheduler that is given ticks as its steps."""
        require(ticks > 0, key, f"is less than one {'batch' if self.period == 1 else 'epoch'}. Make it longer.")
        return f"{ticks}ba"

    def _count(self, time: str) -> int:
        if not time or not (parts := re.fullmatch(r"(?:([0-9]{1,9})ep)?(?:([0-9]{1,9})ba)?", time)):
            return self.timeline.steps(time) // self.period
        epochs, batches = map(int, parts.groups("0"))
        if self.period == 1 and not epochs:
            return batches
        plan = self.timeline.batches  # in a time, an epoch had only its full batches
        epoch = max(plan.examples // plan.size, 1) if plan and plan.examples else self.timeline.period("1ep")
        return epochs * epoch + batches if self.period == 1 else epochs + batches // epoch


def _is_fraction(time: _Time) -> bool:
    return str(time).strip().lower().endswith("dur")


def _constant() -> Scheduler:
    return schedules.Constant()


def _step(clock: _Clock, step_size: _Time, gamma: float = 0.1) -> Scheduler:
    return schedules.Step(clock.span("step_size", clock.ticks("step_size", step_size)), gamma)


def _multistep(clock: _Clock, milestones: Sequence[_Time], gamma: float = 0.1) -> Scheduler:
    return schedules.MultiStep([f"{clock.ticks('milestones', time)}ba" for time in milestones], gamma)


def _exponential(clock: _Clock, gamma: float) -> Scheduler:
    require(gamma > 0, "gamma", "must be above 0.")
    return schedules.Exponential(gamma ** (1 / clock.ratio), "1ba")


def _cosine_decay(clock: _Clock, T_max: _Time, alpha_f: float = 0.0) -> Scheduler:
    ticks = clock.ticks("T_max", T_max, scaled=False)
    if clock.ratio != 1 and not _is_fraction(T_max):  # it takes up the whole change, since the warm-up takes none
        run = clock.timeline.steps(clock.timeline.max_duration or 0) // clock.period
        ticks = int(run * clock.ratio - (run - ticks))
    return schedules.CosineDecay(clock.span("T_max", ticks), alpha_f)


def _cosine_warmrestart(clock: _Clock, T_0: _Time, T_mult: int = 1, alpha_f: float = 0.0) -> Scheduler:
    return schedules.CosineWarmRestart(clock.span("T_0", clock.ticks("T_0", T_0)), T_mult, alpha_f)


def _linear_decay(
    clock: _Clock, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: _Time = "5ba"
) -> Scheduler:
    length = clock.span("total_iters", clock.ticks("total_iters", total_iters))
    return schedules.Linear(start_factor, end_factor, length)


def _polynomial(clock: _Clock, T_max: _Time, power: float, alpha_f: float = 0.0) -> Scheduler:
    return schedules.Polynomial(power, clock.span("T_max", clock.ticks("T_max", T_max)), alpha_f)


def _warmup(
    clock: _Clock,
    warmup_iters: _Time = "5ba",
    warmup_factor: float = 1 / 3,
    warmup_method: Literal["linear", "constant"] = "linear",
) -> Scheduler:
    return schedules.Warmup(
        f"{clock.ticks('warmup_iters', warmup_iters, scaled=False)}ba", warmup_factor, warmup_method
    )


_DECAYS = (_constant, _step, _multistep, _exponential, _cosine_decay, _cosine_warmrestart, _linear_decay, _polynomial)
PARTS = Registry("scheduler", {part.__name__.lstrip("_"): part for part in (*_DECAYS, _warmup)})


@dataclass(frozen=True)
class Composed(Scheduler):
    """A scheduler list of Composer 0.2 or 0.3, with the meaning that it had there.

    Attributes:
        parts: Its entries. Each steps once in its `interval`, an epoch unless it says `batch`.
        paused: The names of those whose clock starts when the warm-up ends.
    """

    parts: Sequence[Mapping[str, Mapping[str, Any]]]
    paused: Sequence[str] = ("cosine_decay", "exponential", "linear_decay")

    def __post_init__(self) -> None:
        names = [part.name for part, _ in self._parsed()]
        require(names.count("warmup") <= 1, "warmup", "is listed twice. Keep one.")

    def curve(self, timeline: Timeline, warmup: int) -> Curve:
        problem = "need epochs of equal length, and batch_size_warmup varies it. Use a scheduler with t_warmup."
        require(not timeline.is_uneven("1ep"), "parts", problem)
        planned = [(part.name, *_plan(part, interval, timeline)) for part, interval in self._parsed()]
        rise, pace = next(((part, period) for name, part, period in planned if name == "warmup"), (None, 1))
        end = pace * Timeline().steps(rise.warmup_iters) if rise else 0
        schedules.check_warmup(end, timeline, "warmup_iters")

        def after_warmup(name: str, part: Scheduler, period: int) -> Curve:
            curve = part.plan(Timeline())
            if not end:
                return lambda step: curve(step // period)
            past = (end - (period > pace)) // period  # its ticks so far: a batch ends just before its epoch does
            delay = past if name in self.paused else 0
            # A linear warm-up overwrote the drops that fell inside it.
            erases = name in ("step", "multistep") and rise and rise.warmup_method == "linear"

            def decay(step: jax.Array) -> jax.Array:
                factor = curve(step // period - delay) / (curve(jnp.asarray(past)) if erases else 1)
                return jnp.where(step // period > past, factor, 1.0)

            return decay

        curves = [after_warmup(*each) for each in planned if each[0] != "warmup"]
        rising = (rise or schedules.Constant()).plan(Timeline())
        return lambda step: math.prod((curve(step) for curve in curves), start=rising(step // pace))

    def _parsed(self) -> list[tuple[Component, str]]:
        parsed = []
        for name, args in (pair for part in self.parts for pair in part.items()):
            with at(name, "interval"):
                interval = validate(_Interval, args.get("interval", "epoch"))
            parsed.append((PARTS.parse({name: {key: args[key] for key in args if key != "interval"}}), interval))
        return parsed


def _plan(part: Component, interval: str, timeline: Timeline) -> tuple[Any, int]:
    """The scheduler over ticks, and the steps of a tick."""
    period = timeline.period("1ep") if interval.startswith("epoch") else 1
    scheduler = part.given(clock=_Clock(timeline, period)).build()
    # Composer rounded such a warm-up down to no epochs, and then never left its first rate.
    if isinstance(scheduler, schedules.Warmup) and scheduler.warmup_iters == "0ba" and period > 1:
        return _plan(part, "batch", timeline)
    return scheduler, period
