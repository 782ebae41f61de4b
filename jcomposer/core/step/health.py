"""Whether a step's update is kept: a bad one changes nothing, and ends the run unless a method excuses it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..model.variables import Arrays
from .state import TrainState

__all__ = ["Diagnosis", "Verdict", "are_finite", "diagnose", "guard", "judge"]


class Verdict(NamedTuple):
    """Three flags on one step. In fp16, gradients that overflow are not finite, and yet not bad."""

    is_finite: jax.Array
    is_bad: jax.Array
    is_excused: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Diagnosis:
    """What was wrong with a step: `code` counts from 1 into `faults`, and is 0 if nothing was."""

    code: jax.Array
    faults: tuple[str, ...] = field(metadata={"static": True})


def judge(state: TrainState, loss: jax.Array, grads: Arrays) -> Verdict:
    is_finite = are_finite([loss, *grads.values()]).all()
    is_bad = ~is_finite
    if state.loss_scale is not None:  # a smaller scale cures an overflow
        is_bad &= ~jnp.isfinite(loss) | (state.loss_scale.scale < 1)
    return Verdict(is_finite, is_bad, jnp.bool_(False))


def diagnose(verdict: Verdict, losses: Arrays, grads: Arrays) -> Diagnosis:
    """Names the first of these that is not finite: a part of the loss, its total, a gradient."""
    keys = sorted((key for key in losses if key.startswith("loss/train/")), key="loss/train/total".__eq__)
    parts = ~are_finite([losses[key] for key in keys])
    parts &= parts[-1]  # one that the total leaves out does no harm
    first = jnp.argmax(jnp.concatenate([parts, ~are_finite(list(grads.values())), jnp.ones(1, bool)]))
    faults = [f"{name} was not finite" for name in [*keys, *(f"the gradient of {name}" for name in grads)]]
    return Diagnosis(jnp.where(verdict.is_bad, first + 1, 0), (*faults, "the gradient's norm spiked"))


def guard(old: TrainState, new: TrainState, verdict: Verdict) -> TrainState:
    """`new` if the step was sound, else `old`. Either way the clock advances."""
    healthy, step = old.diverged_at == 0, old.step + 1
    is_kept = verdict.is_finite & ~verdict.is_bad & healthy
    kept = jax.tree.map(lambda old, new: old if old is new else jnp.where(is_kept, new, old), old, new)
    return kept.replace(
        step=step,
        loss_scale=old.loss_scale and old.loss_scale.adjusted(verdict.is_finite),
        diverged_at=jnp.where(healthy & verdict.is_bad & ~verdict.is_excused, step, old.diverged_at),
    )


def are_finite(arrays: list[jax.Array]) -> jax.Array:
    # A sum is finite only if its terms are, and is the cheapest pass over the gradients.
    # The sums are not added up: XLA would copy that chain into every array's update, and compile in quadratic time.
    return jnp.isfinite(jnp.stack([jnp.sum(x, dtype=jnp.float32) for x in arrays]))
