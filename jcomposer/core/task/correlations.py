"""Metrics of agreement over a whole pass, which no mean of batches gives."""

import copy
import math
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np

from ...utils.errors import JComposerError, require_choice
from .losses import is_counted
from .metrics import Metric, classes_of, has_nan

__all__ = ["AUROC", "F1", "Average", "MatthewsCorrelation", "Precision", "Recall", "SpearmanCorrelation"]

Average = Literal["binary", "macro", "micro", "weighted"]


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


class _ClassScore(_ClassCounts):
    """As scikit-learn's. A class's score is 0 where it would divide by zero.

    Args:
        average: `binary` scores class 1 of two. With None, each class has its own result.
        multi_label: Whether each output is a yes-or-no decision. Otherwise a class that is neither a label nor
            predicted is left out.
    """

    def __init__(self, average: Average | None = "binary", *, multi_label: bool = False) -> None:
        require_choice(average or "macro", "average", get_args(Average))
        self.average, self.multi_label, self.names = average, multi_label, dict[int, str]()

    def for_classes(self, names: Mapping[int, str]) -> Self:
        named = copy.copy(self)
        named.names = dict(names)
        return named

    def observe(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, ...]:
        if self.average == "binary" and math.prod(outputs.shape[1:][-1:]) != 2 - self.multi_label:
            kind = type(self).__name__
            problem = f"{kind} is for logits of two classes, and these have the shape {outputs.shape}."
            raise JComposerError(f"{problem} Use macro_{kind.lower()}, or {kind.lower()}_by_class.")
        if not self.multi_label:
            return super().observe(outputs, targets)
        logits, true = (x.reshape(len(x), -1) for x in (outputs, targets > 0.5))
        predicted = jnp.where(jnp.isnan(logits), ~true, logits > 0)
        return jnp.sum(predicted & true, 0), jnp.sum(predicted, 0), jnp.sum(true, 0)

    def compute(self, state: np.ndarray) -> Any:
        if self.average in ("binary", "micro"):
            return float(self._scores(state[:, -1] if self.average == "binary" else state.sum(1)))
        if self.average is None:
            return {self.names.get(number, str(number)): x for number, x in enumerate(self._scores(state).tolist())}
        weights = state[2] if self.average == "weighted" else state.any(0) | self.multi_label
        return float(np.average(self._scores(state), weights=weights)) if weights.any() else 0.0

    def _scores(self, counts: np.ndarray) -> np.ndarray:
        right, predicted, true = counts
        return right / np.maximum(self._divisor(predicted, true), 0.5)

    def _divisor(self, predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class Precision(_ClassScore):
    """The share of a class's predictions that are right."""

    def _divisor(self, predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
        return predicted


class Recall(_ClassScore):
    """The share of a class's examples that are found."""

    def _divisor(self, predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
        return true


class F1(_ClassScore):
    """The harmonic mean of precision and recall."""

    def _divisor(self, predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
        return (predicted + true) / 2


class AUROC(Metric):
    """The area under the ROC curve of each class against the rest, averaged over the classes that it is defined for.

    Args:
        multi_label: Whether each output is a yes-or-no decision, and no softmax is taken.
    """

    def __init__(self, *, multi_label: bool = False) -> None:
        self.multi_label = multi_label

    def observe(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, ...]:
        if self.multi_label:
            logits, true = (x.reshape(len(x), -1) for x in (outputs, targets > 0.5))
            return logits, true, jnp.ones(len(true), bool)
        return outputs, classes_of(targets, outputs)[..., None] == jnp.arange(outputs.shape[-1]), is_counted(targets)

    def init(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return []

    def update(self, state: list[tuple[np.ndarray, np.ndarray]], *observed: Any) -> Any:
        logits, true, counted = map(np.asarray, observed)
        state.append((logits[counted], true[counted]))
        return state

    def compute(self, state: list[tuple[np.ndarray, np.ndarray]]) -> float:
        scores, true = map(np.concatenate, zip(*state, strict=True))
        if np.isnan(scores).any():
            return math.nan
        if not self.multi_label:  # in float32, sure predictions would tie
            scores = scores.astype(np.float64) - scores.max(1, keepdims=True)
            scores -= np.logaddexp.reduce(scores, axis=1, keepdims=True)
        areas = [
            0.5 + _centred_ranks(own)[is_true].mean() / np.count_nonzero(~is_true)
            for own, is_true in zip(scores.T, true.T, strict=True)
            if is_true.any() and not is_true.all()
        ]
        return float(np.mean(areas)) if areas else math.nan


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
