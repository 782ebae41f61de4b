"""The built-in metrics, for a `Task`'s `metrics`."""

from .core.metrics import (
    Accuracy,
    BinaryAccuracy,
    BinaryCrossEntropy,
    CrossEntropy,
    Mean,
    MeanIoU,
    MeanSquaredError,
    Metric,
    Perplexity,
)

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
