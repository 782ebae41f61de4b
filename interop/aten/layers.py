"""PyTorch's standard layers as Flax's, so that methods, Muon, fp8 and the tensor axis find them as in any model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from torch import nn

from jcomposer.core.paths import TORCH_NAMES
from jcomposer.layers import BatchNorm, Dropout, MaxPool
from jcomposer.models.gpt2 import Conv1D

from .images import convolve
from .operators import Rule

__all__ = ["RULES", "WITHOUT_WEIGHTS", "flax_layer", "is_rewritten", "variable_of"]

_STOCK = (nnx.Linear, nnx.Conv, nnx.Embed, nnx.BatchNorm, nnx.LayerNorm, nnx.GroupNorm, nnx.Dropout, MaxPool)


def flax_layer(module: Any, rngs: nnx.Rngs, *, is_tied: bool, is_alias: bool) -> nnx.Module | None:
    """The counterpart of a standard layer, with no values in its variables yet.

    Args:
        is_tied: Whether another layer has one of its weights too, which must then keep PyTorch's layout.
        is_alias: Whether that other layer stores it.
    """
    if _is_plain(module, nn.Dropout):
        return Dropout(module.p, rngs=rngs) if module.p else None
    if _is_plain(module, nn.MaxPool2d) and not (module.ceil_mode or module.return_indices or module.dilation != 1):
        return MaxPool(module.kernel_size, module.stride, module.padding)
    if module._parameters.get("weight") is None or is_alias or (is_tied and not isinstance(module, nn.Embedding)):
        return None
    outline = _with_weights(module)
    return outline and nnx.clone(outline)


@functools.cache  # a model has many layers of a few sizes
def _outline(kind: Callable[..., nnx.Module], *args: Any, **options: Any) -> nnx.Module:
    return nnx.eval_shape(lambda: kind(*args, **options, rngs=nnx.Rngs(0)))


def _with_weights(module: Any) -> nnx.Module | None:
    shape, use_bias = module.weight.shape, getattr(module, "bias", None) is not None
    if _is_plain(module, nn.Linear) and type(module).__name__ != "NonDynamicallyQuantizableLinear":  # never called
        return _outline(nnx.Linear, shape[1], shape[0], use_bias=use_bias)
    if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return _outline(Conv1D, shape[0], shape[1], 0)
    if any(_is_plain(module, kind) for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d)) and module.padding_mode == "zeros":
        sides = np.reshape(module._reversed_padding_repeated_twice, (-1, 2))[::-1].tolist()
        sizes = module.in_channels, module.out_channels, module.kernel_size, module.stride
        options = {"kernel_dilation": module.dilation, "feature_group_count": module.groups, "use_bias": use_bias}
        if all(low == high for low, high in sides):
            padding = tuple(low for low, _ in sides)
            return _outline(nnx.Conv, *sizes, padding=padding, conv_general_dilated=convolve, **options)
    if isinstance(module, nn.Embedding):
        return _outline(nnx.Embed, shape[0], shape[1])
    norm: dict[str, Any] = {"epsilon": getattr(module, "eps", None), "use_bias": use_bias}
    if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats and module.momentum:
        # A table's raw columns may have a variance far below their squared mean, which the fast formula rounds away.
        norm["use_fast_variance"] = not isinstance(module, nn.BatchNorm1d)
        return _outline(BatchNorm, shape[0], momentum=1 - module.momentum, **norm)
    if isinstance(module, nn.LayerNorm) and len(shape) == 1:
        return _outline(nnx.LayerNorm, shape[0], **norm)
    if isinstance(module, nn.GroupNorm):
        return _outline(nnx.GroupNorm, shape[0], module.num_groups, use_fast_variance=False, **norm)
    return None


def _is_plain(module: Any, kind: Any) -> bool:
    """Whether it does only what `kind` does, so that a method may put another layer in its place."""
    is_stock = isinstance(module, kind) and type(module).forward is kind.forward and "forward" not in vars(module)
    return is_stock and not (module._forward_hooks or module._forward_pre_hooks or module._modules)


def variable_of(layer: Any, name: str) -> tuple[str, tuple[int, ...]]:
    """What a layer calls PyTorch's tensor `name`, and the order that turns its axes into PyTorch's, if they differ."""
    known = TORCH_NAMES if isinstance(layer, _STOCK) else {}
    own = next((own for own, theirs in known.items() if theirs == name and hasattr(layer, own)), name)
    if own != "kernel" or isinstance(layer, Conv1D):
        return own, ()
    rank = 2 + len(getattr(layer, "kernel_size", ()))
    return own, (rank - 1, rank - 2, *range(rank - 2))


def is_rewritten(layer: Any) -> bool:
    """Whether a method has changed what a standard layer computes from its weights."""
    mixins = (kind.__module__.startswith("jcomposer.methods.") for kind in type(layer).__mro__)
    return not isinstance(layer, _STOCK) or (any(mixins) and not isinstance(layer, nnx.BatchNorm))


def _batch_norm(layer: Any, x: jax.Array, *rest: Any) -> Any:
    y = layer(x, use_running_average=False)
    return y, None, None, layer.mean[...], layer.var[...]


def _layer_norm(layer: Any, x: jax.Array, *_: Any) -> Any:
    return layer(x), None, None


WITHOUT_WEIGHTS = ("max_pool2d_with_indices", "native_dropout")
# Each stands in for its operator's rule, where a layer calls that operator with its own weights.
RULES: dict[str, Rule] = {
    "_native_batch_norm_legit_functional": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda layer, x, *_: (layer(x, use_running_average=True), None, None),
    "addmm": lambda layer, _, x, weight: layer(x),
    "convolution": lambda layer, x, *_: layer(x),
    "linear": lambda layer, x, *_: layer(x),
    "max_pool2d_with_indices": lambda layer, x, *_: (layer(x), None),
    "native_dropout": lambda layer, x, rate, train: (layer(x, deterministic=train is False), None),
    "native_group_norm": _layer_norm,
    "native_layer_norm": _layer_norm,
}
