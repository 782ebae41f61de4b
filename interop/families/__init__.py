"""The hub's architectures that are built in here, told by their `config.json`."""

from .family import ModelMatch, Unsupported
from .labels import classes_in
from .language import arguments_for, config_of, find_language_model
from .resnets import find_resnet, resnet_config, torchvision_name, transformers_name
from .table import FAMILIES, FAMILY_OF_CLASS

__all__ = [
    "FAMILIES",
    "FAMILY_OF_CLASS",
    "ModelMatch",
    "Unsupported",
    "arguments_for",
    "classes_in",
    "config_of",
    "find_language_model",
    "find_resnet",
    "resnet_config",
    "torchvision_name",
    "transformers_name",
]
