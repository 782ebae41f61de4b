"""The built-in metrics, for a `Task`'s `metrics`."""

from .core.task.correlations import F1, MatthewsCorrelation, SpearmanCorrelation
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
    "F1",
    "Accuracy",
    "BinaryAccuracy",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Dice",
    "MatthewsCorrelation",
    "Mean",
    "MeanIoU",
    "MeanSquaredError",
    "Metric",
    "Perplexity",
    "Slices",
    "SpearmanCorrelation",
]
