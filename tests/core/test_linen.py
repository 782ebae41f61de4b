import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import jcomposer
from jcomposer import JComposerError, make_step
from jcomposer.models import Classification
from tests.support import StopAt, assert_close, assert_same_bits, images, tiny


class Net(nn.Module):
    rate: float = 0.2

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Conv(16, (3, 3), 2)(x)))
        return nn.Dense(4)(nn.Dropout(self.rate, deterministic=not train)(x.mean((1, 2))))


@pytest.mark.long
def test_a_step_equals_linen_s_own():
    batch, module = images(8), Net(rate=0.0)
    step, state = make_step(module, Classification(), optax.sgd(0.1), sample=batch)
    variables = step.model(state).variables()

    def loss(params):
        logits, updated = module.apply(variables | {"params": params}, batch["image"], True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean(), updated

    grads, updated = jax.grad(loss, has_aux=True)(variables["params"])
    expected = {"params": jax.tree.map(lambda p, g: p - 0.1 * g, variables["params"], grads), **updated}
    assert_close(step.model(step(state, batch)[0]).variables(), expected)


@pytest.mark.long
def test_train_takes_it_with_methods_resumes_and_evaluates_without_dropout():
    data = images(32)
    listed = ["mixup", {"sam": {"interval": 2}}, {"ema": {"half_life": "1ba"}}, {"layer_freezing": {"buckets": 2}}]
    config = tiny(
        model=Net(), train_dataset=data, val_dataset=data, methods=listed, max_duration="4ep", save_interval="1dur"
    )
    unbroken = jcomposer.train(config)
    jcomposer.train(config, run_name="run", callbacks=[StopAt(5)])
    assert_same_bits(jcomposer.train(config, run_name="run").state, unbroken.state)
    logits = Net().apply(jcomposer.load_model("runs/run", model=Net()).variables(), data["image"], train=False)
    assert_close(unbroken.model(data["image"]), logits)
    assert unbroken.metrics["metrics/eval/accuracy"] == np.mean(logits.argmax(-1) == data["label"]) > 0.5


def test_its_statistics_can_be_measured_anew():
    batch = images(8)
    step, state = make_step(Net(), Classification(), optax.sgd(0.1), sample=batch)
    conv = step.model(state).variables()["params"]["Conv_0"]
    features = nn.Conv(16, (3, 3), 2).apply({"params": conv}, batch["image"])
    buffers = step.with_fresh_statistics(state, [batch]).buffers
    assert_close(
        buffers, {"BatchNorm_0.mean": features.mean((0, 1, 2)), "BatchNorm_0.var": features.var((0, 1, 2))}, 1e-4
    )


def test_a_rewrite_is_refused_and_names_what_to_use_by_hand():
    with pytest.raises(
        JComposerError, match=r"methods\.blurpool: cannot rewrite a Linen module. Use jcomposer\.functional\.blur_2d"
    ):
        jcomposer.train(tiny(model=Net(), train_dataset=images(), methods=["blurpool"]))


@pytest.mark.long
def test_sown_values_training_only_layers_and_other_statistics_survive():
    class Odd(nn.Module):
        @nn.compact
        def __call__(self, x, is_train=False):
            x = nn.SpectralNorm(nn.Dense(4))(x.mean((1, 2)), update_stats=is_train)
            self.sow("losses", "size", x.sum())
            return x + nn.Dense(4)(x) if is_train else x

    step, state = make_step(Odd(), Classification(), optax.sgd(0.1), sample=images(8))
    state, _ = step(state, images(8))
    assert_same_bits(step.with_fresh_statistics(state, [images(8)]).buffers, state.buffers)


def test_a_mode_that_is_a_field_is_set():
    class Field(nn.Module):
        training: bool

        @nn.compact
        def __call__(self, x):
            return nn.Dense(4)(nn.Dropout(0.5, deterministic=not self.training)(x.mean((1, 2))))

    step, state = make_step(Field(training=True), Classification(), optax.sgd(0.1), sample=images(8))
    model, x = step.model(state), images(8)["image"]
    assert_close(model(x), Field(training=False).apply(model.variables(), x))


def test_a_mode_under_an_unknown_name_is_refused():
    class Flagged(nn.Module):
        @nn.compact
        def __call__(self, x, learning=False):
            return nn.Dense(4)(nn.Dropout(0.5, deterministic=not learning)(x.mean((1, 2))))

    with pytest.raises(JComposerError, match="whether it is training"):
        make_step(Flagged(), Classification(), optax.sgd(0.1), sample=images(8))
