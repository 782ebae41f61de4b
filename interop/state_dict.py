"""State dicts from a run, a checkpoint or a model."""

import errno
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jcomposer.utils.errors import JComposerError

from .destinations import marked_path
from .export_source import ExportSource, export_source_of
from .hazards import warn_of_alibi
from .mapping import Rules, link_model

__all__ = ["StateDict", "as_tensor", "import_torch", "save_torch", "to_numpy", "to_torch"]

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "half": "float16", "fp64": "float64"}


def to_torch(source: Any, **options: Any) -> dict[str, Any]:
    """A PyTorch state dict, in which tied weights are one tensor.

    Args:
        source: A run's folder, a checkpoint, a `Result`, an nnx model, or Linen's variables.
        **options: Any of these, and the fields of `Rules`.
            raw: Whether to take the weights that training goes on from, in place of an average of them.
            dtype: The type of the floating-point weights. By default each keeps its own.
            model, sample: The module of Linen's variables and an input for it, which tell the types of layers.
    """
    import_torch()
    return _unchecked(source, **options).tensors()


def to_numpy(source: Any, **options: Any) -> dict[str, np.ndarray]:
    """`to_torch`'s names and layouts, as NumPy arrays. It needs no torch."""
    return _unchecked(source, **options).whole()


def _unchecked(
    source: Any, *, raw: bool = False, dtype: Any = None, model: Any = None, sample: Any = None, **rules: Any
) -> "StateDict":
    exported = export_source_of(source, model, sample, raw=raw)
    state = StateDict(exported, Rules(**rules), dtype)
    exported.check_hazards(state.rules)
    warn_of_alibi(exported.layers)
    return state


class StateDict(Mapping[str, np.ndarray]):
    """Converts each entry when it is asked for, and keeps none."""

    def __init__(self, exported: ExportSource, rules: Rules, dtype: Any = None) -> None:
        self.exported, self.rules, self.dtype = exported, rules, _parse_dtype(dtype)
        self.links = link_model(exported.layers, exported.shapes, rules)

    def __getitem__(self, name: str) -> np.ndarray:
        array = self.links[name].to_torch(self.exported.read)
        if self.dtype is None or not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        with np.errstate(over="ignore"):
            cast = array.astype(self.dtype, copy=False)
        if np.isinf(cast).any() and not np.isinf(array).any():
            raise JComposerError(f"{name} holds values beyond {self.dtype}. Choose bfloat16 or float32.")
        return cast

    def __iter__(self) -> Iterator[str]:
        return iter(self.links)

    def __len__(self) -> int:
        return len(self.links)

    def whole(self, convert: Callable[[np.ndarray], Any] = np.asarray) -> dict[str, Any]:
        """All entries at once. Tied weights are one object."""
        names = {link: name for name, link in self.links.items()}
        values = {link: convert(self[name]) for link, name in names.items()}
        return {name: values[link] for name, link in self.links.items()}

    def tensors(self) -> dict[str, Any]:
        return self.whole(as_tensor)


def as_tensor(array: np.ndarray) -> Any:
    torch = import_torch()
    if array.dtype.name == "bfloat16":  # which NumPy knows only as an extension
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def save_torch(content: Any, path: Path) -> None:
    try:
        with marked_path(path) as marked:
            import_torch().save(content, marked)
    except RuntimeError as error:  # how its own writer reports a fault of the disk
        raise OSError(errno.EIO, "PyTorch could not write it. Check the free space on the disk") from error


def import_torch() -> Any:
    try:
        import torch
    except ModuleNotFoundError:
        raise JComposerError(
            "This needs PyTorch: pip install torch. Export to .safetensors works without it."
        ) from None
    return torch


def _parse_dtype(dtype: Any) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.").lower()
    if (name := _DTYPES.get(name, name)) not in _DTYPES.values():
        raise JComposerError(f"dtype: {dtype!r} is not a type for weights. Choose float32, bfloat16 or float16.")
    return jnp.dtype(name)
