import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jcomposer
from jcomposer import JComposerError, make_step
from jcomposer.core.model.tracing import trace_layers
from jcomposer.core.model.variables import split
from jcomposer.methods import LayerFreezing
from jcomposer.models import Classification
from jcomposer.models.gpt2 import GPT2
from jcomposer.optim import Muon, make_optimizer
from tests.support import ConvNet, assert_close, assert_same_bits, images, losses, tiny

STILL = {"sgd": {"lr": 0.0}}


def draw(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def after(optimizer, shapes, steps=3):
    params, update = draw(shapes), jax.jit(optimizer.update)
    state = optimizer.init(params)
    for step in range(steps):
        updates, state = update(draw(shapes, step + 1), state, params)
        params = optax.apply_updates(params, updates)
    return params


def matrices(muon, params):
    """The names under which Muon keeps a momentum."""
    state = jax.eval_shape(make_optimizer(muon).init, params)
    momenta = optax.tree_utils.tree_get(state.inner.inner_states["muon"], "mu")
    return {jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(momenta)}


@pytest.mark.parametrize(("adjust", "rms"), [("original", None), ("match_rms_adamw", 0.2)])
def test_equals_optax_s(adjust, rms):
    layout = optax.contrib.MuonDimensionNumbers
    shapes, axes = {}, {}
    for name, shape, own_axes in [
        ("wide.kernel", (4, 12), layout(0, 1)),
        ("conv.kernel", (3, 3, 2, 4), layout((0, 1, 2), 3)),
        ("query.kernel", (6, 2, 4), layout(0, (1, 2))),
        ("out.kernel", (2, 4, 6), layout((0, 1), 2)),
    ]:
        shapes[name], axes[name] = shape, own_axes
    ours = make_optimizer({"muon": {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.1, "adjust_lr_fn": adjust}})
    theirs = optax.contrib.muon(0.1, beta=0.8, weight_decay=0.1, muon_weight_dimension_numbers=axes, consistent_rms=rms)
    assert_close(after(ours, shapes), after(theirs, shapes))


def test_equals_pytorch_s_without_nesterov_up_to_its_bfloat16():
    torch = pytest.importorskip("torch")
    shapes, settings = {"w": (8, 24)}, {"lr": 0.1, "momentum": 0.9, "nesterov": False, "weight_decay": 0.1}
    weight = torch.tensor(draw(shapes)["w"].T, requires_grad=True)
    theirs = torch.optim.Muon([weight], **settings)
    for step in range(3):
        weight.grad = torch.tensor(draw(shapes, step + 1)["w"].T)
        theirs.step()
    np.testing.assert_allclose(after(make_optimizer({"muon": settings}), shapes)["w"], weight.detach().T, atol=5e-3)


def test_the_rest_follows_the_fallback_and_both_sides_their_groups_and_the_schedule():
    shapes = {"a.kernel": (4, 4), "b.kernel": (4, 4), "b.bias": (4,), "head.kernel": (4, 2)}
    fallback = {"sgd": {"lr": 0.2, "param_groups": [{"params": "head", "lr": 0.6}]}}
    muon = Muon(0.1, fallback=fallback, param_groups=[{"params": "b", "lr": 0.3}])
    moved = jax.tree.map(np.subtract, draw(shapes), after(make_optimizer(muon, lambda step: 0.5), shapes, 1))
    grads = draw(shapes, 1)
    unit, _ = (plain := optax.contrib.muon(1.0)).update(grads, plain.init(grads), grads)
    expected = {"a.kernel": -0.05 * unit["a.kernel"], "b.kernel": -0.15 * unit["b.kernel"]}
    assert_close(moved, expected | {"b.bias": 0.1 * grads["b.bias"], "head.kernel": 0.3 * grads["head.kernel"]})


def test_renormalizing_ignores_the_schedule_and_spares_frozen_groups_and_the_fallback():
    shapes = {"conv.kernel": (3, 3, 2, 4), "stem.kernel": (4, 4), "head.kernel": (4, 2)}
    muon = Muon(renormalize=True, fallback=STILL, param_groups=[{"params": "stem", "lr": 0}])
    start = draw(shapes)
    rescaled = {"conv.kernel": 2 * start["conv.kernel"] / np.linalg.norm(start["conv.kernel"])}
    assert_close(after(make_optimizer(muon, lambda step: 0.0), shapes, 1), start | rescaled)


@pytest.mark.parametrize(
    ("names", "settings", "expected"),
    [
        ("fc1 fc2 fc10", {}, "fc1 fc2"),
        ("fc1 fc2 classifier", {}, "fc1 fc2"),
        ("block.fc block.fc2 lm_head patch_embed", {}, "block.fc block.fc2"),
        ("params.Conv_0 params.Dense_0 params.Dense_1", {}, "params.Conv_0 params.Dense_0"),
        ("fc out", {"head": "out"}, "fc"),
        ("fc out", {"head": []}, "fc out"),
    ],
)
def test_without_a_model_the_head_goes_by_name(names, settings, expected):
    params = {f"{name}.kernel": jnp.ones((2, 2)) for name in names.split()}
    assert matrices(Muon(**settings), params) == {f"{name}.kernel" for name in expected.split()}


def test_with_a_model_the_head_is_its_last_layer_unless_that_is_tied_or_named():
    def found(muon, build, inputs):
        skeleton, variables = split(nnx.eval_shape(build))
        layers = trace_layers(skeleton, variables, lambda model, x: model(x), inputs)
        return {name.split(".")[-2] for name in matrices(muon.for_model(layers), variables.params)}

    assert found(Muon(), ConvNet, images(2)["image"]) == {"stem", "down"}
    assert found(Muon(head="stem"), ConvNet, images(2)["image"]) == {"down", "classify"}
    tied = found(Muon(), lambda: GPT2(1, 2, 8, 4, 9, rngs=nnx.Rngs(0)), np.zeros((1, 4), int))
    assert tied == {"c_attn", "c_fc", "c_proj"}


def test_an_attention_s_biases_are_no_matrices_in_an_nnx_state():
    state = nnx.state(nnx.eval_shape(lambda: nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0))), nnx.Param)
    muon = Muon(renormalize=True)
    assert matrices(Muon(), state) == {f"{name}.kernel.value" for name in ("query", "key", "value", "out")}
    optimizer = make_optimizer(muon)
    updates, _ = jax.eval_shape(lambda state: optimizer.update(state, optimizer.init(state), state), state)
    assert jax.tree.structure(updates) == jax.tree.structure(state)


@pytest.mark.long
def test_a_frozen_layer_keeps_its_weights_and_momentum():
    optimizer = make_optimizer(Muon(head="classify", renormalize=True))
    listed = [LayerFreezing(freeze_start=0.0, buckets=None)]
    step, state = make_step(ConvNet(), Classification(), optimizer, listed, max_duration="2ba")

    def kept(state, layer):
        leaves = jax.tree.leaves_with_path((state.params, state.opt_state))
        return [np.array(leaf) for path, leaf in leaves if f"{layer}.kernel" in str(path)]

    state, _ = step(state, images(4, size=4))
    stem, down = kept(state, "stem"), kept(state, "down")
    state, _ = step(state, images(4, size=4))
    assert len(stem) == 2
    assert_same_bits(kept(state, "stem"), stem)
    assert not any(map(np.array_equal, kept(state, "down"), down))


def test_it_trains_from_a_config_on_a_mesh_and_logs_its_own_rate():
    optimizer = {"muon": {"lr": 0.2, "fallback": {"adamw": {"lr": 0.03}}}}
    schedulers = [{"warmup_stable_decay": {"t_decay": "2ba"}}]
    result = jcomposer.train(tiny(optimizer=optimizer, schedulers=schedulers, parallelism={"fsdp": 2}))
    assert [rate for _, rate in result.history["lr"]] == pytest.approx([0.2] * 9 + [0.1])
    assert np.mean(losses(result)[-3:]) < 0.7 * np.mean(losses(result)[:3])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fallback": "sgd"}, "fallback.sgd.lr: is required"),
        ({"fallback": "muon"}, "is not a known fallback"),
        ({"head": "haed"}, "matches no parameter"),
        ({"head": "*"}, "found no matrix"),
        ({"param_groups": [{"params": "*.bias", "lr": 1}]}, "Move it to the fallback's param_groups"),
        ({"param_groups": [{"params": "body", "head": "body"}]}, "cannot set fallback or head"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(JComposerError, match=message):
        make_optimizer({"muon": settings}).init(draw({"body.kernel": (2, 2), "body.bias": (2,)}))
