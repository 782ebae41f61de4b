"""Writing a state dict to a file."""

import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from jcomposer.core.errors import JComposerError
from jcomposer.core.validation import expand_path

from .state_dict import import_torch, to_numpy, to_torch

__all__ = ["export"]


def export(source: Any, out: str | os.PathLike[str]) -> Path:
    """Writes `to_torch(source)` to a `.pt` or `.safetensors` file, which appears only once it is whole."""
    path = expand_path(out, "out")
    suffix = path.suffix.lower()
    if suffix not in (".pt", ".pth", ".safetensors"):
        raise JComposerError(f"Cannot tell a format from the name {path.name}. End it in .pt or .safetensors.")
    state = to_numpy(source) if suffix == ".safetensors" else to_torch(source)
    draft = path.with_name(f".{path.name}.unfinished")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if suffix == ".safetensors":
                safetensors.numpy.save_file(state, draft, {"format": "pt"})
            else:
                with draft.open("wb") as file:
                    import_torch().save(state, file)
            return draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, safetensors.SafetensorError) as error:
        raise JComposerError(f"Cannot write {path}: {error}.") from None
