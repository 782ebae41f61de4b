import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jcomposer import ConfigError, JComposerWarning, interop, layers, make_step
from jcomposer.methods.ghost_batchnorm import GhostBatchNorm, apply_ghost_batchnorm
from jcomposer.models import Classification
from tests.reference import cases, nchw, nhwc
from tests.support import ConvNet, assert_close, images

X = np.random.default_rng(0).normal(2, 3, size=(8, 3)).astype(np.float32)

call = nnx.jit(lambda layer, x, **options: layer(x, **options))


def ghost(size, kind=nnx.BatchNorm, **options):
    return apply_ghost_batchnorm(kind(3, rngs=nnx.Rngs(0), **options), size)


@cases("ghost_batchnorm")
def test_reference(case):
    args = case.args
    norm = layers.BatchNorm(len(case["bias"]), momentum=1 - args["momentum"], epsilon=args["eps"], rngs=nnx.Rngs(0))
    norm.scale[...], norm.bias[...] = case["weight"], case["bias"]
    norm = apply_ghost_batchnorm(norm, args["ghost_batch_size"])
    steps = [(nchw(call(norm, nhwc(x))), norm.mean[...], norm.var[...]) for x in case["x"]]
    for role, values in zip(("out", "running_mean", "running_var"), zip(*steps, strict=True), strict=True):
        case.expect(role, values)
    norm.eval()
    case.expect("out_eval", nchw(call(norm, nhwc(case["x_eval"]))))


@pytest.mark.parametrize(("kind", "ddof"), [(nnx.BatchNorm, 0), (layers.BatchNorm, 1)])
def test_without_momentum_statistics_are_the_chunks_mean_in_the_layers_own_kind(kind, ddof):
    call(norm := ghost(4, kind, momentum=0.0), X)
    assert isinstance(norm, kind)
    assert_close((norm.mean[...], norm.var[...]), (X.mean(0), X.reshape(2, 4, 3).var(1, ddof=ddof).mean(0)))


def test_a_batch_below_the_ghost_size_is_one_chunk():
    assert_close(call(ghost(32), X), (X - X.mean(0)) / X.std(0), 1e-4)


def test_masked_rows_do_not_count_even_where_they_fill_a_chunk():
    y = call(norm := ghost(4, momentum=0.9), X, mask=jnp.arange(8)[:, None] < 3)
    assert_close(y[:3], (X[:3] - X[:3].mean(0)) / X[:3].std(0), 1e-4)
    assert_close(norm.mean[...], 0.05 * 0.95 * X[:3].mean(0))
    assert np.isfinite(y).all()


def test_a_synchronised_norm_pools_each_chunk_over_its_axis():
    norm = ghost(2, axis_name="devices")
    y = jax.jit(jax.vmap(lambda x: nnx.clone(norm)(x), axis_name="devices"))(X.reshape(2, 4, 3))
    pooled = X[[0, 1, 4, 5]]
    assert_close(y[:, :2].reshape(4, 3), (pooled - pooled.mean(0)) / pooled.std(0), 1e-4)


def test_rows_stay_on_their_devices():
    def objective(x, norm):
        norm = nnx.clone(norm)
        return jnp.sin(norm(x)).sum(), norm.var[...]

    x = jax.device_put(X, NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows")))
    text = jax.jit(jax.grad(objective, has_aux=True)).lower(x, ghost(2)).compile().as_text()
    assert set(re.findall("all-gather|all-to-all|collective-permute|all-reduce", text)) == {"all-reduce"}


def test_it_acts_once_and_exports_as_a_plain_batch_norm():
    np.testing.assert_equal(interop.to_numpy(ghost(2)), interop.to_numpy(nnx.BatchNorm(3, rngs=nnx.Rngs(0))))
    with pytest.raises(ConfigError, match=r"nnx\.BatchNorm"):
        apply_ghost_batchnorm(ghost(2))


def test_it_warns_where_the_batch_is_one_chunk():
    with pytest.warns(JComposerWarning, match="Try ghost_batch_size: 2"):
        make_step(ConvNet(), Classification(), optax.sgd(0.1), [GhostBatchNorm()], sample=images(8))


@pytest.mark.parametrize(("rows", "most", "sizes"), [(17, 4, [4, 4, 3, 3, 3]), (5, 2, [3, 2]), (3, 2, [3])])
def test_no_chunk_is_under_half_full_and_no_row_is_alone(rows, most, sizes):
    x = np.random.default_rng(0).normal(size=(rows, 3)).astype(np.float32)
    chunks = np.split(x, np.cumsum(sizes)[:-1])
    assert_close(
        call(ghost(most), x), np.concatenate([(c - c.mean(0)) / np.sqrt(c.var(0) + 1e-5) for c in chunks]), 1e-3
    )


def test_a_size_of_one_needs_several_values_a_row():
    assert_close(call(ghost(1), X.reshape(2, 4, 3))[0], (X[:4] - X[:4].mean(0)) / X[:4].std(0), 1e-4)
    with pytest.raises(ConfigError, match="ghost_batch_size: must be 2 or more"):
        call(ghost(1), X)
