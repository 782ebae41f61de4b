"""Short digests of arrays and of programs, to tell whether they have changed."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .paths import path_name

__all__ = ["HASHED_BYTES", "fingerprint", "fingerprint_jaxpr", "fingerprint_program"]

HASHED_BYTES = 2**28  # of a larger array, evenly spaced rows stand for the rest


def fingerprint(tree: Any) -> str:
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(tree):
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        array = np.atleast_1d(jax.device_get(jax.random.key_data(leaf) if is_key else leaf))
        digest.update(f"{path_name(path)} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array[:: 1 + array.nbytes // HASHED_BYTES]).view(np.uint8).data)
    return digest.hexdigest()[:12]


def fingerprint_program(function: Callable[..., Any], *shapes: Any) -> str:
    """Of what `function` computes, with the constants that it closes over. Other versions of JAX may differ."""
    return fingerprint_jaxpr(jax.make_jaxpr(function)(*shapes))


def fingerprint_jaxpr(program: Any) -> str:
    text = re.sub(r"0x[0-9a-f]+| at [^\s\]]+:\d+", "", str(program))  # addresses and line numbers
    return fingerprint([np.frombuffer(text.encode(), np.uint8), *_constants(program)])


def _constants(program: Any) -> Iterator[Any]:
    """A jitted function inside it keeps its own."""
    yield from getattr(program, "consts", ())
    for equation in getattr(program, "eqns", ()):
        for inner in jax.tree.leaves(equation.params):
            yield from _constants(inner)
