"""The few update rules in which PyTorch differs from Optax, and the schedule around any optimizer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..core.step.hyperparameters import tunable
from ..core.step.update import taking_any_extras

__all__ = ["damped_trace", "scale_by_amsgrad", "scale_by_radam", "scheduled", "with_tunable_numbers"]


class ScheduledState(NamedTuple):
    updates: jax.Array
    learning_rate: jax.Array | None  # what the last update multiplied, where it is known
    lr_multiplier: jax.Array  # what the last update used
    inner: optax.OptState


class Scheduled(optax.GradientTransformationExtraArgs):
    """What `scheduled` returns. It remembers its parts, for a method that changes the schedule."""

    inner: optax.GradientTransformation
    schedule: optax.Schedule
    learning_rate: float | None

    def rescheduled(self, schedule: optax.Schedule) -> "Scheduled":
        return scheduled(self.inner, schedule, self.learning_rate)


def scheduled(inner: optax.GradientTransformation, schedule: optax.Schedule, learning_rate: float | None) -> Scheduled:
    """Multiplies `inner`'s updates by `schedule`.

    Pass `step=` to `update` to follow a clock that also advances on skipped updates.
    """
    inner = taking_any_extras(inner)

    def init(params: optax.Params) -> ScheduledState:
        rate = None if learning_rate is None else jnp.float32(0)
        return ScheduledState(jnp.int32(0), rate, jnp.float32(1), inner.init(params))

    def update(
        grads: optax.Updates, state: ScheduledState, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, ScheduledState]:
        with tunable():
            multiplier = jnp.asarray(schedule(extra.get("step", state.updates)), jnp.float32)
            rate = None if learning_rate is None else learning_rate * jnp.ones_like(multiplier)
        updates, inner_state = inner.update(grads, state.inner, params, **extra)
        updates = jax.tree.map(lambda update: (multiplier * update).astype(update.dtype), updates)
        return updates, ScheduledState(state.updates + 1, rate, multiplier, inner_state)

    result = Scheduled(init, update)
    result.inner, result.schedule, result.learning_rate = inner, schedule, learning_rate
    return result


def with_tunable_numbers(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.GradientTransformation(inner.init, tunable()(inner.update))


class DampedTraceState(NamedTuple):
    started: jax.Array
    trace: optax.Updates


def damped_trace(momentum: float, dampening: float) -> optax.GradientTransformation:
    """Momentum that damps every gradient but the first."""

    def update(grads: optax.Updates, state: DampedTraceState, params: Any = None) -> tuple[Any, DampedTraceState]:
        share = jnp.where(state.started, 1 - dampening, 1.0)
        trace = jax.tree.map(lambda old, grad: momentum * old + share * grad, state.trace, grads)
        return trace, DampedTraceState(jnp.bool(True), trace)

    return optax.GradientTransformation(
        lambda params: DampedTraceState(jnp.bool(False), optax.tree.zeros_like(params)), update
    )


def scale_by_amsgrad(b1: float, b2: float, eps: float) -> optax.GradientTransformation:
    """Takes the maximum of the second moment before its bias correction; Optax takes it after."""

    def update(grads: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, Any]:
        count, mu, nu = _moments(grads, state, b1, b2)
        nu_max = jax.tree.map(jnp.maximum, state.nu_max, nu)
        updates = jax.tree.map(
            lambda m, v: m / _correction(b1, count) / (jnp.sqrt(v / _correction(b2, count)) + eps), mu, nu_max
        )
        return updates, optax.ScaleByAmsgradState(count, mu, nu, nu_max)

    return optax.GradientTransformation(optax.scale_by_amsgrad().init, update)


def scale_by_radam(b1: float, b2: float, eps: float) -> optax.GradientTransformation:
    """Adds `eps` to the root of the second moment before its bias correction; Optax adds it after."""
    rho_max = 2 / (1 - b2) - 1

    def update(grads: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, Any]:
        count, mu, nu = _moments(grads, state, b1, b2)
        correction = _correction(b2, count)
        rho = rho_max - 2 * count * (1 - correction) / correction
        variance = (rho - 4) * (rho - 2) * rho_max / ((rho_max - 4) * (rho_max - 2) * rho)
        rectifier = jnp.sqrt(jnp.maximum(variance, 0) * correction)
        updates = jax.tree.map(
            lambda m, v: m / _correction(b1, count) * jnp.where(rho >= 5, rectifier / (jnp.sqrt(v) + eps), 1),
            mu,
            nu,
        )
        return updates, optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


def _moments(grads: optax.Updates, state: Any, b1: float, b2: float) -> tuple[jax.Array, Any, Any]:
    mu = optax.tree.update_moment(grads, state.mu, b1, 1)
    nu = optax.tree.update_moment(grads, state.nu, b2, 2)
    return optax.safe_increment(state.count), mu, nu


def _correction(beta: float, count: jax.Array) -> jax.Array:
    """1 - beta ** count, without the cancellation that costs float32 half its digits."""
    return -jnp.expm1(count * jnp.log1p(beta - 1))
