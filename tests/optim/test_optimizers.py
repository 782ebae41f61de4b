import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

from jcomposer import JComposerError, JComposerWarning, Trainer
from jcomposer.optim import make_optimizer
from tests.reference import load_arrays, load_json
from tests.support import tiny

REFERENCE = load_json("optimizers.json")


def trajectory(optimizer, params, gradients):
    state = optimizer.init(params)
    update = jax.jit(optimizer.update)
    for grads in gradients:
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
        yield params


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["id"])
def test_equals_composer(case):
    arrays, names = load_arrays("optimizers.npz"), REFERENCE["params"]
    multipliers = jnp.array(REFERENCE["lr_multipliers"])
    optimizer = make_optimizer({case["name"]: case["args"]}, lambda step: multipliers[step])
    start = {name: arrays[f"init/{name}"] for name in names}
    gradients = [{name: arrays[f"grads/{name}"][t] for name in names} for t in range(len(multipliers))]
    for t, params in enumerate(trajectory(optimizer, start, gradients)):
        for name in names:
            np.testing.assert_allclose(params[name], arrays[f"{case['id']}/{name}"][t], **case["tolerance"])


def test_amsgrad_equals_pytorch():
    rng = np.random.default_rng(0)
    start = rng.normal(size=5).astype(np.float32)
    gradients = [(rng.normal(size=5) / (1 + t)).astype(np.float32) for t in range(8)]
    settings = {"lr": 0.1, "betas": (0.8, 0.7), "amsgrad": True}
    weight = torch.tensor(start, requires_grad=True)
    theirs = torch.optim.AdamW([weight], **settings)
    for grad, ours in zip(gradients, trajectory(make_optimizer({"adamw": settings}), start, gradients), strict=True):
        weight.grad = torch.tensor(grad)
        theirs.step()
        np.testing.assert_allclose(ours, weight.detach(), rtol=1e-5, atol=1e-6)


class Net(nnx.Module):
    def __init__(self):
        self.body = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.norm = nnx.LayerNorm(2, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(2, 2, rngs=nnx.Rngs(0))


def test_groups_take_their_own_settings_and_the_first_match_wins():
    groups = [{"params": ["norm", "*.bias"], "weight_decay": 0}, {"params": "head", "lr": 0.01}]
    optimizer = make_optimizer({"sgd": {"lr": 0.1, "weight_decay": 1.0, "param_groups": groups}}, lambda _: 0.5)
    ones = jax.tree.map(jnp.ones_like, nnx.state(Net()))
    (params,) = trajectory(optimizer, ones, [ones])
    moved = {".".join(path): 1 - float(value[...].mean()) for path, value in nnx.to_flat_state(params)}
    undecayed = dict.fromkeys(["body.bias", "head.bias", "norm.bias", "norm.scale"], 0.05)
    assert moved == pytest.approx({"body.kernel": 0.1, "head.kernel": 0.01, **undecayed}, abs=1e-6)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"params": "haed.kernel"}], "matches no parameter. Did you mean 'head.kernel'"),
        ([{"params": "*"}, {"params": "head"}], "belong to earlier groups"),
        ([{"lr": 1}], "must name the group's parameters"),
        ([{"params": "head", "weight_deacy": 0}], "Did you mean 'weight_decay'"),
    ],
)
def test_a_group_that_would_do_nothing_is_refused(groups, message):
    with pytest.raises(JComposerError, match=message):
        make_optimizer({"sgd": {"lr": 0.1, "param_groups": groups}}).init(nnx.state(Net()))


def test_a_schedule_multiplies_any_optax_transformation():
    optimizer = make_optimizer(optax.sgd(2.0), lambda step: 1 / (1 + step))
    assert list(trajectory(optimizer, jnp.zeros(()), [jnp.ones(())] * 2)) == [-2, -3]


@pytest.mark.parametrize("name", ["sgd", "decoupled_sgdw", "adamw", "decoupled_adamw", "radam", "rmsprop"])
def test_a_group_with_a_rate_of_zero_stays_as_it_is(name):
    optimizer = make_optimizer({name: {"lr": 0.1, "weight_decay": 5e-4, "param_groups": [{"params": "a", "lr": 0}]}})
    ones = {"a": jnp.ones(()), "b": jnp.ones(())}
    (params,) = trajectory(optimizer, ones, [ones])
    assert params["a"] == 1 > params["b"]


@pytest.mark.parametrize(
    "optimizer",
    [
        {"decoupled_adamw": {"lr": 1e-4, "weight_decay": 0.1}},
        {"decoupled_sgdw": {"lr": 0.1, "param_groups": [{"params": "*", "lr": 0.01, "weight_decay": 0.1}]}},
        {"muon": {"fallback": {"decoupled_adamw": {"weight_decay": 0.1}}}},
    ],
)
def test_a_decoupled_decay_that_would_erase_the_weights_is_refused(optimizer):
    with pytest.raises(JComposerError, match="weight_decay: 0.1 takes that fraction off.*multiply it by lr"):
        Trainer(tiny(optimizer=optimizer))


def test_composers_old_default_decay_only_warns():
    with pytest.warns(JComposerWarning, match="multiply it by lr: 1e-05"):
        Trainer(tiny(optimizer={"decoupled_adamw": {"weight_decay": 0.01}}, max_duration="100ep"))
