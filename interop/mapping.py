"""Flax variables under PyTorch's names and in its layouts, by the type of layer. NumPy only."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jcomposer.core.errors import JComposerError, warn

__all__ = ["convert"]

Arrays = dict[str, np.ndarray]
Layer = Mapping[str, Any]

_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight", "bias": "bias"}
_BLUR = np.outer([1, 2, 1], [1, 2, 1]).astype(np.float32) / 16


def _renamed(own: Arrays, layer: Layer, names: Mapping[str, str] = _NAMES) -> Arrays:
    return {names[name]: array for name, array in own.items()}


def _outputs_first(own: Arrays, layer: Layer) -> Arrays:
    """Kernels go from (*window, in, out) to (out, in, *window)."""
    kernel = own["kernel"]
    return _renamed(own | {"kernel": kernel.transpose(-1, -2, *range(kernel.ndim - 2))}, layer)


def _standardized(own: Arrays, layer: Layer) -> Arrays:
    """The kernel as the layer uses it, for a plain convolution."""
    kernel, axes = own["kernel"].astype(np.float64), tuple(range(own["kernel"].ndim - 1))
    kernel = (kernel - kernel.mean(axes)) / np.sqrt(kernel.var(axes) + 1e-10)
    return _outputs_first(own | {"kernel": kernel.astype(own["kernel"].dtype)}, layer)


def _batch_norm(own: Arrays, layer: Layer) -> Arrays:
    renamed = _renamed(own, layer, _NAMES | {"mean": "running_mean", "var": "running_var"})
    return renamed | {"num_batches_tracked": np.zeros((), np.int64)}  # PyTorch reads it only without a momentum


_RULES: dict[str, Callable[[Arrays, Layer], Arrays]] = {
    "Linear": _outputs_first,
    "Conv": _outputs_first,
    "Conv1D": _renamed,
    "Embed": _renamed,
    "LayerNorm": _renamed,
    "RMSNorm": _renamed,
    "GroupNorm": _renamed,
    "BatchNorm": _batch_norm,
    "ChunkedBatchNorm": _batch_norm,
    "StandardizedConv": _standardized,
    "GyroDropoutLayer": lambda own, layer: {},  # evaluation has no use for its key
    "BlurConv": lambda own, layer: {"blur_filter": np.tile(_BLUR, (layer["channels"], 1, 1, 1))},
    "BlurMaxPool": lambda own, layer: {"filt2d": _BLUR[None, None]},
}
_CHILDREN = {"SqueezeExcite2d": {"reduce": "pool_and_mlp.2", "expand": "pool_and_mlp.4"}}  # as Composer names them


def convert(weights: Mapping[str, np.ndarray], layers: Mapping[str, Layer]) -> Arrays:
    """A state dict. Tied weights are one array under both names."""
    owned: dict[str, Arrays] = {path: {} for path in layers}
    for name, array in weights.items():
        path = name
        while (path := path.rpartition(".")[0]) not in layers:
            pass
        owned[path][name.removeprefix(f"{path}." if path else "")] = array

    state: Arrays = {}
    for path, layer in layers.items():
        prefix = _prefix(path, layers)
        state |= {
            prefix + name: np.array(array, order="C") for name, array in _convert(path, layer, owned[path]).items()
        }
    for path, layer in layers.items():
        prefix = _prefix(path, layers)
        state |= {prefix + alias: state[prefix + name] for alias, name in layer.get("tied_weights", {}).items()}

    types = {layer["type"] for layer in layers.values()}
    if "Linear" in types and types & {"Conv", "StandardizedConv"} and layers[""]["type"] in ("Module", "Sequential"):
        warn("If this model flattens feature maps before a Linear, its PyTorch twin must flatten them as NHWC too.")
    return state


def _prefix(path: str, layers: Mapping[str, Layer]) -> str:
    """What the names of a layer's weights start with."""
    if not path:
        return ""
    parent, _, name = path.rpartition(".")
    children = _CHILDREN.get(layers[parent]["type"], {}) if parent in layers else {}
    return f"{_prefix(parent, layers)}{children.get(name, name)}."


def _convert(path: str, layer: Layer, own: Arrays) -> Arrays:
    if reason := layer.get("unconvertible"):
        raise JComposerError(f"The layer '{path or 'model'}' has no counterpart in a PyTorch state dict: {reason}.")
    try:
        return _RULES[layer["type"]](own, layer)
    except KeyError:
        if not own:
            return {}
        raise JComposerError(
            f"No rule converts {', '.join(own)} of the layer '{path or 'model'}' ({layer['class']}) to PyTorch. "
            f"There are rules for {', '.join(_RULES)}."
        ) from None
