import re

import jax
import jax.numpy as jnp
import numpy as np

from jcomposer.kernels import accelerate
from tests.support import case

# The largest error that a kernel may have, over the largest value of XLA's result.
ERRORS = {"float32": 1e-5, "bfloat16": 2**-7}


def seeds(quick, total):
    return [case(seed, is_quick=seed < quick) for seed in range(total)]


def kernels_in(lowered):
    return set(re.findall(r"@jcomposer_(\w+)_\w{32}", lowered.as_text()))


def with_gradients(function):
    """Of a loss that weighs every output differently."""

    def run(*inputs):
        y, pullback = jax.vjp(function, *inputs)
        return y, pullback(jnp.cos(jnp.arange(y.size) * 0.7).reshape(y.shape).astype(y.dtype))

    return run


def both(function, *inputs):
    """The results with kernels and without, and the kernels' names."""
    lowered = jax.jit(accelerate(function)).lower(*inputs)
    return lowered.compile()(*inputs), jax.jit(function)(*inputs), kernels_in(lowered)


def assert_matches_xla(function, *inputs, error=None):
    """Returns the kernels' names."""
    ours, xla_s, kernels = both(function, *inputs)
    for actual, expected in zip(*map(jax.tree.leaves, (ours, xla_s)), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        allowed = error or ERRORS.get(expected.dtype.name, 0)
        actual, expected = np.float64(actual), np.float64(expected)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed * np.abs(expected).max())
    return kernels


def normal(rng, *shape, dtype="float32"):
    return jnp.asarray(rng.normal(size=shape), dtype)
