"""Finding a model's layers by path, and changing how one computes."""

import functools
import glob
from typing import Any, TypeVar

from flax import nnx

__all__ = ["extend", "layers_by_path", "tensor_plan_of"]

Mixin = TypeVar("Mixin", bound=nnx.Module)


def layers_by_path(model: nnx.Module) -> dict[str, Any]:
    """Under the paths that name their variables. A shared layer appears once."""
    return {".".join(map(str, path)): layer for path, layer in nnx.iter_modules(model)}


def tensor_plan_of(model: nnx.Module) -> dict[str, str]:
    """The `tensor_plan` of every layer that has one, as globs from the model's root. An outer layer's come first."""
    return {
        f"{glob.escape(path)}.{pattern}".lstrip("."): style
        for path, layer in sorted(layers_by_path(model).items())
        for pattern, style in getattr(layer, "tensor_plan", {}).items()
    }


def extend(layer: Any, mixin: type[Mixin]) -> Mixin:
    """Puts `mixin`'s methods before the layer's own, in place. It keeps its paths, its settings and its type."""
    object.__setattr__(layer, "__class__", _extended(layer.__class__, mixin))
    return layer


@functools.cache  # one class a pair, or equal models would compile twice
def _extended(cls: type, mixin: type) -> type:
    return mixin if issubclass(mixin, cls) else type(mixin.__name__, (mixin, cls), {"__module__": mixin.__module__})
