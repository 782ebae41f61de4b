"""A model's layers as plain data, from which its weights can be converted without its code."""

from typing import Any

import numpy as np
from flax import nnx

from ..core.model.modules import layers_by_path

__all__ = ["describe_layers"]

_SETTINGS = (
    *("channels", "num_embeddings", "features", "transpose_kernel", "tied_weights"),
    *("last_layer", "branch_scale", "has_alibi", "unconvertible", "lora_scale"),
)


def describe_layers(model: nnx.Module) -> dict[str, dict[str, Any]]:
    """By path, each module's class, its nearest ancestor in Flax or jcomposer, and what conversion needs.

    The root's `aliases` maps each further path of a shared layer or variable to the one that it is stored under.
    """
    described = {path: _describe(layer) for path, layer in layers_by_path(model).items()}
    groups = [[".".join(map(str, path)) for path in group] for group in nnx.find_duplicates(model)]
    if aliases := {alias: first for first, *others in groups for alias in others}:
        described[""]["aliases"] = aliases
    return described


def _describe(layer: Any) -> dict[str, Any]:
    own = getattr(layer, "stock_class", type(layer))
    known = next(cls for cls in own.__mro__ if cls.__module__.startswith(("flax.", "jcomposer.")))
    original = getattr(layer, "linen_layer", None) or layer  # a Linen module's variables lie in plain scopes
    settings = {name: getattr(original, name, None) for name in _SETTINGS}
    settings = {name: value for name, value in settings.items() if isinstance(value, int | float | str | dict)}
    kind = getattr(layer, "linen_type", None) or known.__name__
    if kind in ("LinearGeneral", "DenseGeneral"):
        settings["input_axes"] = int(np.size(original.axis))
    if kind in ("Conv", "ConvTranspose", "StandardizedConv") and getattr(original, "padding", None) == "SAME":
        settings["pads_unevenly"] = bool(np.max(original.strides or 1) > 1)
    return {"class": getattr(layer, "linen_type", None) or own.__name__, "type": kind, **settings}
