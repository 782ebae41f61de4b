"""Small models, data and checks that many tests share."""

import contextlib
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import jcomposer
from jcomposer import layers
from jcomposer.checkpoint.finding import find_directory
from jcomposer.cli import main
from jcomposer.storage import locate

ONE_DEVICE = {"fsdp": 1}


class ConvNet(nnx.Module):
    """A user's model with all that has state or that a method looks for. Its names defy call order."""

    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.stem = nnx.Conv(3, 16, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.pool = layers.MaxPool(2)
        self.down = nnx.Conv(16, 16, (3, 3), 2, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)
        self.classify = nnx.Linear(16, 4, rngs=rngs)

    def __call__(self, x):
        x = self.pool(nnx.gelu(self.norm(self.stem(x))))
        return self.classify(self.drop(nnx.gelu(self.down(x)).mean((1, 2))))


def images(count=48, seed=0, size=16):
    """Four classes that differ in colour."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=count)
    colours = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [-1, -1, 0]])[labels, None, None]
    return {"image": (rng.normal(size=(count, size, size, 3)) + colours).astype(np.float32), "label": labels}


def points(count=40, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 6)).astype(np.float32)
    return {"x": x, "y": x[:, :3].argmax(-1)}


def tiny(**changes):
    """The cheapest complete config: five steps an epoch."""
    config = {
        "model": {"mlp": {"hidden": [8]}},
        "train_dataset": points(),
        "batch_size": 8,
        "max_duration": "2ep",
        "log_interval": "1ba",
        "save_interval": None,
        "parallelism": ONE_DEVICE,
        "loggers": [],
    }
    return config | changes


class StopAt(jcomposer.Callback):
    def __init__(self, *steps):
        self.steps = steps

    def batch_end(self, run):
        if run.step in self.steps:
            run.pause()


def case(value, *, is_quick, shares_work=False):
    """A test's parameter, for `make test` or else `make test-long`. One worker takes the tests that share its work."""
    return pytest.param(
        value, marks=[pytest.mark.long] * (not is_quick) + [pytest.mark.xdist_group(value)] * shares_work
    )


def long(*values):
    """A test's parameters, for `make test-long` only."""
    return pytest.param(*values, marks=pytest.mark.long)


def saved_steps(run):
    directory = find_directory(locate(run, "run"))
    return directory.steps() if directory else []


def losses(result):
    return [value for _, value in result.history["loss/train/total"]]


def assert_same_bits(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_close(actual, expected, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), actual, expected)


@contextlib.contextmanager
def counting_compiles():
    """Yields the names of the programs that are compiled, or fetched from the cache, meanwhile."""
    names = []

    def listen(event, duration, fun_name="", **details):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name.removeprefix("jit(").removesuffix(")"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def command(capsys, *args):
    """Runs the command line in this process. Returns its status, stdout and stderr."""
    with pytest.raises(SystemExit) as exit:
        main(args)
    return exit.value.code or 0, *capsys.readouterr()


def python(*args, devices=1, variables=None, **options):
    """Starts another Python on the CPU."""
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)} | (variables or {})
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, args)], env=env, **streams | options)


def finish(process):
    """Its output, once it has ended well."""
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out
