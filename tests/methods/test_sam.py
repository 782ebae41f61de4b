import jax
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import ConfigError, make_step
from jcomposer.functional import sam_gradient
from jcomposer.methods import SAM, MixUp
from jcomposer.models import Classification
from tests.methods.probes import flax_weights, recorded_run
from tests.reference import cases
from tests.support import ConvNet, assert_close, images, long


@cases("sam")
def test_trajectory(case):
    method = SAM(case.args["rho"], case.args["epsilon"], case.args["interval"])
    for done, (_, state, metrics) in enumerate(recorded_run(case, method)):
        assert_close(metrics["loss/train/total"], case["loss"][done], 1e-4)
        assert_close(state.params, flax_weights(case.under("weights/"), done), 1e-4)


@pytest.mark.long
def test_both_passes_share_their_draws_and_statistics_update_once():
    """With no reach, the second pass must then repeat the first exactly."""
    runs = [make_step(ConvNet(), Classification(), optax.sgd(0.1), [MixUp(1.0), *more]) for more in ([], [SAM(rho=0)])]
    assert_close(*(step(state, images(8))[0].variables for step, state in runs))


def loss(model):
    return (model(images(4)["image"]) ** 2).mean()


@pytest.mark.parametrize("active", [True, long(np.True_)])
def test_an_nnx_model_gets_the_gradient_uphill_and_one_update_of_its_statistics(active):
    model, plain, uphill = ConvNet(), ConvNet(), ConvNet()
    value, grads = nnx.jit(lambda model: sam_gradient(nnx.value_and_grad(loss), model, 0.5, active=active))(model)
    differentiate = nnx.jit(nnx.value_and_grad(loss))
    expected, first = differentiate(plain)
    reach = 0.5 / optax.tree.norm(first)
    nnx.update(uphill, jax.tree.map(lambda p, g: p + reach * g, nnx.state(uphill, nnx.Param), first))
    assert_close((value, grads), (expected, differentiate(uphill)[1]), 1e-4)
    assert_close(*(nnx.state(each, (nnx.Param, nnx.BatchStat)) for each in (model, plain)))


@pytest.mark.parametrize("function", [lambda model: 0.0, lambda model: (0.0, {"logits": 1})])
def test_a_loss_without_its_gradient_is_refused(function):
    with pytest.raises(ConfigError, match=r"nnx.value_and_grad\(loss\)"):
        sam_gradient(function, ConvNet())
