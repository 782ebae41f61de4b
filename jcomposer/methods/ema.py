"""EMA: evaluating with an exponential moving average of the weights."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ..core.arguments import BelowOne, TracedShare, are_alike, checked, countable
from ..core.model.job import Job
from ..core.model.variables import Variables, copy_of
from ..core.step.method import Context, Method, Stage
from ..core.step.state import TrainState
from ..core.timeline.timeline import Timeline
from ..utils.errors import at, require, warn
from ..utils.time import Time

__all__ = ["EMA", "compute_ema"]

_RAMP = 20  # the default half-life is at most the steps averaged so far, over this (as in StyleGAN2-ADA)


@checked
def compute_ema(weights: Any, average: Any, smoothing: TracedShare = 0.99) -> Any:
    """`average`, moved `1 - smoothing` of the way to `weights`. Both are pytrees of one structure.

    The result is in float32 at least, since a 16-bit average stops moving. Integers are copied.
    """
    problem = "must have the structure of the weights. Start it as a copy of them."
    require(are_alike(weights, average), "average", problem)

    def move(weight: jax.Array, old: jax.Array) -> jax.Array:
        if not jnp.issubdtype(weight.dtype, jnp.inexact):
            return weight
        weight = widened(weight)
        return weight + smoothing * (old - weight)  # exact for a weight that never changes

    return jax.tree.map(move, weights, average)


def widened(x: jax.Array) -> jax.Array:
    """`x` in the type that its average is kept in."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32)) if jnp.issubdtype(x.dtype, jnp.inexact) else x


@dataclass(frozen=True)
class EMA(Method):
    """Keeps a moving average of the weights, which evaluation and export use."""

    half_life: Time | str | None = None  # 1000ba, after a ramp, unless smoothing is given
    smoothing: BelowOne | None = None
    ema_start: Time | str = "0.0dur"
    update_interval: Time | str | None = None

    stage = Stage.AVERAGE

    def __post_init__(self) -> None:
        require(None in (self.half_life, self.smoothing), "smoothing", "and half_life set the same thing. Give one.")

    def plan(self, timeline: Timeline) -> tuple[int, int, float]:
        """The step at which the average starts, the steps between its updates, and its smoothing."""
        half_life = Time.parse(self.half_life or "1000ba")
        with at("update_interval"):
            interval = countable(timeline.period(self.update_interval or ("1ep" if half_life.unit == "ep" else "1ba")))
        with at("half_life"):
            halving = timeline.period(half_life)
        with at("ema_start"):
            start = countable(timeline.steps_to_reach(self.ema_start))
        require(interval, "update_interval", "must be at least one step.")
        require(halving, "half_life", "must be at least one step.")
        smoothing = 2 ** (-interval / halving) if self.smoothing is None else self.smoothing
        return timeline.first_end(start, of_epoch=half_life.unit == "ep"), interval, smoothing

    def check(self, job: Job) -> None:
        start, interval, _ = self.plan(job.timeline)
        if (total := job.timeline.planned_steps) is None:
            return
        if start >= total:
            warn(f"ema would start at step {start} of {total}, and so average nothing. Try ema_start: 0.5dur.")
        elif total // interval == start // interval:
            warn(f"ema would never update in this run of {total} steps. Try update_interval: 1ba.")
        else:
            self._warn_if_stale(job.timeline, total)

    def init(self, variables: Variables) -> Variables:
        return jax.tree.map(widened, variables)

    def update(self, context: Context, state: TrainState) -> TrainState:
        start, interval, smoothing = self.plan(context.job.timeline)

        def moved() -> Variables:  # up to its start, the average simply follows the weights
            kept = jnp.asarray(smoothing)
            if self._is_ramped:
                kept = jnp.minimum(kept, 2 ** (-_RAMP * float(interval) / jnp.maximum(state.step - start, 1)))
            return compute_ema(state.variables, context.state, jnp.where(state.step > start, kept, 0.0))

        if interval == 1:
            return self.with_state(state, moved())
        due = (state.step <= start) | (state.step % interval == 0)
        return self.with_state(state, jax.lax.cond(due, moved, lambda: context.state))

    def finish(self, state: TrainState, job: Job) -> TrainState:
        """An average that was never updated gives way to the trained weights."""
        (start, interval, _), step = self.plan(job.timeline), int(jax.device_get(state.step))
        if step > start and step // interval == start // interval:
            return self.with_state(state, copy_of(self.init(job.skeleton.changing(state.variables))))
        if step > start and step != job.timeline.planned_steps:
            self._warn_if_stale(job.timeline, step)
        return state

    def eval_variables(self, variables: Variables, state: TrainState) -> Variables:
        average = state.methods[self.name]
        return jax.tree.map(
            lambda own, like: own if own.dtype == like.dtype else own.astype(like.dtype), average, variables
        )

    @property
    def _is_ramped(self) -> bool:
        return self.half_life is None and self.smoothing is None

    def _warn_if_stale(self, timeline: Timeline, total: int) -> None:
        start, interval, smoothing = self.plan(timeline)
        if not self._is_ramped and (stale := smoothing ** (total // interval - start // interval)) > 0.05:
            warn(
                f"After this run's {total} steps, ema's average will still be {stale:.0%} the weights of "
                f"step {start}. Try half_life: {max(1, (total - start) // _RAMP)}ba."
            )
