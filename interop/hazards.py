"""What a PyTorch module would load without complaint, and then compute otherwise."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jax

from jcomposer.core.task.batch import find_input
from jcomposer.utils.errors import JComposerError, warn

from .links import Shape
from .mapping import Layers, Rules

__all__ = ["check_hazards", "input_of", "is_own_model", "warn_of_alibi"]

_CONVOLUTIONS = ("Conv", "ConvTranspose", "StandardizedConv")


def input_of(batch: Any, key: Any) -> jax.ShapeDtypeStruct | None:
    """The shape and type of the model's one input, if the batch shows it."""
    try:
        found = batch[find_input(batch, key)]
    except JComposerError:
        return None
    return found if isinstance(found, jax.ShapeDtypeStruct) else None


def is_own_model(layers: Layers) -> bool:
    return layers[""]["type"] in ("Module", "Sequential", "LinenModel", "Linear", *_CONVOLUTIONS)


def check_hazards(
    layers: Layers,
    shapes: Mapping[str, Shape],
    rules: Rules,
    inputs: Shape = (),
    *,
    spared: Collection[str] = (),
    way: str = "Pass",
) -> None:
    """For weights that go between the two without a comparison of outputs.

    Args:
        inputs: The shape of the model's input, if it is known.
        spared: The layers whose weights do not move.
        way: How the error's advice begins.
    """

    def kernels(*types: str) -> dict[str, Shape]:
        names = {path: f"{path}.kernel".lstrip(".") for path, layer in layers.items() if layer["type"] in types}
        return {path: shapes[name] for path, name in names.items() if name in shapes}

    channels, linears = {shape[-1] for shape in kernels(*_CONVOLUTIONS).values()}, kernels("Linear", "Dense")
    pixels = math.prod(inputs[1:]) if len(inputs) > 3 and 1 < inputs[-1] < math.prod(inputs[1:]) else None
    is_pooled = any(width in channels for width, _ in linears.values())
    reads_maps = [
        path
        for path, (width, _) in linears.items()
        if width == pixels or (width not in channels and any(width % count == 0 for count in channels if count > 1))
    ]
    # One that is as wide as another's output may follow that, once some layer is known to read the maps.
    firsts = [x for x in reads_maps if all(shape[1] != linears[x][0] for other, shape in linears.items() if other != x)]
    suspects = firsts or ([] if rules.flatten or is_pooled else reads_maps[:1])
    for path in suspects if is_own_model(layers) else ():
        if path not in rules.flatten and path not in spared:
            raise JComposerError(
                f"'{path}' seems to read flattened feature maps, which PyTorch flattens in another order. {way} "
                f"flatten={{'{path}': N}} (--flatten), where N is their number of channels, or 1 if the orders agree."
            )
    if uneven := [path or "model" for path, layer in layers.items() if layer.get("pads_unevenly")]:
        warn(
            f"{', '.join(uneven[:4])}: SAME padding with a stride may pad one side more, and PyTorch pads both sides "
            "alike. Give the Flax layer its padding as a number, or pad the PyTorch layer's input in the same way."
        )


def warn_of_alibi(layers: Layers) -> None:
    if any(layer.get("has_alibi") for layer in layers.values()):
        warn(
            "PyTorch would run these weights without ALiBi. Add it to the module with jcomposer.interop.apply_rewrites."
        )
