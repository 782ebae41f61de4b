import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import ConfigError, JComposerError, JComposerWarning, interop, make_step
from jcomposer.layers.residual import Residual
from jcomposer.methods.stochastic_depth import BranchDrop, StochasticDepth, apply_stochastic_depth
from jcomposer.models import Classification, resnet56_cifar10
from tests.reference import cases
from tests.support import assert_close, points

BATCH = points(8)


class Backwards(nnx.Module):
    """Runs its blocks from the last to the first."""

    def __init__(self, count):
        self.blocks = nnx.List(Residual(nnx.Linear(6, 6, rngs=nnx.Rngs(0))) for _ in range(count))

    def __call__(self, x):
        for block in reversed(self.blocks):
            x = block(x)
        return x


def rates(model):
    return [layer.rate for _, layer in nnx.iter_modules(model) if isinstance(layer, BranchDrop)]


def step_for(model, method, **options):
    return make_step(model, Classification(), optax.sgd(0.01), [method], **options)


@cases("stochastic_depth", "rates")
def test_rates_follow_call_order(case):
    args = dict(case.args)
    model = Backwards(args.pop("num_blocks"))
    case.expect("drop_rates", rates(apply_stochastic_depth(model, **args, sample=BATCH["x"]))[::-1])


@pytest.mark.long
@cases("stochastic_depth", "warmup")
def test_warmup_ends_at_the_logged_rate(case):
    args = dict(case.args)
    model, duration = Backwards(args.pop("num_blocks")), args.pop("max_duration")
    step, state = step_for(model, StochasticDepth(**args), max_duration=duration, sample=BATCH)
    logged, used = [], []
    for done in range(12):
        model = step.abstract_model.instantiate(state.variables, jax.random.key(0), done, train=True)
        used.append([block.stochastic_depth.current_rate() for block in reversed(model.blocks)])
        state, metrics = step(state, BATCH)
        logged.append(metrics["stochastic_depth/drop_rate"])
    case.expect("drop_rate", logged)
    case.expect("block_rates_in_warmup", used[:6])
    case.expect("drop_rate", np.array(used)[:, -1])


@cases("stochastic_depth", "forward")
def test_samples_are_dropped_without_rescaling_and_evaluation_scales(case, monkeypatch):
    class Given(Residual):
        def branch(self, x, branch):
            return branch

    block = apply_stochastic_depth(Given(), **case.args)
    assert_close((block(jnp.zeros(4096), jnp.ones(4096)) == 1).mean(), 0.6, 0.02)
    monkeypatch.setattr(BranchDrop, "kept", lambda self, shape: case["kept"].reshape(shape))
    case.expect("out", nnx.relu(block(case["x"], case["branch"])))
    block.eval()
    case.expect("out_eval", nnx.relu(block(case["x"], case["branch_eval"])))


def test_a_dropped_block_is_not_computed_and_keeps_its_statistics():
    outputs = []

    def watch(x):
        jax.debug.callback(outputs.append, x)
        return x

    rngs = nnx.Rngs(0)
    model = Residual(nnx.Linear(6, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), watch)
    step, state = step_for(model, StochasticDepth(drop_rate=0.75))  # a single block needs no sample
    ran = []
    for _ in range(40):
        before, count = jax.tree.map(np.array, state.variables), len(outputs)
        state, _ = jax.block_until_ready(step(state, BATCH))
        jax.effects_barrier()
        ran.append(len(outputs) - count)
        assert (before.buffers["layers.1.mean"] != state.buffers["layers.1.mean"]).any() == ran[-1]
        assert (before.params["layers.0.kernel"] != state.params["layers.0.kernel"]).any() == ran[-1]
    assert 4 <= sum(ran) <= 16
    assert len({np.asarray(output == 0).tobytes() for output in outputs}) == sum(ran)


def test_a_hand_written_loop_draws_anew_each_step():
    model = apply_stochastic_depth(Backwards(1), drop_rate=0.5)
    gradient = nnx.jit(nnx.grad(lambda model: model(BATCH["x"]).sum()))
    assert {bool(jax.tree.leaves(gradient(model))[0].any()) for _ in range(12)} == {False, True}


def test_composers_name_takes_our_resnets_and_without_a_sample_it_warns():
    with pytest.warns(JComposerWarning, match="sample="):
        model = apply_stochastic_depth(nnx.eval_shape(lambda: resnet56_cifar10(rngs=nnx.Rngs(0))), "ResNetBottleneck")
    assert [block.stochastic_depth.rate for block in model.blocks] == pytest.approx(0.2 * np.arange(1, 28) / 27)


def test_another_name_picks_blocks_by_class_and_none_twice():
    model = apply_stochastic_depth(nnx.Sequential(Residual(), Backwards(1)), "Backwards")
    assert rates(model) == rates(model.layers[1]) == [0.2]
    for name in ("Backwards", "Missing"):
        with pytest.raises(ConfigError, match=f"Residual that is a {name}"):
            apply_stochastic_depth(model, name)


def test_export_refuses_to_lose_the_scale():
    block = Residual(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.relu)
    with pytest.raises(JComposerError, match="scales the branch.*last_layer"):
        interop.to_numpy(apply_stochastic_depth(block, drop_distribution="uniform"))


@pytest.mark.parametrize("settings", [{"drop_rate": 0}, {"drop_warmup": "9ba"}, {"use_same_gpu_seed": False}])
def test_settings_that_cannot_take_effect_warn(settings):
    with pytest.warns(JComposerWarning, match=next(iter(settings))):
        step_for(Backwards(1), StochasticDepth(**settings), max_duration="8ba", sample=BATCH)


@pytest.mark.parametrize("done", [0, 4, 8])
def test_within_the_warm_up_evaluation_gives_the_mean_of_training(done):
    step, state = step_for(Backwards(1), StochasticDepth(drop_rate=0.8, drop_warmup="8ba"), sample=BATCH)

    def outputs(key, train):
        return step.abstract_model.instantiate(state.variables, key, done, train=train)(jnp.ones((1, 6)))

    keys = jax.random.split(jax.random.key(0), 4096)
    assert_close(jax.vmap(lambda key: outputs(key, True))(keys).mean(0), outputs(keys[0], False), 0.03)


def test_only_blocks_warm_up():
    with pytest.raises(ConfigError, match="drop_warmup: must be 0"):
        StochasticDepth(stochastic_method="sample", drop_warmup="1ep")
