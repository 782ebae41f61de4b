"""A model's layers as plain data, from which its weights can be converted without its code."""

from typing import Any

import numpy as np
from flax import nnx

__all__ = ["describe_layers"]

_SETTINGS = ("channels", "tied_weights", "unconvertible")


def describe_layers(model: nnx.Module) -> dict[str, dict[str, Any]]:
    """By path, each module's class, its nearest ancestor in Flax or jcomposer, and what conversion needs."""
    described = {}
    for path, layer in nnx.iter_modules(model):
        known = next(cls for cls in type(layer).__mro__ if cls.__module__.startswith(("flax.", "jcomposer.")))
        settings = {name: getattr(layer, name) for name in _SETTINGS if hasattr(layer, name)}
        settings = {name: value for name, value in settings.items() if isinstance(value, int | str | dict)}
        if isinstance(layer, nnx.Conv) and layer.padding == "SAME" and np.max(layer.strides or 1) > 1:
            settings["pads_unevenly"] = True
        described[".".join(map(str, path))] = {
            "class": type(layer).__name__,
            "type": known.__name__,
            **settings,
        }
    return described
