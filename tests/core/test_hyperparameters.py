import jax
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import make_step, models
from jcomposer.optim import make_optimizer, make_schedule

BATCH = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32), np.arange(8) % 3


def optimizer_for(name, lr, steps):
    settings = {"lr": lr, "weight_decay": lr / 70} | ({"fallback": {"adamw": {"lr": lr / 3}}} if name == "muon" else {})
    schedule = make_schedule({"cosine_decay": {"t_warmup": "0.2dur"}}, f"{steps}ba")
    return make_optimizer({name: settings}, schedule)


def net():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(6, 5, rngs=rngs), nnx.tanh, nnx.Linear(5, 3, rngs=rngs))


@pytest.mark.parametrize("name", ["sgd", "decoupled_adamw", "muon"])
def test_another_rate_decay_or_length_is_the_same_program(name):
    steps = [make_step(net(), models.Classification(), optimizer_for(name, *x))[0] for x in [(0.1, 20), (0.03, 70)]]
    first, second = (step.trace(BATCH).lower().as_text() for step in steps)
    assert first == second


def test_the_step_updates_as_the_optimizer_alone_does():
    optimizer = optimizer_for("adamw", 0.1, 10)
    step, state = make_step(net(), models.Classification(), optimizer)
    graph, params = nnx.split(net())
    moments = optimizer.init(params)

    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(nnx.merge(graph, params)(BATCH[0]), BATCH[1]).mean()

    for _ in range(5):
        state, _ = step(state, BATCH)
        updates, moments = optimizer.update(jax.grad(loss)(params), moments, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(state.params["layers.0.kernel"], params["layers"][0]["kernel"][...], atol=1e-5)
