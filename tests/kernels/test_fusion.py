"""Elementwise functions and reductions against XLA's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from jcomposer.kernels import accelerate
from tests.kernels.support import assert_matches_xla, both, normal, seeds, with_gradients
from tests.support import assert_same_bits

UNARY = (nnx.relu, nnx.gelu, nnx.silu, nnx.leaky_relu, nnx.elu, nnx.softmax, nnx.hard_swish, jnp.tanh, jnp.abs, jnp.sin)
BINARY = (jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum, lambda a, b: jnp.where(a > b, a, 2 * b))
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-30, 1e30, -1e30, 88.7, 88.8, -87.0, 0.349, 0.351, 3.3e38]


@pytest.mark.parametrize("seed", seeds(9, 90))
def test_a_random_program_and_its_gradient(seed, on_each_processor):
    rng = np.random.default_rng(seed)
    shape = (*rng.integers(1, 7, rng.integers(1, 4)).tolist(), int(rng.integers(8, 60)))
    shapes = [shape, shape, *(np.where(rng.random(len(shape)) < 0.5, shape, 1) for _ in range(2))]

    def program(*values):
        random, values = np.random.default_rng(seed), list(values)
        for _ in range(12):
            a, b = (values[index] for index in random.integers(len(values), size=2))
            axes = tuple(np.flatnonzero(random.random(len(shape)) < 0.6).tolist())
            changes = (*UNARY, lambda x, axes=axes: x.mean(axes, keepdims=True), lambda x: x.max(-1, keepdims=True))
            values.append(random.choice(BINARY)(values[-1] * 0.5 + a, random.choice(changes)(b)))
        return values[0] + values[-1] + values[-3]

    inputs = [normal(rng, *each) for each in shapes]
    assert "fused" in assert_matches_xla(with_gradients(program), *inputs, error=5e-5)


NORMS = {
    "batch": nnx.BatchNorm,
    "instance": nnx.InstanceNorm,
    "layer": nnx.LayerNorm,
    "rms": nnx.RMSNorm,
    "group": lambda features, **options: nnx.GroupNorm(features, 1, **options),
}


@pytest.mark.parametrize("seed", seeds(5, 30))
def test_a_norm_with_its_residual_and_activation(seed, on_each_processor):
    rng = np.random.default_rng(seed)
    shape = (*rng.integers(2, 30, 3).tolist(), int(rng.integers(8, 100)))
    norm = list(NORMS.values())[seed % len(NORMS)](shape[-1], rngs=nnx.Rngs(0))
    graph, params, rest = nnx.split(norm, nnx.Param, ...)

    def unit(params, x, skip):
        return nnx.silu(nnx.merge(graph, params, rest, copy=True)(x) + skip)

    inputs = params, normal(rng, *shape) + 1, normal(rng, *shape)
    assert "fused" in assert_matches_xla(with_gradients(unit), *inputs, error=5e-5)


def test_a_batch_norm_with_its_residual_and_activation_takes_two_passes_each_way(monkeypatch):
    monkeypatch.setattr("jcomposer.kernels.choices.SMALLEST", 1000)  # or the channels' scales get kernels too
    graph, params, rest = nnx.split(nnx.BatchNorm(16, rngs=nnx.Rngs(0)), nnx.Param, ...)

    def unit(params, x, skip):
        return nnx.relu(nnx.merge(graph, params, rest, copy=True)(x) + skip)

    def both_ways(*inputs):
        y, pullback = jax.vjp(unit, *inputs)
        return pullback(y[::-1])

    x = jnp.ones((4, 5, 5, 16))
    assert jax.jit(accelerate(both_ways)).lower(params, x, x).as_text().count("@jcomposer_fused") == 4


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "function", [lax.exp, lax.tanh, lax.logistic, lax.rsqrt, lambda x: x**-3, lax.erf, lax.erfc], ids=range(7)
)
def test_functions_are_right_to_a_few_bits_everywhere(function, seed, on_each_processor):
    sweep = np.geomspace(1e-9, 86, 5000)
    x = np.float32([*sweep, *-sweep, *SPECIAL, 1, 1]).reshape(-1, 16)
    ours, _, kernels = both(function, x)
    with jax.enable_x64(), np.errstate(all="ignore"):
        exact = np.asarray(function(np.float64(x)).astype(np.float32))
    assert kernels
    np.testing.assert_allclose(ours, exact, rtol=5e-6 if function is lax.erfc else 5e-7, atol=2e-38)


@pytest.mark.parametrize("seed", range(3))
def test_bfloat16_rounds_to_even_and_keeps_nan(seed, on_each_processor):
    halves = np.arange(2**7, 2**15 - 2**7, 5, dtype=np.uint32)[:6400, None] << 16
    x = np.append((halves + np.uint32([0x7FFF, 0x8000, 0x8001])).view(np.float32), [*SPECIAL, 1]).astype(np.float32)
    x = np.append(x, np.uint32(0x7FFFFFFF).view(np.float32)).reshape(-1, 16)
    ours, _, kernels = both(lambda x: x.astype(jnp.bfloat16), x)
    assert kernels
    with np.errstate(invalid="ignore"):
        assert_same_bits(np.float32(ours), np.float32(x.astype(jnp.bfloat16)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_value_that_is_computed_again_has_the_same_bits(dtype):
    """A maximum's gradient goes to the operand that equals it, and would be lost if they rounded apart."""

    def gradient(x, scale, shift):
        y, pullback = jax.vjp(lambda shift: jnp.maximum(x * scale + shift, -100), shift)
        return pullback(jnp.isfinite(y).astype(dtype))

    rng = np.random.default_rng(0)
    (ours,), _, kernels = both(gradient, *(normal(rng, 50, 20, dtype=dtype) for _ in range(3)))
    assert kernels
    assert (ours == 1).all()


@pytest.mark.parametrize("donated", [(), (0,)])
def test_an_update_in_place_spares_what_is_still_needed(donated):
    def update(state, gradient):
        moment = 0.9 * state[1] + gradient
        new = [jnp.where(gradient.sum() > 0, *pair) for pair in zip((state[0] - moment, moment), state, strict=True)]
        return new, jnp.where(gradient > 1, gradient, state[0]), state[1][::-1]

    rng = np.random.default_rng(0)
    state, gradient = [normal(rng, 9, 30) for _ in range(2)], normal(rng, 9, 30) + 1
    expected, before = jax.jit(update)(state, gradient), jax.tree.map(np.array, state)
    lowered = jax.jit(accelerate(update), donate_argnums=donated).lower(state, gradient)
    assert "output_operand_alias" in lowered.as_text()
    np.testing.assert_allclose(*map(jax.tree.leaves, (lowered.compile()(state, gradient), expected)), atol=1e-6)
    if not donated:
        assert_same_bits(state, before)
