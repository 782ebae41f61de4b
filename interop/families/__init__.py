"""The hub's architectures that are built in here, told by their `config.json`."""

from .family import ModelMatch, Unsupported
from .labels import classes_in
from .language import FAMILIES, arguments_for, config_of, find_language_model
from .resnets import find_resnet, resnet_config, resnet_form, transformers_name

__all__ = [
    "FAMILIES",
    "ModelMatch",
    "Unsupported",
    "arguments_for",
    "classes_in",
    "config_of",
    "find_language_model",
    "find_resnet",
    "resnet_config",
    "resnet_form",
    "transformers_name",
]
