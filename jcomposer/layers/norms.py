"""Batch norm that keeps PyTorch's running statistics."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

__all__ = ["BatchNorm"]


class BatchNorm(nnx.BatchNorm):
    """`nnx.BatchNorm` over the last axis, with PyTorch's momentum and its unbiased running variance."""

    def __init__(self, num_features: int, *, momentum: float = 0.9, **options: Any) -> None:
        super().__init__(num_features, momentum=momentum, **options)

    def __call__(self, x: Any, use_running_average: bool | None = None, *, mask: Any = None) -> jax.Array:
        running = self.use_running_average if use_running_average is None else use_running_average
        kept = self.momentum * self.var[...]
        y = super().__call__(x, use_running_average, mask=mask)
        if not running:
            count = math.prod(x.shape[:-1]) if mask is None else jnp.broadcast_to(mask, x.shape)[..., 0].sum()
            self.var[...] = kept + (self.var[...] - kept) * (count / jnp.maximum(count - 1, 1))
        return y
