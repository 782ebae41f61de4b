"""Composer's name for `jcomposer.methods`, with its way to load them by name."""

from typing import Any

from .methods import *  # noqa: F403
from .methods import METHODS, Method
from .utils.errors import ConfigError

__all__ = ["list_algorithms", "load", "load_multiple"]

# Where the presets that Composer shipped differ from the defaults here.
_PRESETS: dict[str, dict[str, Any]] = {
    "cutout": {"length": 112},
    "ghost_batchnorm": {"ghost_batch_size": 16},
    "progressive_resizing": {"delay_fraction": 0, "size_increment": 1},
    "selective_backprop": {"scale_factor": 0.5},
    "stochastic_depth": {"use_same_gpu_seed": False},
}


def list_algorithms() -> list[str]:
    return list(METHODS.entries)


def load(name: str) -> Method:
    """A method with Composer's preset, which suits ImageNet. `scale_schedule/0.50` gives that one its ratio."""
    name, slash, variant = name.partition("/")
    if slash and name != "scale_schedule":
        raise ConfigError(
            f"has no variant {variant}. Only scale_schedule has variants, such as scale_schedule/0.50.", (name,)
        )
    return METHODS.build({name: {"ratio": variant} if slash else _PRESETS.get(name)}, Method)


def load_multiple(*names: str) -> list[Method]:
    return [load(name) for name in names]
