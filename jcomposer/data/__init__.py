"""Data sets, and the Grain pipelines that turn them into batches."""

from .datasets import CIFAR10, DATASETS, LM, MNIST, Dataset, Digits, Examples, Synthetic, as_dataset
from .loader import Item, Loader
from .source import Source

__all__ = [
    "CIFAR10",
    "DATASETS",
    "LM",
    "MNIST",
    "Dataset",
    "Digits",
    "Examples",
    "Item",
    "Loader",
    "Source",
    "Synthetic",
    "as_dataset",
]
