"""Dropout whose mask costs a few integer operations an element."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..kernels.hashing import is_kept

__all__ = ["Dropout"]


class Dropout(nnx.Dropout):
    """`nnx.Dropout` with a keyed hash of each element's index in place of Threefry's twenty rounds.

    Like Flax's, the mask is the same on any platform and under any sharding.
    """

    def __call__(self, inputs: Any, *, deterministic: bool | None = None, rngs: Any = None) -> jax.Array:
        off = self.deterministic if deterministic is None else deterministic
        if off or self.rate in (0, 1) or self.broadcast_dims or rngs is not None or self.rngs is None:
            return super().__call__(inputs, deterministic=deterministic, rngs=rngs)
        start, salt = self._draw(inputs.shape)
        index = jnp.arange(math.prod(inputs.shape[1:]), dtype=jnp.uint32).reshape(inputs.shape[1:])
        return jnp.where(is_kept(index + start, salt, self.rate), inputs / (1 - self.rate), 0)

    def seeds(self, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
        """In place of a call, for a kernel that makes the mask itself: `is_kept`'s arguments at `[..., 0]`."""
        start, salt = (x[..., 0] for x in self._draw(shape))
        index = shape[-1] * jnp.arange(math.prod(shape[1:-1]), dtype=jnp.uint32).reshape(shape[1:-1])
        return index + start, jnp.broadcast_to(salt, shape[:-1])

    def _draw(self, shape: tuple[int, ...]) -> jax.Array:
        """Each row has keys of its own, so no index outgrows 32 bits."""
        assert self.rngs is not None
        return jax.random.bits(self.rngs(), (2, *shape[:1], *[1] * len(shape[1:])), jnp.uint32)
