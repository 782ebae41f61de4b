"""Batch norm over a single value, which its own statistics would turn into 0 whatever it holds."""

from typing import Any

import jax
from flax import nnx

from ...utils.errors import warn
from .modules import extend

__all__ = ["guard_batch_norms"]


def guard_batch_norms(model: nnx.Module) -> None:
    """Changes `model` in place."""
    for _, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, nnx.BatchNorm) and layer.axis_name is None:
            extend(layer, _GuardedBatchNorm)


class _GuardedBatchNorm(nnx.BatchNorm):
    def __call__(self, x: jax.Array, *args: Any, **options: Any) -> jax.Array:
        if x.size != self.num_features:
            return super().__call__(x, *args, **options)
        mode, given = self.use_running_average, options.pop("use_running_average", None)
        if args and isinstance(args[0], bool):
            given, args = args[0], args[1:]
        if not (mode if given is None else given):
            warn("Batch norm gets a batch or microbatch of one row, for which it uses its running statistics.")
        self.use_running_average = True
        y = super().__call__(x, *args, **options)
        self.use_running_average = mode
        return y
