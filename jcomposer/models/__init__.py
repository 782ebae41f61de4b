"""Flax models under PyTorch's names, and the tasks that go with them."""

from ..core.components import Registry
from .cifar_resnet import CifarResNet, resnet20_cifar10, resnet56_cifar10
from .efficientnet import EfficientNet
from .gpt2 import GPT2
from .mlp import MLP
from .mnist_classifier import MnistClassifier
from .pretrained import pretrained
from .resnet import ResNet, resnet18, resnet34, resnet50, resnet101, resnet152
from .resnet9 import ResNet9
from .tasks import (
    TASKS,
    Classification,
    DiceSegmentation,
    LanguageModeling,
    MultiLabel,
    Regression,
    Segmentation,
    SigmoidClassification,
)
from .unet import UNet

__all__ = [
    "GPT2",
    "MLP",
    "MODELS",
    "TASKS",
    "CifarResNet",
    "Classification",
    "DiceSegmentation",
    "EfficientNet",
    "LanguageModeling",
    "MnistClassifier",
    "MultiLabel",
    "Regression",
    "ResNet",
    "ResNet9",
    "Segmentation",
    "SigmoidClassification",
    "UNet",
    "resnet18",
    "resnet20_cifar10",
    "resnet34",
    "resnet50",
    "resnet56_cifar10",
    "resnet101",
    "resnet152",
]

MODELS = Registry(
    "model",
    {
        "mlp": MLP,
        "mnist_classifier": MnistClassifier,
        "resnet9_cifar10": ResNet9,
        "resnet20_cifar10": resnet20_cifar10,
        "resnet56_cifar10": resnet56_cifar10,
        "resnet18": resnet18,
        "resnet34": resnet34,
        "resnet50": resnet50,
        "resnet101": resnet101,
        "resnet152": resnet152,
        "efficientnetb0": EfficientNet,
        "unet": UNet,
        "gpt2": GPT2,
        "pretrained": pretrained,
    },
)
