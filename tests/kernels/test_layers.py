"""Convolutions, pools and products against XLA's, on random shapes, with their gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from jcomposer.kernels.compiler import compiling_kernels
from jcomposer.kernels.matmul import dot
from jcomposer.kernels.repeats import distinct_rows
from tests.kernels.support import assert_matches_xla, both, normal, seeds, with_gradients
from tests.support import assert_same_bits, long

NHWC = ("NHWC", "HWIO", "NHWC")
conv = functools.partial(lax.conv_general_dilated, dimension_numbers=NHWC)


def draw(rng, low, high, count=None):
    return rng.integers(low, high + 1, count).tolist()


def dtype_of(seed):
    return "bfloat16" if seed % 5 == 4 else "float32"


@pytest.mark.parametrize("seed", seeds(9, 90))
def test_any_convolution(seed, on_each_processor):
    rng = np.random.default_rng(seed)
    groups, spread = (draw(rng, 2, 3), (1, 1)) if rng.random() < 0.3 else (1, draw(rng, 1, 1 + seed % 4 // 2, 2))
    taps, dilation = draw(rng, 1, 5, 2), draw(rng, 1, 1 + seed % 2, 2)
    strides = draw(rng, 1, 3, 2) if max(spread) == 1 else (1, 1)
    padding = [draw(rng, -1, 3, 2) for _ in taps]
    sizes = [
        max(1, (n - 1) * d + 1 - sum(pad)) + draw(rng, 1, 9) for n, d, pad in zip(taps, dilation, padding, strict=True)
    ]
    inputs, outputs = draw(rng, 1, int(rng.choice([6, 40, 90])), 2)
    x = normal(rng, draw(rng, 1, 7), *sizes, groups * inputs, dtype=dtype_of(seed))
    kernel = normal(rng, *taps, inputs, groups * outputs, dtype=x.dtype)
    settings = {"lhs_dilation": spread, "rhs_dilation": dilation, "feature_group_count": groups}
    function = functools.partial(conv, window_strides=strides, padding=padding, **settings)
    assert {"convolve", "kernel_gradient"} <= assert_matches_xla(with_gradients(function), x, kernel)


@pytest.mark.parametrize("seed", seeds(5, 30))
def test_winograd_s_convolution(seed, on_each_processor):
    rng = np.random.default_rng(seed)
    inputs, outputs = draw(rng, 1, int(rng.choice([20, 150])), 2)
    x = normal(rng, draw(rng, 12, 30), *draw(rng, 11, 22, 2), inputs, dtype=dtype_of(seed))
    function = functools.partial(conv, window_strides=(1, 1), padding=[draw(rng, 0, 2, 2) for _ in range(2)])
    kernel = normal(rng, 3, 3, inputs, outputs, dtype=x.dtype)
    assert "transform_kernel" in assert_matches_xla(with_gradients(function), x, kernel)


def test_a_convolution_that_asks_for_precision_goes_without_winograd():
    rng, function = np.random.default_rng(0), functools.partial(conv, window_strides=(1, 1), padding="SAME")
    x, kernel = normal(rng, 16, 16, 16, 4), normal(rng, 3, 3, 4, 4)
    assert "transform_kernel" in both(function, x, kernel)[2]
    assert both(functools.partial(function, precision="highest"), x, kernel)[2] == {"convolve"}


@pytest.mark.parametrize("seed", seeds(5, 30))
def test_a_depthwise_convolution(seed, on_each_processor):
    rng = np.random.default_rng(seed)
    channels, taps = draw(rng, 2, 70), draw(rng, 1, 7, 2)
    x = normal(rng, draw(rng, 1, 9), *draw(rng, 1, 30, 2), channels, dtype=dtype_of(seed))
    settings = {"window_strides": draw(rng, 1, 3, 2), "rhs_dilation": draw(rng, 1, 2, 2), "padding": "SAME"}
    function = with_gradients(functools.partial(conv, **settings, feature_group_count=channels))
    kernels = assert_matches_xla(function, x, normal(rng, *taps, 1, channels, dtype=x.dtype))
    assert {"depthwise", "depthwise_gradient"} <= kernels


@pytest.mark.parametrize(
    ("x", "kernel", "layout", "stride"),
    [
        ((5, 1, 1, 20), (3, 3, 20, 9), NHWC, 1),
        ((5, 2, 2, 20), (3, 3, 20, 9), NHWC, 2),
        ((3, 9, 7, 20), (1, 1, 20, 70), NHWC, 1),
        ((3, 5, 9, 8), (7, 5, 3, 2), ("NCHW", "OIHW", "NCHW"), 2),
        ((3, 30, 5), (4, 5, 18), ("NWC", "WIO", "NWC"), 2),
        ((3, 5, 30), (18, 5, 4), ("NCW", "OIW", "NCW"), 1),
        long((9, 8, 5, 3), (5, 3, 2, 7), ("HWCN", "IHWO", "WNCH"), 2),
        long((2, 5, 5, 600), (3, 3, 600, 300), NHWC, 2),
        long((90, 32, 32, 16), (3, 3, 16, 16), NHWC, 1),
    ],
    ids=str,
)
def test_tiny_images_large_kernels_and_other_layouts(x, kernel, layout, stride):
    rng, strides = np.random.default_rng(0), (stride,) * (len(x) - 2)
    function = functools.partial(conv, window_strides=strides, padding="SAME", dimension_numbers=layout)
    assert assert_matches_xla(with_gradients(function), normal(rng, *x), normal(rng, *kernel))


def test_what_has_no_kernel_stays_with_xla():
    def volume(x, kernel):
        return conv(x, kernel, (1, 1, 1), "SAME", dimension_numbers=("NDHWC", "DHWIO", "NDHWC"))

    def plain(x, kernel):
        return conv(x, kernel, (1, 1), "SAME")

    assert not both(volume, jnp.ones((2, 4, 4, 4, 3)), jnp.ones((3, 3, 3, 3, 4)))[2]
    assert not both(plain, jnp.ones((2, 4, 4, 3), "float16"), jnp.ones((3, 3, 3, 4), "float16"))[2]
    assert not both(plain, jnp.ones((0, 4, 4, 3)), jnp.ones((3, 3, 3, 4)))[2]


@pytest.mark.parametrize("seed", seeds(5, 30))
def test_a_pool_gives_the_gradient_to_the_same_one_of_equal_values(seed, on_each_processor):
    rng = np.random.default_rng(seed)
    x = jnp.asarray(rng.integers(-4, 0, (draw(rng, 1, 4), *draw(rng, 4, 20, 2), draw(rng, 1, 40))), "float32")
    settings = {"window_shape": tuple(draw(rng, 2, 4, 2)), "strides": tuple(draw(rng, 1, 3, 2))}
    settings["padding"] = [draw(rng, 0, 1, 2) for _ in range(2)]
    assert "max_pool_gradient" in assert_matches_xla(with_gradients(functools.partial(nnx.max_pool, **settings)), x)
    assert "pool" in assert_matches_xla(with_gradients(functools.partial(nnx.avg_pool, **settings)), x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_max_pool_hides_no_nan(dtype):
    x = jnp.asarray(np.where(np.eye(5, 4), np.nan, 1).reshape(5, 2, 2, 1), dtype)
    ours, xla_s, kernels = both(with_gradients(lambda x: nnx.max_pool(x, (2, 2))), x)
    assert kernels
    assert np.isnan(np.float32(ours[0])).ravel().tolist() == [True] * 4 + [False]
    assert_same_bits(np.float32(ours[1]), np.float32(xla_s[1]))


PRODUCTS = ("ik,kj->ij", "ki,jk->ji", "bik,kj->bij", "bhik,bhjk->bhij", "bihk,bjhk->bhij", "ibk,kbj->ji", "i,j->ij")


@pytest.mark.parametrize("seed", seeds(7, 70))
def test_a_product(seed, on_each_processor):
    rng, formula = np.random.default_rng(seed), PRODUCTS[seed % len(PRODUCTS)]
    sizes = dict(zip("bhijk", [*draw(rng, 1, 3, 2), *draw(rng, 24, int(rng.choice([70, 600])), 3)], strict=True))
    sizes["k"] *= 1 + 4 * (seed % 4 == 0 and len(formula) < 12)
    dtype = "bfloat16" if seed % 2 else "float32"
    a, b = (normal(rng, *map(sizes.get, axes), dtype=dtype) for axes in formula.partition("-")[0].split(","))
    assert "dot" in assert_matches_xla(with_gradients(functools.partial(jnp.einsum, formula)), a, b)


@pytest.mark.parametrize("seed", seeds(3, 24))
def test_a_product_that_skips_repeated_rows_and_rows_of_zeros(seed, on_each_processor):
    rng, dtype = np.random.default_rng(seed), "bfloat16" if seed % 2 else "float32"
    rows, depth, columns = (
        int(rng.integers(*span)) for span in [(24, 2500 if seed % 4 == 2 else 300), (330, 1300), (330, 600)]
    )
    x, dy = (np.array(normal(rng, rows, size, dtype=dtype)) for size in (depth, columns))
    x, dy = (each[rng.integers(0, rng.integers(1, rows), rows)] for each in (x, dy))
    for each in (x, dy):
        each[rng.random(rows) < rng.choice([0, 0.5, 0.9])] = 0
        each[rng.random(rows) < 0.1, -1] += 1  # these differ from their kind in the last number alone

    def function(x, weights, dy):
        y, pullback = jax.vjp(jnp.matmul, x, weights)
        return y, pullback(dy)

    weights = normal(rng, depth, columns, dtype=dtype)
    assert {"distinct", "nonzero"} <= assert_matches_xla(function, x, weights, dy)
    (y, (dx, dw)), *_ = both(function, x, weights, np.zeros_like(dy))
    assert y.any() and not dx.any() and not dw.any()


def test_a_sum_of_one_needed_row_reads_that_row():
    a, b = jnp.array([[0], [3]], "bfloat16"), jnp.ones((2, 100_000), "bfloat16")
    like = jax.ShapeDtypeStruct((1, 100_000), "float32")
    with compiling_kernels():
        lowered = jax.jit(lambda a, b: dot(a, b, (1, 1, 2, 100_000), (True, False), like)).lower(a, b)
    assert (lowered.compile()(a, b) == 3).all()


def test_only_the_first_of_equal_rows_is_computed():
    x = np.array(normal(np.random.default_rng(0), 3, 20))[[0, 1, 0, 2, 2, 2, 1]]
    x[3:5], x[5, 0] = np.array([[0.0], [-0.0]]), np.nan
    with compiling_kernels():
        lowered = jax.jit(lambda x: distinct_rows(x, 7)).lower(x)
    order, count, sources = lowered.compile()(x)
    assert (order[: count.item()].tolist(), sources.tolist()) == ([0, 1, 3, 5], [0, 1, 0, 3, 3, 5, 1])


def test_transposes_around_a_product_are_folded_unless_it_is_used_again():
    def function(a, b):
        shared = a @ b.T
        return (a.T @ a[:, :30]).T, shared, shared.T

    rng = np.random.default_rng(0)
    assert assert_matches_xla(function, normal(rng, 40, 50), normal(rng, 40, 50)) == {"dot"}


@pytest.mark.parametrize("seed", seeds(1, 5))
def test_random_keys_and_draws_have_jax_s_bits(seed):
    def drawn(key, number):
        keys = jax.random.split(jax.random.fold_in(key, number), (3, 2))
        others = jax.random.bits(key, (9,), "uint8"), jax.vmap(jax.random.bits)(keys[0])
        return jax.random.key_data(keys), jax.random.bits(keys[2, 1], (5, 7)), jax.random.uniform(key), others

    high, low, number = np.random.default_rng(seed).integers(2**32, size=3, dtype="uint32")
    ours, xla_s, kernels = both(drawn, jax.random.wrap_key_data(np.array([high, low])), number)
    assert_same_bits(ours, xla_s)
    assert kernels == {"threefry"}
