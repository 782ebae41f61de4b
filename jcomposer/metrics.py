"""The built-in metrics, for a `Task`'s `metrics`."""

from .core.task.correlations import AUROC, F1, MatthewsCorrelation, Precision, Recall, SpearmanCorrelation
from .core.task.entities import EntityF1
from .core.task.metrics import (
    Accuracy,
    BinaryAccuracy,
    BinaryCrossEntropy,
    CrossEntropy,
    Dice,
    Mean,
    MeanIoU,
    MeanSquaredError,
    Metric,
    Perplexity,
    Slices,
)

__all__ = [
    "AUROC",
    "F1",
    "Accuracy",
    "BinaryAccuracy",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Dice",
    "EntityF1",
    "MatthewsCorrelation",
    "Mean",
    "MeanIoU",
    "MeanSquaredError",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "Slices",
    "SpearmanCorrelation",
]
