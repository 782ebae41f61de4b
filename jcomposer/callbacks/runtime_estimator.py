"""How long the run still has to go."""

import math
from dataclasses import dataclass

import jax

from ..utils.errors import require, require_choice
from ..utils.time import Time
from .callback import Callback
from .run import Run
from .speed_monitor import SECONDS, TimeUnit, working_time

__all__ = ["RuntimeEstimator"]


@dataclass
class _Evaluations:
    """One evaluator's, since the run started or resumed."""

    first_step: int
    last_step: int = 0
    count: int = 0
    seconds: float = 0.0

    def seconds_left(self, end: float) -> float:
        """They are taken to keep their spacing. One alone is spaced from the start, and the last comes at the end."""
        spacing = (self.last_step - self.first_step) / (self.count - 1) if self.count > 1 else self.last_step
        return math.ceil((end - self.last_step) / (spacing or end)) * self.seconds / self.count


class RuntimeEstimator(Callback):
    """Logs `time/remaining_estimate`: the steps and evaluations that are left, at their mean times without compiles.

    Args:
        skip_batches: How many first steps to leave out of the mean.
    """

    steers = False

    def __init__(self, skip_batches: int = 1, time_unit: TimeUnit = "hours") -> None:
        require(skip_batches >= 0, "skip_batches", "must be 0 or more.")
        require_choice(time_unit, "time_unit", SECONDS)
        self._skip, self._unit = skip_batches, SECONDS[time_unit]

    def after_load(self, run: Run) -> None:
        self._first, self._began = run.step + self._skip, working_time(run)
        self._evaluations: dict[str | None, _Evaluations] = {}

    fit_start = after_load

    def batch_end(self, run: Run) -> None:
        if run.step == self._first:
            jax.block_until_ready(run.state.step)
            self._began = working_time(run)
        elif run.step > self._first and run.has_logged and (end := _last_step(run)):
            training = (working_time(run) - self._began) / (run.step - self._first) * (end - run.step)
            evaluating = sum(each.seconds_left(end) for each in self._evaluations.values()) if end > run.step else 0
            run.log({"time/remaining_estimate": max(training + evaluating, 0) / self._unit})

    def eval_start(self, run: Run) -> None:
        self._evaluated = run.spent["evaluating"]

    def eval_end(self, run: Run) -> None:
        own = self._evaluations.setdefault(run.evaluator, _Evaluations(run.step))
        own.last_step, own.count = run.step, own.count + 1
        own.seconds += run.spent["evaluating"] - self._evaluated


def _last_step(run: Run) -> float | None:
    """Where tokens or a stream's epochs end the run, it follows from the steps that they have taken so far."""
    clock, timeline = run.clock, run.timeline
    if timeline.last_token and clock.token:
        return run.step * timeline.last_token / clock.token
    if run.last_step or not clock.epoch:
        return run.last_step
    return (run.step - clock.batch_in_epoch) / clock.epoch * Time.parse(timeline.max_duration or 0).value
