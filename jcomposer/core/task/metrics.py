"""Metrics: what the device observes of each batch is accumulated on the host, in NumPy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...utils.errors import JComposerError, require
from .losses import binary_cross_entropy, cross_entropy, is_counted, squared_error

__all__ = [
    "Accuracy",
    "BinaryAccuracy",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Dice",
    "Mean",
    "MeanIoU",
    "MeanSquaredError",
    "Metric",
    "Perplexity",
    "Slices",
    "classes_of",
    "has_nan",
]


class Slices(NamedTuple):
    """The targets of a segmentation batch whose rows are parts of volumes."""

    labels: jax.Array
    volume: jax.Array  # one number a row


def _labels(targets: jax.Array | Slices) -> jax.Array:
    return targets.labels if isinstance(targets, Slices) else targets


def classes_of(targets: jax.Array, logits: jax.Array) -> jax.Array:
    """Indices as they are, and of a distribution its likeliest class. Other shapes would broadcast."""
    if logits.shape[-1] < 2:
        raise JComposerError(f"Outputs of shape {logits.shape} have no classes to choose from. Use BinaryAccuracy.")
    if targets.shape not in (logits.shape, logits.shape[:-1]):
        raise JComposerError(
            f"Logits of shape {logits.shape} need labels of shape {logits.shape[:-1]}, not {targets.shape}."
        )
    return targets.argmax(-1) if targets.shape == logits.shape else targets


def has_nan(logits: jax.Array) -> jax.Array:
    """Which rows predict no class. `argmax` would take their first NaN for the largest."""
    return jnp.isnan(logits).any(-1)


class Metric:
    """`init`, `update` for each batch, then `compute`. The state is any Python value, so it may grow.

    `update` gets the batch's outputs and targets as NumPy arrays, with no padding rows. Override
    `observe` to reduce them on the device first; `update` then gets what that returns.
    """

    def observe(self, outputs: Any, targets: Any) -> tuple[Any, ...]:
        return outputs, targets

    def for_classes(self, names: Mapping[int, str]) -> "Metric":
        """One that knows the names of the model's classes, by their numbers."""
        return self

    def init(self) -> Any:
        raise NotImplementedError

    def update(self, state: Any, *observed: Any) -> Any:
        raise NotImplementedError

    def compute(self, state: Any) -> float | Mapping[str, float]:
        """A number, or several, which are logged as `<name>/<part>`."""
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
    """How often the target is among the `top_k` classes. Ignored labels do not count, and NaN is never right."""

    top_k: int = 1

    def observe(self, outputs: jax.Array, targets: jax.Array | Slices) -> tuple[jax.Array, jax.Array]:
        targets = _labels(targets)
        counted = is_counted(targets)
        labels = classes_of(targets, outputs)
        require(1 <= self.top_k <= outputs.shape[-1], "top_k", f"must lie between 1 and {outputs.shape[-1]} classes.")
        best = outputs.argmax(-1, keepdims=True) if self.top_k == 1 else jax.lax.top_k(outputs, self.top_k)[1]
        return jnp.sum(jnp.any(best == labels[..., None], axis=-1) & ~has_nan(outputs) & counted), jnp.sum(counted)


class CrossEntropy(Mean):
    def observe(self, outputs: jax.Array, targets: jax.Array | Slices) -> tuple[jax.Array, jax.Array]:
        targets = _labels(targets)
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
        outputs = outputs.reshape(targets.shape)
        return jnp.sum((targets > 0.5) & (outputs > 0) | (targets <= 0.5) & (outputs <= 0)), targets.size  # not NaN


def _overlaps(outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """By row and class, how many counted pixels are predicted and labelled so, and how many are either."""
    classes = jnp.arange(outputs.shape[-1])
    labels = classes_of(targets, outputs)
    counted = is_counted(targets)[..., None]
    predicted, true = outputs.argmax(-1)[..., None] == classes, labels[..., None] == classes
    pixels, lost = tuple(range(1, labels.ndim)), has_nan(outputs)[..., None]  # such a pixel is wrong for every class
    return jnp.sum(predicted & true & ~lost & counted, pixels), jnp.sum((predicted | true | lost) & counted, pixels)


class MeanIoU(Metric):
    """Intersection over union in percent, averaged over the classes that occur or are predicted."""

    def observe(self, outputs: jax.Array, targets: jax.Array | Slices) -> tuple[jax.Array, jax.Array]:
        intersection, union = _overlaps(outputs, _labels(targets))
        return intersection.sum(0), union.sum(0)

    def init(self) -> np.ndarray:
        return np.zeros((2, 1), np.int64)

    def update(self, state: np.ndarray, *observed: Any) -> np.ndarray:
        return state + np.stack(observed)

    def compute(self, state: np.ndarray) -> float:
        intersection, union = state[:, state[1] > 0]
        return float(100 * np.mean(intersection / union)) if union.size else 0.0


class Dice(Metric):
    """2 TP / (2 TP + FP + FN) in percent, averaged over the volumes and over all classes but the first.

    A volume's pixels are counted over all its `Slices`, in whichever batches they come. Given plain targets, each
    example is a volume. A class that a volume lacks scores 100 if it is never predicted there, and otherwise 0.
    """

    def observe(self, outputs: jax.Array, targets: jax.Array | Slices) -> tuple[jax.Array, jax.Array | None]:
        counts = jnp.stack(_overlaps(outputs, _labels(targets)), axis=1)[..., 1:]
        return counts, targets.volume if isinstance(targets, Slices) else None

    def init(self) -> dict[int, np.ndarray]:
        return {}

    def update(self, state: dict[int, np.ndarray], *observed: Any) -> dict[int, np.ndarray]:
        counts, volumes = observed
        volumes = range(len(state), len(state) + len(counts)) if volumes is None else volumes.tolist()
        for volume, row in zip(volumes, np.asarray(counts, np.int64), strict=True):
            state[volume] = state.get(volume, 0) + row
        return state

    def compute(self, state: dict[int, np.ndarray]) -> float:
        if not state:
            return 0.0
        intersection, union = np.stack([state[volume] for volume in sorted(state)], axis=1)
        return float(100 * np.mean(np.where(union > 0, 2 * intersection / np.maximum(intersection + union, 1), 1)))
