"""Metrics of agreement over a whole pass, which no mean of batches gives."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...utils.errors import JComposerError
from .losses import is_counted
from .metrics import Metric, classes_of, has_nan

__all__ = ["F1", "MatthewsCorrelation", "SpearmanCorrelation"]


class _ClassCounts(Metric):
    """For each class: how often it is rightly predicted, predicted, and the label. Ignored labels do not count."""

    def observe(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, ...]:
        classes = jnp.arange(outputs.shape[-1])
        labels = classes_of(targets, outputs)
        counted = is_counted(targets).reshape(-1, 1)
        best = jnp.where(has_nan(outputs), (labels + 1) % len(classes), outputs.argmax(-1))  # NaN is a wrong class
        predicted, true = ((x.reshape(-1, 1) == classes) & counted for x in (best, labels))
        return jnp.sum(predicted & true, 0), jnp.sum(predicted, 0), jnp.sum(true, 0)

    def init(self) -> np.ndarray:
        return np.zeros((3, 1), np.int64)

    def update(self, state: np.ndarray, *observed: Any) -> np.ndarray:
        return state + np.stack(observed)


class MatthewsCorrelation(_ClassCounts):
    """Between predicted and true classes, of which there may be any number. It is 0 where either never varies."""

    def compute(self, state: np.ndarray) -> float:
        right, predicted, true = state.astype(np.float64)
        count = true.sum()
        spread = (count**2 - predicted @ predicted) * (count**2 - true @ true)
        return float(right.sum() * count - predicted @ true) / math.sqrt(spread) if spread else 0.0


class F1(_ClassCounts):
    """The harmonic mean of precision and recall for class 1 of two."""

    def observe(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, ...]:
        if outputs.shape[-1] != 2:
            raise JComposerError(f"F1 is for logits of two classes, and these have the shape {outputs.shape}.")
        return super().observe(outputs, targets)

    def compute(self, state: np.ndarray) -> float:
        right, predicted, true = state[:, -1]
        return float(2 * right / (predicted + true)) if right else 0.0


class SpearmanCorrelation(Metric):
    """Between the ranks of outputs and targets, where ties share their mean rank. It is 0 where either never varies."""

    def observe(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not outputs.size == targets.size == len(targets):
            raise JComposerError(
                f"Spearman's correlation takes one number per example, not {outputs.shape} and {targets.shape}."
            )
        return outputs.ravel(), targets.ravel()

    def init(self) -> list[np.ndarray]:
        return []

    def update(self, state: list[np.ndarray], *observed: Any) -> list[np.ndarray]:
        state.append(np.array(observed, np.float64))
        return state

    def compute(self, state: list[np.ndarray]) -> float:
        if not state:
            return 0.0
        pairs = np.concatenate(state, axis=1)
        if np.isnan(pairs).any():  # which would otherwise rank as the largest number
            return math.nan
        outputs, targets = map(_centred_ranks, pairs)
        spread = (outputs @ outputs) * (targets @ targets)
        return float(outputs @ targets) / math.sqrt(spread) if spread else 0.0


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts + len(values)) / 2)[group]
