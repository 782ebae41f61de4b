"""JAX's random keys and small draws, bit for bit (Salmon et al. 2011, "Parallel random numbers").

XLA would compile a loop for each, and those of dropout alone take it longer than the rest of a transformer's step.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from .compiler import launch
from .language import Value, loop
from .memory import U32, Ref

__all__ = ["draw_for"]

_MOST_NUMBERS = 4096  # the kernel makes one at a time
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY, _WORD = 0x1BD11BDA, 2**32 - 1


def draw_for(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
    """What stands in for an equation that makes keys or 32-bit words from one key of JAX's default kind."""
    if equation.primitive.name not in ("random_fold_in", "random_split", "random_bits"):
        return None
    avals: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    key, *others, like = avals
    is_default = str(key.dtype) == "key<fry>" and jax.config.values.get("jax_threefry_partitionable", True)
    is_small = 0 < math.prod(like.shape) <= _MOST_NUMBERS and not any(x.shape for x in (key, *others))
    return functools.partial(_draw, like) if is_default and is_small and like.dtype in (key.dtype, U32) else None


def _draw(like: Any, key: jax.Array, first: Any = 0) -> jax.Array:
    shape = like.shape if (are_words := like.dtype == U32) else (*like.shape, 2)
    operands = jax.random.key_data(key), jax.numpy.asarray(first, U32)
    drawn = launch(_threefry, jax.ShapeDtypeStruct(shape, U32), *operands, are_words=are_words)
    return drawn if are_words else jax.random.wrap_key_data(drawn, impl="threefry2x32")


def _threefry(drawn: Ref, key: Ref, first: Ref, *, are_words: bool) -> None:
    """A key is the hash of a counter, and a word is the exclusive or of that hash's halves."""
    drawn = drawn.reshape(-1, 1 if are_words else 2)
    for index in loop(len(drawn)):
        x, y = _hashed(key[0].read(), key[1].read(), first.read() + index)
        for place, word in enumerate([x ^ y] if are_words else [x, y]):
            drawn[index, place] = word


def _hashed(high: Value, low: Value, counter: Value) -> tuple[Value, Value]:
    """In 64-bit registers, of which only the low half counts."""
    keys, x, y = (high, low, high ^ low ^ _PARITY), high, low + counter
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x, y = x + y, y & _WORD
            y = (y << bits | y >> 32 - bits) ^ x
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return x, y
