"""What rewrites share: changing how a layer computes, standing in for one, and counting layers in call order."""

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

from flax import nnx

from ..core.errors import warn
from .surgery import call_order

__all__ = ["copy_settings", "extend", "in_call_order", "layers_by_path", "trace_order"]

Mixin = TypeVar("Mixin", bound=nnx.Module)

_SETTINGS = (
    "in_features",
    "out_features",
    "use_bias",
    "param_dtype",
    "kernel_size",
    "strides",
    "padding",
    "input_dilation",
    "kernel_dilation",
    "feature_group_count",
)


def extend(layer: Any, mixin: type[Mixin]) -> Mixin:
    """Puts `mixin`'s methods before the layer's own, in place. It keeps its paths, its settings and its type."""
    object.__setattr__(layer, "__class__", _extended(layer.__class__, mixin))
    return layer


@functools.cache  # one class a pair, or equal models would compile twice
def _extended(cls: type, mixin: type) -> type:
    return mixin if issubclass(mixin, cls) else type(mixin.__name__, (mixin, cls), {"__module__": mixin.__module__})


def copy_settings(wrapper: nnx.Module, layer: nnx.Module) -> None:
    """So that a parent can still read `out_features` and the like."""
    for name in _SETTINGS:
        if hasattr(layer, name):
            setattr(wrapper, name, getattr(layer, name))


def layers_by_path(model: nnx.Module) -> dict[str, Any]:
    """Under the paths that `call_order` uses. A shared layer appears once."""
    return {".".join(map(str, path)): layer for path, layer in nnx.iter_modules(model)}


def trace_order(model: nnx.Module, sample: Any) -> list[str]:
    """`call_order` for one input or a tuple of them. Without any, it warns and knows no order."""
    if sample is None:
        warn("Layers are counted in the order of their names. Pass an input as sample= to count them as they run.")
        return []
    return call_order(model, *(sample if isinstance(sample, tuple) else (sample,)))


def in_call_order(paths: Iterable[str], order: Iterable[str]) -> list[str]:
    """`paths`, by when a layer at or under each first comes in `order`. Those that never do come first."""
    called = list(order)

    def position(path: str) -> int:
        return next((index for index, layer in enumerate(called) if f"{layer}.".startswith(f"{path}.")), -1)

    return sorted(paths, key=position)
