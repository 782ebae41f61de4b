import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import ConfigError, interop, make_step
from jcomposer.methods.gyro_dropout import GyroDropout, apply_gyro_dropout, drop_by_masks, gyro_masks
from jcomposer.models import Classification
from tests.reference import cases
from tests.support import points

call = nnx.jit(lambda layer, x: layer(x))


def gyro(*args, **settings):
    return apply_gyro_dropout(nnx.Dropout(0.1, rngs=nnx.Rngs(0)), *args, **settings)


def changes(outputs):
    return [True, *(np.diff(outputs, axis=0) != 0).any((1, 2))]


@cases("gyro_dropout", "masks")
def test_masks_and_when_they_are_redrawn(case):
    picks = case["picks"][np.cumsum(case["redrawn"]) - 1]
    case.expect("out", [drop_by_masks(case["x"], case["mask_pool"][pick] != 0, case.args["p"]) for pick in picks])
    layer = gyro(**case.args)
    case.expect("redrawn", changes([call(layer, np.ones((4, 64))) for _ in picks]))
    layer.eval()
    case.expect("out_eval", layer(case["x"]))


@cases("gyro_dropout", "statistics")
def test_keep_statistics(case):
    args = dict(case.args)
    ones = np.ones((2, args.pop("features")))
    y = call(gyro(**args), ones)
    case.expect("keep_fraction", (y != 0).mean())
    case.expect("kept_value", y.max())


def test_every_mask_comes_from_the_pool():
    masks = jax.jit(jax.vmap(lambda step: gyro_masks(64, step, 400, 0.5, 5, 2, key=jax.random.key(0))))
    assert len(np.unique(masks(160 * jnp.arange(40)).reshape(-1, 64), axis=0)) == 5


def test_any_rank_any_batch_and_a_run_shorter_than_the_pool():
    layer = gyro(8, 1, tau=2)
    first, second = (np.asarray(call(layer, np.ones((5, 3, 64)))) for _ in range(2))
    assert (first[:3] == first[0, 0]).all() and (first[3:] == first[3, 0]).all()
    assert (first[0] != first[3]).any() and (first != second).any()
    assert call(layer, np.ones(64)).shape == (64,)


def test_microbatches_do_not_count_as_steps():
    seen = []

    def watch(x):
        jax.debug.callback(seen.append, x != 0)
        return x

    model = nnx.Sequential(nnx.Linear(6, 64, rngs=nnx.Rngs(0)), nnx.Dropout(0.1, rngs=nnx.Rngs(0)), watch)
    methods = [GyroDropout(sigma=64, tau=2)]
    step, state = make_step(model, Classification(), optax.sgd(0.1), methods, max_duration="64ba", microbatches=2)
    for _ in range(4):
        state, _ = jax.block_until_ready(step(state, points(8)))
        jax.effects_barrier()
    assert changes(seen) == [True, False, False, False] * 2


def test_it_acts_once_and_exports_nothing():
    layer = gyro(8, 1)
    assert interop.to_numpy(layer) == {}
    with pytest.raises(ConfigError, match=r"nnx\.Dropout"):
        apply_gyro_dropout(layer, 8, 1)


def test_a_dropout_of_whole_branches_is_left_alone():
    layers = [nnx.Dropout(0.1, broadcast_dims=dims, rngs=nnx.Rngs(0)) for dims in ((), (1,))]
    changed = apply_gyro_dropout(nnx.Sequential(*layers), 10, 1).layers
    assert [type(layer) is nnx.Dropout for layer in changed] == [False, True]
