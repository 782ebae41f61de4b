"""The built-in metrics, for a `Task`'s `metrics`."""

from .core.metrics import (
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
]
