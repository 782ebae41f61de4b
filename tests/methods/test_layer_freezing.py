import jax
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import functional as CF, make_step
from jcomposer.methods import LayerFreezing
from jcomposer.models import Classification
from tests.methods.probes import flops
from tests.reference import cases
from tests.support import ConvNet, images


@cases("layer_freezing")
def test_equals_composer(case):
    args = case.args
    progress = case["progress"] if "progress" in case else np.arange(1, 9) / 8
    results = [
        CF.freeze_layers(range(args["num_layers"]), float(p), args["freeze_start"], args["freeze_level"])
        for p in progress
    ]
    case.expect("depth", [len(frozen) for frozen, _ in results])
    case.expect("fraction", [fraction for _, fraction in results])


def freezing(model):
    optimizer = optax.adamw(0.1, weight_decay=0.1)
    return make_step(model, Classification(), optimizer, [LayerFreezing(0.0)], max_duration="4ba", sample=images(8))


def test_layers_are_in_call_order_also_behind_remat():
    class Checkpointed(ConvNet):
        def __call__(self, x):
            return nnx.remat(ConvNet.__call__)(self, x)

    for model in (ConvNet(), Checkpointed()):
        assert list(freezing(model)[0].program.job.layers) == ["stem", "norm", "down", "classify"]


@pytest.mark.long
def test_frozen_weights_and_moments_stay_while_statistics_move():
    step, state = freezing(ConvNet())
    for _ in range(3):
        state, _ = step(state, images(8))
    before = jax.tree.map(np.array, state)
    state, _ = step(state, images(8))
    for old, new in ((before.params, state.params), (before.opt_state[0].mu, state.opt_state[0].mu)):
        assert {name for name in old if (old[name] == new[name]).all()} == {"stem.kernel", "norm.scale", "norm.bias"}
    assert (before.buffers["norm.mean"] != state.buffers["norm.mean"]).any()


def test_frozen_layers_are_not_differentiated():
    step, _ = freezing(ConvNet())
    assert flops(step, images(8), 3) < 0.6 * flops(step, images(8), 0)
