"""Dropout whose mask costs a few integer operations an element."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

__all__ = ["Dropout"]


class Dropout(nnx.Dropout):
    """`nnx.Dropout` with a keyed hash of each element's index in place of Threefry's twenty rounds.

    Like Flax's, the mask is the same on any platform and under any sharding.
    """

    def __call__(self, inputs: Any, *, deterministic: bool | None = None, rngs: Any = None) -> jax.Array:
        off = self.deterministic if deterministic is None else deterministic
        if off or self.rate in (0, 1) or self.broadcast_dims or rngs is not None or self.rngs is None:
            return super().__call__(inputs, deterministic=deterministic, rngs=rngs)
        kept = _random_bits(self.rngs(), inputs.shape) >= jnp.uint32(int(self.rate * 2**32))
        return jnp.where(kept, inputs / (1 - self.rate), 0)


def _random_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Two keyed multiply-xorshift rounds. Each row has keys of its own, so no index outgrows 32 bits."""
    first, second = jax.random.bits(key, (2, *shape[:1], *[1] * len(shape[1:])), jnp.uint32)
    index = jnp.arange(math.prod(shape[1:]), dtype=jnp.uint32).reshape(shape[1:])
    bits = index + first
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x7FEB352D) + second
    bits = (bits ^ (bits >> 15)) * jnp.uint32(0x846CA68B)
    return bits ^ (bits >> 16)
