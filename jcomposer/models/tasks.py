"""The built-in tasks, apart from those on tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.task import losses, metrics
from ..core.task.batch import Batch, find_target
from ..core.task.task import Blend, Criterion, Losses, Task
from ..utils.errors import JComposerError

__all__ = [
    "Classification",
    "DiceSegmentation",
    "Metrics",
    "MultiLabel",
    "Regression",
    "Segmentation",
    "SigmoidClassification",
    "check_range",
    "default_metrics",
]

Metrics = Mapping[str, metrics.Metric | Callable[..., jax.Array]]


def default_metrics(**named: metrics.Metric) -> Any:
    return field(default_factory=lambda: dict(named))


@dataclass(frozen=True, eq=False, kw_only=True)
class Classification(Task):
    """One class an example, as an index or a distribution. The label -100 is ignored."""

    criterion: Criterion | None = losses.cross_entropy
    metrics: Metrics = default_metrics(accuracy=metrics.Accuracy(), cross_entropy=metrics.CrossEntropy())

    def loss_weights(self, batch: Batch) -> jax.Array:
        counted, own = _is_counted(self.targets(batch)), super().loss_weights(batch)
        return counted * own.reshape(own.shape + (1,) * (counted.ndim - own.ndim))

    def check(self, examples: Batch, outputs: Any, rows: Any) -> None:
        name, classes = find_target(examples, self.target_key), outputs.shape[-1]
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

    metrics: Metrics = default_metrics(
        accuracy=metrics.Accuracy(), cross_entropy=metrics.CrossEntropy(), mean_iou=metrics.MeanIoU()
    )

    def targets(self, batch: Batch) -> Any:
        labels = super().targets(batch)
        volume = batch.get("volume") if isinstance(batch, Mapping) else None
        return metrics.Slices(labels, volume) if volume is not None and volume.ndim == 1 else labels

    def _score(self, outputs: Any, targets: Any) -> Losses:
        return super()._score(outputs, targets.labels if isinstance(targets, metrics.Slices) else targets)


@dataclass(frozen=True, eq=False, kw_only=True)
class DiceSegmentation(Segmentation):
    """Segmentation of small objects on a background, class 0: cross-entropy plus each microbatch's soft Dice loss."""

    criterion: Criterion | None = losses.cross_entropy_and_dice
    metrics: Metrics = default_metrics(dice=metrics.Dice(), cross_entropy=metrics.CrossEntropy())


@dataclass(frozen=True, eq=False, kw_only=True)
class MultiLabel(Task):
    """Any number of labels an example, as zeros and ones shaped like the logits."""

    criterion: Criterion | None = losses.binary_cross_entropy
    metrics: Metrics = default_metrics(
        accuracy=metrics.BinaryAccuracy(), binary_cross_entropy=metrics.BinaryCrossEntropy()
    )

    def check(self, examples: Batch, outputs: Any, rows: Any) -> None:
        targets = np.asarray(self.targets(examples))
        if (wrong := (targets < 0) | (targets > 1)).any():
            advice = "For multi_label, give a 0 or a 1 for each label."
            raise JComposerError(f"Row {rows[np.argwhere(wrong)[0, 0]]} has a target outside 0 to 1. {advice}")


@dataclass(frozen=True, eq=False, kw_only=True)
class Regression(Task):
    """Squared error against real values."""

    criterion: Criterion | None = losses.squared_error
    metrics: Metrics = default_metrics(mean_squared_error=metrics.MeanSquaredError())


def _is_counted(targets: Any) -> jax.Array:
    if isinstance(targets, Blend):
        return _is_counted(targets.own) | _is_counted(targets.partner)
    return _is_counted(targets.labels) if isinstance(targets, metrics.Slices) else losses.is_counted(targets)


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
