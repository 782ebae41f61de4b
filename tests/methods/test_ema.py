import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jcomposer
from jcomposer import JComposerWarning, Timeline, functional as CF, make_step
from jcomposer.methods import EMA
from jcomposer.models import MLP, Classification
from tests.methods.probes import flax_weights, recorded_run
from tests.reference import cases
from tests.support import ConvNet, assert_close, assert_same_bits, images, points, tiny


@cases("ema", "smoothing")
def test_smoothing_from_half_life(case):
    case.expect("smoothing", EMA(**case.args).plan(Timeline(batches_per_epoch=7))[2])


@pytest.mark.filterwarnings("ignore:After this run")
@cases("ema", "trajectory")
def test_trajectory(case):
    settings = {
        key: case.args[key] for key in ("half_life", "smoothing", "update_interval", "ema_start") if key in case.args
    }
    for done, (step, state, _) in enumerate(recorded_run(case, EMA(**settings))):
        trained = flax_weights(case.under("weights/"), done)
        assert_close(state.params, trained, 1e-4)
        expected = flax_weights(case.under("ema/"), done) if case["started"][done] else trained
        assert_close(step.eval_variables(state).params, expected, 1e-4)


def test_an_average_of_bf16_weights_keeps_moving_and_counters_are_copied():
    average = {"weight": jnp.ones((), "bfloat16"), "count": jnp.int32(0)}
    for _ in range(10):
        average = CF.compute_ema({"weight": jnp.bfloat16(2), "count": jnp.int32(7)}, average, 0.999)
    assert_close(average, {"weight": 2 - 0.999**10, "count": 7})


@pytest.mark.parametrize(
    ("method", "advice"), [(EMA("1000ba"), "half_life: 4ba"), (EMA(ema_start="200ba"), "ema_start")]
)
def test_settings_that_would_spoil_a_short_run_warn_with_a_better_value(method, advice):
    with pytest.warns(JComposerWarning, match=advice):
        make_step(ConvNet(), Classification(), optax.sgd(0.1), [method], max_duration="100ba", sample=images(4))


def test_the_default_half_life_is_a_twentieth_of_the_steps_so_far():
    step, state = make_step(MLP(6, 3, rngs=nnx.Rngs(0)), Classification(), optax.sgd(0.1), [EMA()])
    average = jax.device_get(state.params)
    for averaged in range(40):  # it starts as the weights after the first step
        state, _ = step(state, points())
        weights = jax.device_get(state.params)
        average = CF.compute_ema(weights, average, 2 ** (-20 / averaged) if averaged else 0.0)
    assert_close(step.eval_variables(state).params, average)
    assert not all(jnp.allclose(average[name], weights[name]) for name in weights)


@pytest.mark.long
def test_a_run_that_ends_before_the_first_update_keeps_its_training():
    with pytest.warns(JComposerWarning, match="never update"):
        result = jcomposer.train(tiny(methods=[EMA("100ba", update_interval="20ba")]))
    assert_same_bits(result.state.methods["ema"].params, result.state.params)
