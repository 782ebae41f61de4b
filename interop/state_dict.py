"""State dicts from a run, a checkpoint or a model."""

import os
from typing import Any

import jax
import numpy as np
from flax import nnx

from jcomposer.checkpoint import open_checkpoint
from jcomposer.core.errors import JComposerError, warn
from jcomposer.core.variables import split
from jcomposer.layers.description import describe_layers

from .mapping import convert

__all__ = ["import_torch", "to_numpy", "to_torch"]


def to_numpy(source: Any) -> dict[str, np.ndarray]:
    """`to_torch`'s names and layouts, as NumPy arrays. It needs no torch."""
    weights, layers = _weights_and_layers(source)
    state = convert(weights, layers)
    if uneven := [path or "model" for path, layer in layers.items() if layer.get("pads_unevenly")]:
        warn(f"{', '.join(uneven)}: SAME padding with a stride may pad one side more. PyTorch's padding= is symmetric.")
    return state


def _weights_and_layers(source: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if isinstance(source, str | os.PathLike):
        checkpoint = open_checkpoint(source)
        return checkpoint.weights(), checkpoint.manifest.layers
    model = source if isinstance(source, nnx.Module) else getattr(source, "model", None)
    if not isinstance(model, nnx.Module):
        raise JComposerError(
            f"Expected a run's folder, a checkpoint, a result or a model, not a {type(source).__name__}."
        )
    params, buffers = jax.device_get(split(model)[1])
    return params | buffers, describe_layers(model)


def to_torch(source: Any) -> dict[str, Any]:
    """The weights to evaluate as a PyTorch state dict, from a run's folder, a checkpoint, a `Result` or a model."""
    torch = import_torch()

    def tensor(array: np.ndarray) -> Any:
        if array.dtype.name == "bfloat16":  # which NumPy knows only as an extension
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    arrays = to_numpy(source)
    tensors = {id(array): tensor(array) for array in arrays.values()}  # tied weights stay one tensor
    return {name: tensors[id(array)] for name, array in arrays.items()}


def import_torch() -> Any:
    try:
        import torch
    except ModuleNotFoundError:
        raise JComposerError(
            "This needs PyTorch: pip install torch. Export to .safetensors works without it."
        ) from None
    return torch
