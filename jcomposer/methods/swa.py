"""SWA: ending on a plain average of late weights (Izmailov et al. 2018, arXiv:1803.05407)."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..core.arguments import Positive, Steps, checked, countable
from ..core.model.job import Job
from ..core.model.variables import Arrays, Variables, copy_of
from ..core.step.method import Context, Method, Stage
from ..core.step.state import TrainState
from ..core.timeline.timeline import Timeline
from ..utils.errors import ConfigError, at, require, warn
from ..utils.time import Time
from .ema import compute_ema, widened

__all__ = ["SWA", "compute_swa"]

_STEPS_TO_SETTLE = 500  # after these, statistics with Flax's momentum have forgotten the old weights


@checked
def compute_swa(weights: Any, average: Any, count: jax.typing.ArrayLike) -> Any:
    """The plain mean of `weights` and the `count` snapshots whose mean is `average`."""
    return compute_ema(weights, average, count / (count + 1))


class Average(NamedTuple):
    params: Arrays
    snapshots: jax.Array


class Window(NamedTuple):
    """Snapshots are taken after the steps `first`, `first + interval`, ... up to `last`, which adopts their mean."""

    first: int
    interval: int
    last: int


@dataclass(frozen=True)
class SWA(Method):
    """Averages snapshots of the weights late in the run, and goes on from their mean."""

    swa_start: Time | str | float = "0.7dur"
    swa_end: Time | str | float = "0.97dur"
    update_interval: Time | str = "1ep"
    schedule_swa_lr: bool | None = None  # by default, whether swa_lr is given
    anneal_strategy: Literal["linear", "cos"] = "linear"
    anneal_steps: Steps = 10
    swa_lr: Positive | None = None

    stage = Stage.AVERAGE
    conflicts: ClassVar[dict[str, str]] = {
        "ema": "each would decide which weights to evaluate",
        "layer_freezing": "the average would move frozen layers back",
    }
    renamed: ClassVar[dict[str, str]] = {"anneal_epochs": "anneal_steps"}

    def __post_init__(self) -> None:
        for key in ("swa_start", "swa_end"):
            if isinstance(getattr(self, key), float):  # as Composer 0.2 wrote a fraction
                object.__setattr__(self, key, Time(getattr(self, key), "dur"))
        if self.schedule_swa_lr is None:
            object.__setattr__(self, "schedule_swa_lr", self.swa_lr is not None)
        if not self.schedule_swa_lr and (self.swa_lr, self.anneal_strategy, self.anneal_steps) != (None, "linear", 10):
            warn("swa leaves lr alone, so swa_lr and the anneal settings do nothing. Set schedule_swa_lr: true.")

    def window(self, timeline: Timeline) -> Window:
        with at("update_interval"):
            interval = countable(timeline.period(self.update_interval))
            by_epoch = Time.parse(self.update_interval).unit == "ep"
        require(interval, "update_interval", "must be at least one step.")
        start, end = self._step_of("swa_start", timeline), self._step_of("swa_end", timeline)
        is_in_order = start <= end and self.swa_start != self.swa_end
        require(is_in_order, "swa_start", f"must come before swa_end, which is {self.swa_end}.")
        first = timeline.first_end(countable(start, "swa_start"), of_epoch=by_epoch)
        last = timeline.first_end(min(end, timeline.total_steps), of_epoch=by_epoch)
        return Window(countable(first, "swa_start"), interval, min(last, timeline.total_steps))

    def _step_of(self, key: str, timeline: Timeline) -> int:
        with at(key):
            return timeline.steps_to_reach(getattr(self, key))

    def check(self, job: Job) -> None:
        first, interval, last = self.window(job.timeline)
        if first + interval > last:
            start = min(self._step_of("swa_start", job.timeline), int(0.7 * last))
            warn(
                f"swa would take under two snapshots in this run of {job.timeline.total_steps} steps, and so "
                f"average nothing. Try swa_start: {start}ba and update_interval: {max(1, (last - start) // 10)}ba."
            )

    def optimizer(self, optimizer: optax.GradientTransformation, job: Job) -> optax.GradientTransformation:
        """Anneals the rate from where the schedule had it to `swa_lr`, a little at each snapshot."""
        if not self.schedule_swa_lr:
            return optimizer
        first, interval, _ = self.window(job.timeline)
        schedule, initial = getattr(optimizer, "schedule", None), getattr(optimizer, "learning_rate", None)
        if schedule is None or not initial:
            raise ConfigError(
                "cannot set this optimizer's learning rate. Turn it off, or use sgd, adamw or the like.",
                ("schedule_swa_lr",),
            )

        def annealed(step: jax.Array) -> jax.Array:
            done = jnp.minimum(((step - first) // interval + 1) / self.anneal_steps, 1)
            share = done if self.anneal_strategy == "linear" else (1 - jnp.cos(jnp.pi * done)) / 2
            target = schedule(job.timeline.total_steps - 1) if self.swa_lr is None else self.swa_lr / initial
            return jnp.where(step < first, schedule(step), (1 - share) * schedule(first) + share * target)

        return optimizer.rescheduled(annealed)

    def init(self, variables: Variables) -> Average:
        return Average(jax.tree.map(widened, variables.params), jnp.int32(0))

    def update(self, context: Context, state: TrainState) -> TrainState:
        first, interval, last = self.window(context.job.timeline)
        old: Average = context.state
        due = (first <= state.step) & (state.step <= last) & ((state.step - first) % interval == 0)
        average = jax.lax.cond(
            due, lambda: Average(compute_swa(state.params, old.params, old.snapshots), old.snapshots + 1), lambda: old
        )
        adopts = (state.step == last) & (average.snapshots > 1)  # one alone would only undo the steps since
        params = {name: jnp.where(adopts, average.params[name].astype(p.dtype), p) for name, p in state.params.items()}
        context.log("swa/snapshots", average.snapshots)
        return self.with_state(state.replace(params=params), average)

    def finish(self, state: TrainState, job: Job) -> TrainState:
        """A run that ends inside the window adopts the mean so far."""
        average: Average = state.methods[self.name]
        step, snapshots = jax.device_get((state.step, average.snapshots))
        if step >= self.window(job.timeline).last or snapshots < 2:
            return state
        mean = {name: average.params[name].astype(p.dtype) for name, p in state.params.items()}
        return state.replace(params=copy_of(mean))

    def leaves_stale_statistics(self, job: Job) -> bool:
        return job.timeline.total_steps - self.window(job.timeline).last < _STEPS_TO_SETTLE
