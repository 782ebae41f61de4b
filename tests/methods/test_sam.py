import optax
import pytest

from jcomposer import make_step
from jcomposer.methods import SAM, MixUp
from jcomposer.models import Classification
from tests.methods.contract import Contract
from tests.methods.probes import flax_weights, recorded_run
from tests.reference import cases
from tests.support import ConvNet, assert_close, images

CONTRACT = Contract({"rho": 0.2, "interval": 2})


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
