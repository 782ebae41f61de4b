"""Metrics: what the device observes of each batch is accumulated on the host, in NumPy."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .losses import binary_cross_entropy, cross_entropy, is_counted, squared_error

__all__ = [
    "Accuracy",
    "BinaryAccuracy",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Mean",
    "MeanIoU",
    "MeanSquaredError",
    "Metric",
    "Perplexity",
]


class Metric:
    """`init`, `update` for each batch, then `compute`. The state is any Python value, so it may grow.

    `update` gets the batch's outputs and targets as NumPy arrays, with no padding rows. Override
    `observe` to reduce them on the device first; `update` then gets what that returns.
    """

    def observe(self, outputs: Any, targets: Any) -> tuple[Any, ...]:
        return outputs, targets

    def init(self) -> Any:
        raise NotImplementedError

    def update(self, state: Any, *observed: Any) -> Any:
        raise NotImplementedError

    def compute(self, state: Any) -> float:
        raise NotImplementedError


class Mean(Metric):
    """A weighted mean over the whole pass, whatever the batch sizes. `observe` gives (sum, weight)."""

    def init(self) -> np.ndarray:
        return np.zeros(2, np.float64)

    def update(self, state: np.ndarray, *observed: Any) -> np.ndarray:
        return state + np.array(observed, np.float64)

    def compute(self, state: np.ndarray) -> float:
        total, weight = state
        return float(total / weight) if weight else 0.0


@dataclass(frozen=True)
class Accuracy(Mean):
    """How often the target is among the `top_k` classes. Ignored labels do not count."""

    top_k: int = 1

    def observe(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        counted = is_counted(targets)
        labels = targets.argmax(-1) if targets.shape == outputs.shape else targets
        best = outputs.argmax(-1, keepdims=True) if self.top_k == 1 else jax.lax.top_k(outputs, self.top_k)[1]
        return jnp.sum(jnp.any(best == labels[..., None], axis=-1) & counted), jnp.sum(counted)


class CrossEntropy(Mean):
    def observe(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.sum(cross_entropy(outputs, targets)), jnp.sum(is_counted(targets))


class Perplexity(CrossEntropy):
    def compute(self, state: np.ndarray) -> float:
        nats = super().compute(state)
        return math.inf if nats > 700 else math.exp(nats)


class MeanSquaredError(Mean):
    def observe(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, int]:
        return jnp.sum(squared_error(outputs, targets)), targets.size


class BinaryCrossEntropy(Mean):
    def observe(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, int]:
        return jnp.sum(binary_cross_entropy(outputs, targets)), targets.size


class BinaryAccuracy(Mean):
    """The share of yes-or-no decisions that are right, over all labels."""

    def observe(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, int]:
        return jnp.sum((outputs.reshape(targets.shape) > 0) == (targets > 0.5)), targets.size


class MeanIoU(Metric):
    """Intersection over union in percent, averaged over the classes that occur or are predicted."""

    def observe(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        classes = jnp.arange(outputs.shape[-1])
        labels = targets.argmax(-1) if targets.shape == outputs.shape else targets
        counted = is_counted(targets)[..., None]
        predicted, true = outputs.argmax(-1)[..., None] == classes, labels[..., None] == classes
        pixels = tuple(range(labels.ndim))
        return jnp.sum(predicted & true & counted, pixels), jnp.sum((predicted | true) & counted, pixels)

    def init(self) -> np.ndarray:
        return np.zeros((2, 1), np.int64)

    def update(self, state: np.ndarray, *observed: Any) -> np.ndarray:
        return state + np.stack(observed)

    def compute(self, state: np.ndarray) -> float:
        intersection, union = state[:, state[1] > 0]
        return float(100 * np.mean(intersection / union)) if union.size else 0.0
