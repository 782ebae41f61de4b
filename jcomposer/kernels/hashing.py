"""Dropout's mask as a hash of each element's index, which a kernel can compute for any tile."""

import jax
import jax.numpy as jnp

__all__ = ["is_kept"]


def is_kept(index: jax.Array, salt: jax.Array, rate: float) -> jax.Array:
    """Two multiply-xorshift rounds on 32 bits."""
    bits = (index ^ (index >> 16)) * jnp.uint32(0x7FEB352D) + salt
    bits = (bits ^ (bits >> 15)) * jnp.uint32(0x846CA68B)
    return bits ^ (bits >> 16) >= jnp.uint32(int(rate * 2**32))
