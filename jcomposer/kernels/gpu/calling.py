"""What the Pallas kernels share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

__all__ = ["call", "dot"]


def call(kernel: Callable[..., None], *operands: Any, warps: int, stages: int, **options: Any) -> Any:
    """Through Triton, which serves every GPU from Ampere on. `options` are those of `pallas_call`."""
    settings = triton.CompilerParams(num_warps=warps, num_stages=stages)
    return pl.pallas_call(kernel, compiler_params=settings, **options)(*operands)


def dot(left: jax.Array, right: jax.Array, axes: tuple[int, int] = (1, 0)) -> jax.Array:
    """The product of two tiles over one axis of each, in the type of `right`, and summed in 32 bits."""
    dimensions = ((axes[:1], axes[1:]), ((), ()))
    return jax.lax.dot_general(left.astype(right.dtype), right, dimensions, preferred_element_type=jnp.float32)
