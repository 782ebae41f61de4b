"""Flax models under PyTorch's names, and the tasks that go with them."""

from ..core.components import Registry
from .cifar_resnet import CifarResNet, resnet20_cifar10, resnet56_cifar10
from .gpt2 import GPT2
from .mlp import MLP
from .mnist_classifier import MnistClassifier
from .tasks import TASKS, Classification, LanguageModeling, MultiLabel, Regression, Segmentation

__all__ = [
    "GPT2",
    "MLP",
    "MODELS",
    "TASKS",
    "CifarResNet",
    "Classification",
    "LanguageModeling",
    "MnistClassifier",
    "MultiLabel",
    "Regression",
    "Segmentation",
    "resnet20_cifar10",
    "resnet56_cifar10",
]

MODELS = Registry(
    "model",
    {
        "mlp": MLP,
        "mnist_classifier": MnistClassifier,
        "resnet20_cifar10": resnet20_cifar10,
        "resnet56_cifar10": resnet56_cifar10,
        "gpt2": GPT2,
    },
)
