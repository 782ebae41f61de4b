"""For each type of layer, the entries that it has in a PyTorch state dict."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jcomposer.core.paths import TORCH_NAMES
from jcomposer.utils.errors import JComposerError

from .links import Link, Move, Shape

__all__ = ["RULES", "Layer", "packed_attention", "packed_experts", "with_adapter"]

Entries = dict[str, Link]

_BLUR = np.outer([1, 2, 1], [1, 2, 1]).astype(np.float32) / 16


@dataclass(frozen=True)
class Layer:
    """One layer's description, and its variables by their own names, each with its stored name and its shape.

    Attributes:
        flattened: The channels of the feature maps that its input was flattened from, if it was.
        unflattened: The channels of the feature maps that its output becomes.
    """

    path: str
    settings: Mapping[str, Any]
    variables: Mapping[str, tuple[str, Shape]]
    flattened: int = 1
    unflattened: int = 1

    def shape(self, name: str) -> Shape:
        return self.variables[name][1]

    def link(self, name: str, *order: Any, **options: Any) -> Link:
        return Link(self.path, (Move.of(*self.variables[name], *order, **options),))

    def constant(self, value: np.ndarray) -> Link:
        return Link(self.path, constant=value)

    def require_axes(self, name: str, *counts: int) -> None:
        if name in self.variables and len(self.shape(name)) not in counts:
            raise JComposerError(
                f"The {name} of the layer '{self.path or 'model'}' has the shape {self.shape(name)}, as when layers "
                "are stacked for a scan. Keep them apart, in a jcomposer.layers.Stack."
            )


def _renamed(layer: Layer) -> Entries:
    return {TORCH_NAMES.get(name, name): layer.link(name) for name in layer.variables if name in (*TORCH_NAMES, "bias")}


def _linear(layer: Layer) -> Entries:
    """Any number of input axes becomes one, and so does any number of output axes."""
    shape, axes = layer.shape("kernel"), layer.settings.get("input_axes")
    if axes is None:
        layer.require_axes("kernel", 2)
    inputs, outputs = math.prod(shape[: axes or 1]), math.prod(shape[axes or 1 :])
    for count, channels in ((inputs, layer.flattened), (outputs, layer.unflattened)):
        if channels < 1 or count % channels:
            raise JComposerError(
                f"flatten: the {count} features of '{layer.path}' cannot come from {channels} channels. "
                "Give the number of channels that the feature maps have."
            )
    rows, columns = (inputs // layer.flattened, layer.flattened), (outputs // layer.unflattened, layer.unflattened)
    entries = {"weight": layer.link("kernel", (3, 2, 1, 0), view=(*rows, *columns), shape=(outputs, inputs))}
    if "bias" in layer.variables:
        entries["bias"] = layer.link("bias", (1, 0), view=columns, shape=(outputs,))
    return entries


def _conv(layer: Layer) -> Entries:
    """From (*window, in, out) to (out, in, *window)."""
    layer.require_axes("bias", 1)
    return _renamed(layer) | {"weight": layer.link("kernel", (-1, -2, *range(len(layer.shape("kernel")) - 2)))}


def _standardized_conv(layer: Layer) -> Entries:
    entries = _conv(layer)
    return entries | {"weight": dataclasses.replace(entries["weight"], standardized=True)}


def _conv_transpose(layer: Layer) -> Entries:
    """To (in, out, *window). Without `transpose_kernel`, Flax slides the kernel the other way round."""
    if layer.settings.get("transpose_kernel"):
        return _conv(layer)
    window = range(len(layer.shape("kernel")) - 2)
    return _renamed(layer) | {"weight": layer.link("kernel", (-2, -1, *window), flipped=window)}


def _batch_norm(layer: Layer) -> Entries:
    layer.require_axes("mean", 1)
    entries = _renamed(layer)
    if "weight" in entries or "bias" in entries:  # PyTorch's has both or neither
        for name, neutral in (("weight", 1), ("bias", 0)):
            constant = np.full(layer.shape("mean"), neutral, np.float32)
            entries.setdefault(name, Link(layer.path, constant=constant, is_binding=True))
    if "num_batches_tracked" in layer.variables:
        return entries | {"num_batches_tracked": layer.link("num_batches_tracked")}
    # PyTorch reads the count only where a layer has no momentum.
    return entries | {"num_batches_tracked": layer.constant(np.zeros((), np.int64))}


def _no_positions(layer: Layer) -> Entries:
    shape = layer.settings["num_embeddings"], layer.settings["features"]
    return {"weight": layer.constant(np.broadcast_to(np.float32(0), shape))}


def packed_attention(entries: Entries, path: str) -> Entries:
    """The four projections of Flax's attention, under the names of `torch.nn.MultiheadAttention`."""
    packed = {name.replace("out.", "out_proj."): link for name, link in entries.items()}
    for kind in ("weight", "bias"):
        links = [packed.pop(name) for side in ("query", "key", "value") if (name := f"{side}.{kind}") in packed]
        if kind == "weight" and len({link.shape for link in links}) > 1:
            packed |= {f"{side}_proj_weight": link for side, link in zip("qkv", links, strict=True)}
        elif links:
            packed[f"in_proj_{kind}"] = Link(path, tuple(move for link in links for move in link.moves))
    return packed


def packed_experts(stacks: Mapping[str, Link], path: str) -> Entries:
    """As transformers' modules stack them. `path` is the mixture's, which alone runs once a call."""
    return {
        "gate_up_proj": Link(path, stacks["gate_proj"].moves + stacks["up_proj"].moves, axis=1),
        "down_proj": Link(path, stacks["down_proj"].moves),
    }


def with_adapter(layer: Layer, entries: Entries, *, merged: bool) -> Entries:
    """A linear layer's entries, with LoRA's update added to its weight, or else beside it under PEFT's names."""
    if not merged:
        return entries | {f"{name}.weight": layer.link(name, (1, 0)) for name in ("lora_A", "lora_B")}
    adapter = layer.variables["lora_A"][0], layer.variables["lora_B"][0], layer.settings["lora_scale"]
    moves = tuple(dataclasses.replace(move, adapter=adapter) for move in entries["weight"].moves)
    return entries | {"weight": dataclasses.replace(entries["weight"], moves=moves)}


RULES: dict[str, Callable[[Layer], Entries]] = {
    **dict.fromkeys(("Linear", "LinearGeneral", "Dense", "DenseGeneral"), _linear),
    "ExpertLinear": lambda layer: {"weight": layer.link("kernel", (0, 2, 1))},
    **dict.fromkeys(("TorchModel", "TorchLayer"), lambda layer: {name: layer.link(name) for name in layer.variables}),
    "Predictions": _renamed,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    **dict.fromkeys(("Conv1D", "Embed", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm"), _renamed),
    **dict.fromkeys(("BatchNorm", "ChunkedBatchNorm"), _batch_norm),
    "StandardizedConv": _standardized_conv,
    "BlurConv": lambda layer: {"blur_filter": layer.constant(np.tile(_BLUR, (layer.settings["channels"], 1, 1, 1)))},
    "BlurMaxPool": lambda layer: {"filt2d": layer.constant(_BLUR[None, None])},
    "NoPositions": _no_positions,
}
