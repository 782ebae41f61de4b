"""Situations in which methods meet sharding, evaluation and a resume all at once."""

import jax
import numpy as np
import pytest

import jcomposer
from jcomposer.checkpoint import open_checkpoint
from tests.support import ConvNet, StopAt, assert_close, assert_same_bits, images, losses, points, tiny


def broken_and_unbroken(config, step, **changes):
    config |= {"save_interval": "1dur", "keep_last": None}
    stopped = jcomposer.train(config | changes, run_name="run", callbacks=[StopAt(step)])
    return stopped, jcomposer.train(config | changes, run_name="run"), jcomposer.train(config)


@pytest.mark.long
def test_ema_under_fsdp_resumed_right_after_an_evaluation():
    held_out = points(16, seed=1)
    config = tiny(model={"mlp": {"hidden": [256]}}, val_dataset=held_out, methods=[{"ema": {"half_life": "2ba"}}])
    stopped, resumed, unbroken = broken_and_unbroken(config, 5, parallelism={"fsdp": 4})
    assert not resumed.state.methods["ema"].params["fc1.kernel"].sharding.is_fully_replicated
    assert_close((resumed.state, resumed.history), (unbroken.state, unbroken.history))
    assert_close(losses(resumed), losses(jcomposer.train(config, methods=[])))  # it trains on the raw weights

    assert_same_bits(stopped.model.fc1.kernel[...], stopped.state.methods["ema"].params["fc1.kernel"])
    log_probabilities = jax.nn.log_softmax(stopped.model(held_out["x"]))
    assert_close(resumed.history["loss/eval/total"][0], (5, -log_probabilities[np.arange(16), held_out["y"]].mean()))


@pytest.mark.long
def test_swa_resumed_inside_its_window_on_a_batch_norm_model():
    swa = {"swa": {"swa_start": "2ba", "swa_end": "1dur", "update_interval": "2ba"}}
    stopped, resumed, unbroken = broken_and_unbroken(tiny(model=ConvNet(), train_dataset=images(32), methods=[swa]), 5)
    assert (stopped.state.methods["swa"].snapshots, resumed.state.methods["swa"].snapshots) == (2, 4)
    assert_same_bits(resumed.state, unbroken.state)
    assert_same_bits(
        open_checkpoint("runs/run").weights(), unbroken.state.methods["swa"].params | unbroken.state.buffers
    )


@pytest.mark.long
def test_sam_every_second_step_resumed_on_an_odd_one():
    config = tiny(
        methods=[{"sam": {"rho": 1.0, "interval": 2}}], microbatches=2, optimizer={"sgd": {"lr": 0.1, "momentum": 0.9}}
    )
    _, resumed, unbroken = broken_and_unbroken(config, 3)
    assert losses(resumed) == losses(unbroken)

    # With a rate of 0, any trace of the step uphill would show in the saved weights.
    still = jcomposer.Trainer(config, optimizer={"sgd": {"lr": 0}}, max_duration="2ba")
    start = jax.tree.map(np.array, still.state.params)
    assert_same_bits(open_checkpoint(still.fit().run_dir).weights(), start)


@pytest.mark.long
def test_layer_freezing_resumed_after_it_has_begun_under_weight_decay():
    freezing = {"layer_freezing": {"freeze_start": 0.0, "buckets": 2}}
    config = tiny(
        model={"mlp": {"hidden": [8, 8]}}, methods=[freezing], optimizer={"adamw": {"lr": 0.1, "weight_decay": 0.5}}
    )
    stopped, resumed, unbroken = broken_and_unbroken(config, 7)
    assert_same_bits(resumed.state, unbroken.state)
    unmoved = {name for name, value in stopped.state.params.items() if (value == resumed.state.params[name]).all()}
    assert unmoved == {"fc1.kernel", "fc1.bias"}
