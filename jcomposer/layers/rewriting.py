"""What rewrites share: standing in for a layer, and counting layers in call order."""

from collections.abc import Iterable
from typing import Any

from flax import nnx

from ..utils.errors import warn
from .surgery import call_order

__all__ = ["copy_settings", "in_call_order", "trace_order"]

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


def copy_settings(wrapper: nnx.Module, layer: nnx.Module) -> None:
    """So that a parent can still read `out_features` and the like."""
    for name in _SETTINGS:
        if hasattr(layer, name):
            setattr(wrapper, name, getattr(layer, name))


def trace_order(model: nnx.Module, sample: Any) -> list[str]:
    """`call_order` for one input or a tuple of them. Without any, it warns and knows no order."""
    if sample is None:
        warn("Layers are ordered by their names. Pass an input as sample= to order them as the model calls them.")
        return []
    return call_order(model, *(sample if isinstance(sample, tuple) else (sample,)))


def in_call_order(paths: Iterable[str], order: Iterable[str]) -> list[str]:
    """`paths`, by when a layer at or under each first comes in `order`. Those that never do come first."""
    called = list(order)

    def position(path: str) -> int:
        return next((index for index, layer in enumerate(called) if f"{layer}.".startswith(f"{path}.")), -1)

    return sorted(paths, key=position)
