"""Keys by name, so that adding one consumer of randomness changes no other's draws."""

import zlib
from typing import Any

import jax
from flax import nnx

from ..utils.errors import ConfigError

__all__ = ["named_key", "needs_key", "traced_rngs"]


def named_key(key: jax.Array, name: str) -> jax.Array:
    return jax.random.fold_in(key, zlib.crc32(name.encode()))


def needs_key(key: jax.Array | None) -> jax.Array:
    if key is None:
        raise ConfigError("this function draws random numbers. Pass key=, or the values that it would draw.")
    return key


def traced_rngs(seed: int | jax.Array) -> nnx.Rngs:
    """`nnx.Rngs(seed)`, for a model that is built while tracing."""
    rngs = nnx.Rngs(seed)
    rngs.default.count = _Count(rngs.default.count[...], tag="default")
    return rngs


class _Count(nnx.RngCount):
    """Flax's asks a tracer for its sharding at each draw, and JAX walks the whole trace so far to word its refusal."""

    def __setitem__(self, index: Any, value: Any) -> None:
        self.set_value(value)
