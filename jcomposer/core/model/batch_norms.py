"""Batch norm over a single value, which its own statistics would turn into 0 whatever it holds."""

from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from ...utils.errors import warn
from .modules import extend

__all__ = ["guard_batch_norms", "guard_linen_batch_norm"]

_WARNING = "Batch norm gets a batch or microbatch of one row, for which it uses its running statistics."


def guard_batch_norms(model: nnx.Module) -> None:
    """Changes `model` in place."""
    for _, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, nnx.BatchNorm) and layer.axis_name is None:
            extend(layer, _GuardedBatchNorm)


def guard_linen_batch_norm(call: Any, args: Any, options: Any, context: Any) -> Any:
    """For `linen.intercept_methods`."""
    layer = context.module
    is_norm = type(layer) is linen.BatchNorm and context.method_name == "__call__" and layer.axis_name is None
    if not (is_norm and args and args[0].size == np.take(args[0].shape, layer.axis).prod()):
        return call(*args, **options)
    mode = layer.use_running_average
    if not (mode or any(args[1:2]) or options.get("use_running_average")):
        warn(_WARNING)
    object.__setattr__(layer, "use_running_average", None)  # Linen refuses a mode that is given twice
    y = call(args[0], **options | {"use_running_average": True})
    object.__setattr__(layer, "use_running_average", mode)
    return y


class _GuardedBatchNorm(nnx.BatchNorm):
    def __call__(self, x: jax.Array, *args: Any, **options: Any) -> jax.Array:
        if x.size != self.num_features:
            return super().__call__(x, *args, **options)
        mode, given = self.use_running_average, options.pop("use_running_average", None)
        if args and isinstance(args[0], bool):
            given, args = args[0], args[1:]
        if not (mode if given is None else given):
            warn(_WARNING)
        self.use_running_average = True
        y = super().__call__(x, *args, **options)
        self.use_running_average = mode
        return y
