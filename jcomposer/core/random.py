"""Keys by name, so that adding one consumer of randomness changes no other's draws."""

import zlib

import jax

__all__ = ["named_key"]


def named_key(key: jax.Array, name: str) -> jax.Array:
    return jax.random.fold_in(key, zlib.crc32(name.encode()))
