"""The built-in tasks, apart from those on tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ..core.task import losses
from ..core.task.batch import Batch, find_target
from ..core.task.correlations import AUROC, F1, MatthewsCorrelation, Precision, Recall, SpearmanCorrelation
from ..core.task.entities import EntityF1
from ..core.task.metrics import (
    Accuracy,
    BinaryAccuracy,
    BinaryCrossEntropy,
    CrossEntropy,
    Dice,
    MeanIoU,
    MeanSquaredError,
    Metric,
    Perplexity,
    Slices,
)
from ..core.task.task import Blend, Criterion, Losses, Task, Weighted
from ..utils.errors import ConfigError, JComposerError, require, require_choice

__all__ = [
    "ClassWeights",
    "Classification",
    "Classifying",
    "DiceSegmentation",
    "Metrics",
    "MultiLabel",
    "Regression",
    "Segmentation",
    "SigmoidClassification",
    "check_range",
    "default_metrics",
]

Metrics = Mapping[str, Metric | Callable[..., jax.Array]] | Sequence[str]
ClassWeights = Literal["balanced"] | Sequence[float] | Mapping[str | int, float] | None


def default_metrics(**named: Metric) -> Any:
    return field(default_factory=lambda: dict(named))


def _class_scores(*, multi_label: bool) -> dict[str, Metric]:
    scores: dict[str, Metric] = {"auroc": AUROC(multi_label=multi_label)}
    for name, kind in {"precision": Precision, "recall": Recall, "f1": F1}.items():
        averages: dict[str, Any] = {f"{average}_{name}": average for average in ("macro", "micro", "weighted")}
        averages |= {name: "binary", f"{name}_by_class": None}
        scores |= {key: kind(average, multi_label=multi_label) for key, average in averages.items()}
    return scores


@dataclass(frozen=True, eq=False, kw_only=True)
class _WithNamedMetrics(Task):
    """Its `metrics` may be a list of the names in `named_metrics`."""

    metrics: Metrics = ()  # type: ignore[assignment]

    named_metrics: ClassVar[Mapping[str, Metric]]

    def __post_init__(self) -> None:
        if isinstance(names := self.metrics, list | tuple):
            for name in names:
                require_choice(name, "metrics", self.named_metrics)
            object.__setattr__(self, "metrics", {name: self.named_metrics[name] for name in names})
        super().__post_init__()


@dataclass(frozen=True, eq=False, kw_only=True)
class Classifying(_WithNamedMetrics):
    """A task with classes.

    Attributes:
        class_weights: One for each class. A run also takes `balanced`, or a dict by class name, and lists them.
    """

    class_weights: ClassWeights = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (given := self.class_weights) is not None and not isinstance(given, str):
            weights = np.array(list(given.values() if isinstance(given, Mapping) else given), float)
            require(np.isfinite(weights).all() and (weights >= 0).all(), "class_weights", "must be 0 or more.")
            require(isinstance(given, Mapping) or weights.any(), "class_weights", "needs one that is above 0.")

    def balanced(self, labels: np.ndarray, count: int) -> np.ndarray:
        """Weights for at least `count` classes, under which each of those in the `labels` counts the same."""
        raise NotImplementedError

    def _class_weights(self) -> jax.Array:
        if isinstance(self.class_weights, str | Mapping):
            raise ConfigError("needs the data's classes, which only a run knows. Give a list.", ("class_weights",))
        return jnp.asarray(self.class_weights, jnp.float32)

    def _check_class_weights(self, outputs: Any) -> None:
        if self.class_weights is not None and len(self.class_weights) != (count := (1, *outputs.shape[1:])[-1]):
            problem = f"The task has {len(self.class_weights)} class_weights, but the model has {count} classes."
            raise JComposerError(f"{problem} Give a list with one for each.")


@dataclass(frozen=True, eq=False, kw_only=True)
class Classification(Classifying):
    """One class an example, as an index or a distribution. The label -100 is ignored."""

    criterion: Criterion | None = losses.cross_entropy
    metrics: Metrics = default_metrics(accuracy=Accuracy(), cross_entropy=CrossEntropy())

    named_metrics: ClassVar[Mapping[str, Any]] = _class_scores(multi_label=False) | {
        "accuracy": Accuracy(),
        "top5_accuracy": Accuracy(5),
        "cross_entropy": CrossEntropy(),
        "perplexity": Perplexity(),
        "matthews_correlation": MatthewsCorrelation(),
        "entity_f1": EntityF1(),
        "mean_iou": MeanIoU(),
        "dice": Dice(),
    }

    has_classes = True

    def loss_weights(self, batch: Batch) -> jax.Array:
        counted, own = _is_counted(targets := self.targets(batch)), super().loss_weights(batch)
        weights = counted * own.reshape(own.shape + (1,) * (counted.ndim - own.ndim))
        if self.class_weights is None or isinstance(batch[find_target(batch, self.target_key)], Weighted):
            return weights  # mixed targets bring the weights of their classes
        return weights * _weights_of(targets, self._class_weights())

    def balanced(self, labels: np.ndarray, count: int) -> np.ndarray:
        is_dense = jnp.issubdtype(labels.dtype, jnp.floating)
        sizes = (
            labels.reshape(-1, labels.shape[-1]).sum(0) if is_dense else np.bincount(labels[labels >= 0], None, count)
        )
        return np.divide(sizes.sum() / np.count_nonzero(sizes), sizes, np.ones(len(sizes)), where=sizes > 0)

    def check(self, examples: Batch, outputs: Any, rows: Any) -> None:
        name, classes = find_target(examples, self.target_key), outputs.shape[-1]
        self._check_class_weights(outputs)
        targets = np.asarray(examples[name])
        advice = "If these are not classes, set task: regression or multi_label."
        if classes < 2:
            raise JComposerError(f"A classifier needs two or more outputs, and the model has {classes}. {advice}")
        if targets.ndim < outputs.ndim and not jnp.issubdtype(targets.dtype, jnp.floating):
            check_range(targets, classes, rows, f"label in {name!r}", "classes", ignore=True)
        elif targets.shape[1:] != outputs.shape[1:] or not jnp.issubdtype(targets.dtype, jnp.floating):
            raise JComposerError(
                f"{name!r} holds {targets.dtype} of shape {targets.shape}. Give integer classes of shape "
                f"{(len(targets), *outputs.shape[1:-1])}, or float probabilities over {classes} classes. {advice}"
            )
        elif (wrong := (targets < 0).any(-1) | (abs(targets.sum(-1) - 1) > 1e-2) & targets.any(-1)).any():
            problem = "is not a probability distribution: its values must be 0 or more, and add up to 1."
            raise JComposerError(f"Row {rows[np.argwhere(wrong)[0, 0]]} of {name!r} {problem} {advice}")


@dataclass(frozen=True, eq=False, kw_only=True)
class SigmoidClassification(Classification):
    """Classification that trains each class as a yes-or-no decision, with binary cross-entropy."""

    criterion: Criterion | None = losses.one_vs_rest_cross_entropy


@dataclass(frozen=True, eq=False, kw_only=True)
class Segmentation(Classification):
    """One class a pixel. Every labelled pixel of the batch weighs the same.

    Where a batch numbers each row's `volume`, the metrics get their targets as `Slices`.
    """

    metrics: Metrics = default_metrics(accuracy=Accuracy(), cross_entropy=CrossEntropy(), mean_iou=MeanIoU())

    def targets(self, batch: Batch) -> Any:
        labels = super().targets(batch)
        volume = batch.get("volume") if isinstance(batch, Mapping) else None
        return Slices(labels, volume) if volume is not None and volume.ndim == 1 else labels

    def _score(self, outputs: Any, targets: Any) -> Losses:
        return super()._score(outputs, targets.labels if isinstance(targets, Slices) else targets)


@dataclass(frozen=True, eq=False, kw_only=True)
class DiceSegmentation(Segmentation):
    """Segmentation of small objects on a background, class 0: cross-entropy plus each microbatch's soft Dice loss."""

    criterion: Criterion | None = losses.cross_entropy_and_dice
    metrics: Metrics = default_metrics(dice=Dice(), cross_entropy=CrossEntropy())


@dataclass(frozen=True, eq=False, kw_only=True)
class MultiLabel(Classifying):
    """Any number of labels an example, as zeros and ones shaped like the logits. Class weights are on the ones."""

    criterion: Criterion | None = losses.binary_cross_entropy
    metrics: Metrics = default_metrics(accuracy=BinaryAccuracy(), binary_cross_entropy=BinaryCrossEntropy())

    named_metrics: ClassVar[Mapping[str, Any]] = _class_scores(multi_label=True) | {
        "accuracy": BinaryAccuracy(),
        "binary_cross_entropy": BinaryCrossEntropy(),
    }

    def balanced(self, labels: np.ndarray, count: int) -> np.ndarray:
        ones = labels.reshape(len(labels), -1).sum(0, np.float64)
        return np.divide(len(labels) - ones, ones, np.ones(len(ones)), where=(ones > 0) & (ones < len(labels)))

    def _score(self, outputs: Any, targets: Any) -> Losses:
        scores = super()._score(outputs, targets)
        if self.class_weights is None or isinstance(targets, Blend):
            return scores
        if getattr(scores, "shape", None) != targets.shape:
            raise ConfigError("needs a criterion that gives a loss for each label.", ("task", "class_weights"))
        return scores * (1 + (self._class_weights() - 1) * targets)

    def check(self, examples: Batch, outputs: Any, rows: Any) -> None:
        self._check_class_weights(outputs)
        targets = np.asarray(self.targets(examples))
        if (wrong := (targets < 0) | (targets > 1)).any():
            advice = "For multi_label, give a 0 or a 1 for each label."
            raise JComposerError(f"Row {rows[np.argwhere(wrong)[0, 0]]} has a target outside 0 to 1. {advice}")


@dataclass(frozen=True, eq=False, kw_only=True)
class Regression(_WithNamedMetrics):
    """Squared error against real values."""

    criterion: Criterion | None = losses.squared_error
    metrics: Metrics = default_metrics(mean_squared_error=MeanSquaredError())

    named_metrics: ClassVar[Mapping[str, Any]] = {
        "mean_squared_error": MeanSquaredError(),
        "spearman_correlation": SpearmanCorrelation(),
    }


def _weights_of(targets: Any, by_class: jax.Array) -> jax.Array:
    labels = targets.labels if isinstance(targets, Slices) else targets
    return labels @ by_class if jnp.issubdtype(labels.dtype, jnp.floating) else by_class.take(labels, mode="clip")


def _is_counted(targets: Any) -> jax.Array:
    if isinstance(targets, Blend):
        return _is_counted(targets.own) | _is_counted(targets.partner)
    return _is_counted(targets.labels) if isinstance(targets, Slices) else losses.is_counted(targets)


def check_range(indices: np.ndarray, size: int, rows: Any, what: str, plural: str, *, ignore: bool) -> None:
    if indices.min() >= 0 and int(indices.max()) < size:
        return
    indices = indices.astype(np.int64)
    wrong = ((indices < 0) | (indices >= size)) & ~(ignore & (indices == losses.IGNORE_INDEX))
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0])
        raise JComposerError(
            f"Row {rows[first[0]]} has {indices[first]} as a {what}, but the model has {size} {plural}, "
            f"numbered 0 to {size - 1}. Correct the data, or enlarge the model."
        )
