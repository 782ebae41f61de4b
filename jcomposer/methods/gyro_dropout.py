"""Gyro dropout: masks from a fixed pool, a few at a time (Lee et al., "Gyro Dropout")."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.arguments import BelowOne, PositiveInt, checked
from ..core.model.job import Job
from ..core.model.variables import StepCounter
from ..core.random import named_key
from ..core.step.method import Method, Stage
from ..layers.surgery import replace_layers, returns_copy
from ..utils.errors import warn

__all__ = ["GyroDropout", "GyroDropoutLayer", "apply_gyro_dropout", "drop_by_masks", "gyro_masks"]


def gyro_masks(
    features: int, step: Any, total_steps: int, p: float = 0.5, sigma: int = 256, tau: int = 16, *, key: jax.Array
) -> jax.Array:
    """The `tau` masks in use at `step`, out of the `sigma` that `key` stands for. Pass the same key all run."""
    period = total_steps // sigma * tau or max(1, total_steps * tau // sigma)
    pool, draws = jax.random.split(key)
    picks = jax.random.randint(jax.random.fold_in(draws, step // period), (tau,), 0, sigma)
    return jax.vmap(lambda pick: jax.random.bernoulli(jax.random.fold_in(pool, pick), 1 - p, (features,)))(picks)


def drop_by_masks(x: jax.Array, masks: jax.Array, p: float = 0.5) -> jax.Array:
    """Dropout over the last axis, in which each of `masks` serves one run of consecutive rows."""
    rows = len(x) if x.ndim > 1 else 1
    kept = masks[jnp.arange(rows) * len(masks) // rows]
    return jnp.where(jnp.expand_dims(kept, range(1, x.ndim - 1)), x / (1 - p), 0).reshape(x.shape)


class GyroDropoutLayer(nnx.Dropout):
    """Dropout by `gyro_masks`. All that it saves is their key."""

    def __init__(self, total_steps: int, p: float = 0.5, sigma: int = 256, tau: int = 16, *, key: jax.Array) -> None:
        super().__init__(p)
        self.total_steps, self.sigma, self.tau = total_steps, sigma, tau
        self.pool_key = nnx.Variable(jax.random.key_data(key))  # as integers: generators are not saved
        self.step = StepCounter(jnp.int32(0))

    def __call__(self, inputs: Any, *, deterministic: bool | None = None, rngs: Any = None) -> jax.Array:
        if self.deterministic if deterministic is None else deterministic:
            return inputs
        key = jax.random.wrap_key_data(self.pool_key[...])
        masks = gyro_masks(inputs.shape[-1], self.step[...], self.total_steps, self.rate, self.sigma, self.tau, key=key)
        self.step[...] += 1  # for a hand-written loop, where nothing else sets it
        return drop_by_masks(inputs, masks, self.rate)


@returns_copy
@checked
def apply_gyro_dropout(
    model: nnx.Module,
    iters_per_epoch: int,
    max_epoch: int,
    p: BelowOne = 0.5,
    sigma: PositiveInt = 256,
    tau: PositiveInt = 16,
    *,
    key: jax.Array | None = None,
) -> nnx.Module:
    """A copy of `model` with a `GyroDropoutLayer` for each `nnx.Dropout`. `key` fixes the pools."""
    root = jax.random.key(0) if key is None else key

    def pooled(path: str, layer: Any) -> nnx.Module | None:
        if not isinstance(layer, nnx.Dropout) or layer.broadcast_dims:  # that drops whole branches or channels
            return None
        gyro = GyroDropoutLayer(iters_per_epoch * max_epoch, p, sigma, tau, key=named_key(root, path))
        gyro.deterministic = layer.deterministic
        return gyro

    return replace_layers(model, pooled, looking_for="an nnx.Dropout", skip=GyroDropoutLayer)


@dataclass(frozen=True)
class GyroDropout(Method):
    """Trains a fixed pool of subnetworks, in place of a new one for each example."""

    p: BelowOne = 0.5
    sigma: PositiveInt = 256
    tau: PositiveInt = 16

    stage = Stage.REWRITE + 60
    by_hand = "jcomposer.functional.gyro_masks and drop_by_masks for each Dropout"

    def rewrite(self, model: nnx.Module, key: jax.Array, job: Job) -> nnx.Module:
        return apply_gyro_dropout(model, job.timeline.total_steps, 1, self.p, self.sigma, self.tau, key=key)

    def check(self, job: Job) -> None:
        if not self.p:
            warn("gyro_dropout at p: 0 only turns the model's dropout off. Try 0.5.")
