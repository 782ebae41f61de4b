"""Data sets, and the Grain pipelines that turn them into batches."""

from .datasets import CIFAR10, DATASETS, LM, MNIST, Dataset, Digits, Examples, Synthetic
from .language.glue import GLUE
from .language.icl import ICL
from .language.tokenizer import load_tokenizer
from .mds.dataset import Streaming
from .medical.brats import BraTS
from .tables import Preference, Table
from .vision.image_folder import ImageFolder, ImageNet

__all__ = [
    "CIFAR10",
    "DATASETS",
    "GLUE",
    "ICL",
    "LM",
    "MNIST",
    "BraTS",
    "Dataset",
    "Digits",
    "Examples",
    "ImageFolder",
    "ImageNet",
    "Preference",
    "Streaming",
    "Synthetic",
    "Table",
    "load_tokenizer",
]
