import jax
import numpy as np
import optax
import pytest

import jcomposer
from jcomposer.optim import make_optimizer
from tests.optim.test_optimizers import trajectory
from tests.support import ConvNet, assert_close, assert_same_bits, images, tiny


def test_equals_optax_s():
    gradients = list(np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32))
    ours = make_optimizer({"schedule_free_adamw": {"lr": 0.1, "warmup_steps": 3, "weight_decay": 0.1}})
    theirs = optax.contrib.schedule_free_adamw(0.1, warmup_steps=3, weight_decay=0.1)
    assert_close(*(list(trajectory(optimizer, jax.numpy.ones(5), gradients)) for optimizer in (ours, theirs)))


@pytest.mark.long
def test_evaluation_and_checkpoints_use_the_averaged_weights_with_their_own_statistics():
    data = images(16) | {"shuffle": False}
    optimizer = {"schedule_free_adamw": {"lr": 0.05, "param_groups": [{"params": "norm", "lr": 0.01}]}}
    result = jcomposer.train(
        tiny(model=ConvNet(), train_dataset=data, optimizer=optimizer, save_interval="1dur"),
        methods=["gradient_clipping"],
    )
    averaged = optax.contrib.schedule_free_eval_params(result.state.opt_state, result.state.params)
    assert_close(result.model.stem.kernel[...], averaged["stem.kernel"])
    assert abs(averaged["stem.kernel"] - result.state.params["stem.kernel"]).max() > 1e-3
    assert_close(result.model.norm.mean[...], result.model.stem(data["image"]).mean((0, 1, 2)), 1e-4)
    assert_same_bits(jcomposer.load_model(result.run_dir, ConvNet())(data["image"]), result.model(data["image"]))
    assert result.metrics["lr"] == pytest.approx(0.05)


def test_a_warm_up_that_outlasts_the_run_is_told():
    with pytest.warns(jcomposer.JComposerWarning, match="shorten warmup_steps"):
        jcomposer.Trainer(tiny(optimizer={"schedule_free_adamw": {"warmup_steps": 100}}))
