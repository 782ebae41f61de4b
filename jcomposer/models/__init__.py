"""Flax models under PyTorch's names, and the tasks that go with them."""

from ..utils.components import Registry
from .bert import Bert, BertClassification
from .cifar_resnet import CifarResNet, resnet20_cifar10, resnet56_cifar10
from .efficientnet import EfficientNet
from .generation import generate
from .gpt2 import GPT2, SIZES
from .llama import Llama, Mixtral
from .mlp import MLP
from .mnist_classifier import MnistClassifier
from .pair_tasks import DPO, Contrastive
from .pretrained import pretrained, timm, transformers
from .resnet import ResNet, resnet18, resnet34, resnet50, resnet101, resnet152
from .resnet9 import ResNet9
from .tasks import (
    Classification,
    DiceSegmentation,
    MultiLabel,
    Regression,
    Segmentation,
    SigmoidClassification,
)
from .token_tasks import (
    LanguageModeling,
    MaskedLanguageModeling,
    SequenceToSequence,
    TokenClassification,
    sequence_classification,
)
from .unet import UNet
from .whitened_net import WhitenedNet

__all__ = [
    "DPO",
    "GPT2",
    "MLP",
    "MODELS",
    "TASKS",
    "Bert",
    "BertClassification",
    "CifarResNet",
    "Classification",
    "Contrastive",
    "DiceSegmentation",
    "EfficientNet",
    "LanguageModeling",
    "Llama",
    "MaskedLanguageModeling",
    "Mixtral",
    "MnistClassifier",
    "MultiLabel",
    "Regression",
    "ResNet",
    "ResNet9",
    "Segmentation",
    "SequenceToSequence",
    "SigmoidClassification",
    "TokenClassification",
    "UNet",
    "WhitenedNet",
    "generate",
    "resnet18",
    "resnet20_cifar10",
    "resnet34",
    "resnet50",
    "resnet56_cifar10",
    "resnet101",
    "resnet152",
    "sequence_classification",
]

MODELS = Registry(
    "model",
    {
        "mlp": MLP,
        "mnist_classifier": MnistClassifier,
        "resnet9_cifar10": ResNet9,
        "resnet20_cifar10": resnet20_cifar10,
        "resnet56_cifar10": resnet56_cifar10,
        "whitened_net": WhitenedNet,
        "resnet18": resnet18,
        "resnet34": resnet34,
        "resnet50": resnet50,
        "resnet101": resnet101,
        "resnet152": resnet152,
        "efficientnetb0": EfficientNet,
        "unet": UNet,
        "gpt2": GPT2,
        **SIZES,
        "bert": Bert,
        "bert_classification": BertClassification,
        "llama": Llama,
        "mixtral": Mixtral,
        "pretrained": pretrained,
        "timm": timm,
        "transformers": transformers,
    },
    for_locations="For a hub model or its folder, write {pretrained: {name: PATH}}. "
    "For a run or a file of weights, name its model, and set load_path and load_weights_only.",
)

TASKS = Registry(
    "task",
    {
        "classification": Classification,
        "sigmoid_classification": SigmoidClassification,
        "multi_label": MultiLabel,
        "regression": Regression,
        "segmentation": Segmentation,
        "dice_segmentation": DiceSegmentation,
        "language_modeling": LanguageModeling,
        "masked_language_modeling": MaskedLanguageModeling,
        "sequence_classification": sequence_classification,
        "token_classification": TokenClassification,
        "sequence_to_sequence": SequenceToSequence,
        "contrastive": Contrastive,
        "dpo": DPO,
    },
)
