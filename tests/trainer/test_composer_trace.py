"""A whole run of Composer's, repeated from its initial weights and its recorded rates."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jcomposer
from jcomposer import layers
from jcomposer.callbacks import EVENTS
from jcomposer.interop import to_numpy
from tests.reference import from_torch_layout, load_arrays, load_json, nhwc

TRACE = load_json("trainer_trace/trace.json")


class Net(nnx.Module):
    def __init__(self, weights):
        rngs = nnx.Rngs(0)
        self.conv1 = nnx.Conv(1, 4, (3, 3), padding=1, use_bias=False, rngs=rngs)
        self.conv2 = nnx.Conv(4, 8, (3, 3), 2, padding=1, use_bias=False, rngs=rngs)
        self.bn1, self.bn2 = layers.BatchNorm(4, rngs=rngs), layers.BatchNorm(8, rngs=rngs)
        self.fc = nnx.Linear(8, 4, rngs=rngs)
        for (layer, name), variable in nnx.to_flat_state(nnx.state(self)):
            theirs = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}.get(
                name, name
            )
            variable[...] = jnp.asarray(from_torch_layout(weights[f"module.{layer}.{theirs}"]))

    def __call__(self, x):
        x = nnx.relu(self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x))))))
        return self.fc(x.mean((1, 2)))


def replay(**changes):
    data, settings = load_arrays("trainer_trace/data.npz"), TRACE["settings"]
    # Composer cuts a batch into runs of rows, and we deal its rows out in turn.
    order = np.arange(32).reshape(4, 2, 4).swapaxes(1, 2).ravel()
    multipliers = jnp.array(TRACE["lr"]) / settings["optimizer"]["args"]["lr"]
    return {
        "model": Net(load_arrays("trainer_trace/initial_weights.npz")),
        "train_dataset": {"x": nhwc(data["train_x"])[order], "y": data["train_y"][order], "shuffle": False},
        "val_dataset": (nhwc(data["eval_x"]), data["eval_y"]),
        "batch_size": 8,
        "eval_batch_size": 8,
        "microbatches": 2,
        "max_duration": "3ep",
        "log_interval": "1ba",
        "optimizer": {"decoupled_sgdw": settings["optimizer"]["args"]},
        "schedulers": [lambda step: multipliers[step]],
        "methods": [{name: settings[name]} for name in ("label_smoothing", "gradient_clipping")],
        "parallelism": {"fsdp": 1},
    } | changes


@pytest.mark.parametrize("devices", [1, 4])
def test_losses_evaluations_weights_and_events(devices):
    events = []
    listener = type("Listener", (jcomposer.Callback,), {e: lambda self, run, e=e: events.append(e) for e in EVENTS})
    result = jcomposer.train(replay(parallelism={"fsdp": devices}, callbacks=[listener()]))

    def expect(key, steps, values):
        assert [step for step, _ in result.history[key]] == list(steps)
        np.testing.assert_allclose([value for _, value in result.history[key]], values, **TRACE["tolerance"])

    expect("loss/train/total", range(1, 13), TRACE["loss"])
    expect("lr", range(1, 13), TRACE["lr"])
    expect("metrics/eval/cross_entropy", TRACE["eval"]["batch"], TRACE["eval"]["CrossEntropy"])
    expect("metrics/eval/accuracy", TRACE["eval"]["batch"], TRACE["eval"]["MulticlassAccuracy"])
    for name, weight in to_numpy(result).items():
        if not name.endswith("num_batches_tracked"):
            expected = load_arrays("trainer_trace/final_weights.npz")[f"module.{name}"]
            np.testing.assert_allclose(weight, expected, **TRACE["tolerance"])

    # Composer also fires before_dataloader for the fetch that finds its loader empty.
    theirs = " ".join(event for event in TRACE["events"] if event in EVENTS).replace(
        "before_dataloader epoch_end", "epoch_end"
    )
    assert events == [*theirs.split(), "close"]
