"""The jobs that the contract suite runs a method on. A method's test file may set `CONTRACT` to choose."""

import dataclasses
import importlib
import importlib.util
import pkgutil
from collections.abc import Callable

import numpy as np

from jcomposer import Method, methods
from tests.interop import twins
from tests.support import ONE_DEVICE, ConvNet, images

STEPS = 8
TOKENS = np.cumsum(np.random.default_rng(0).integers(1, 3, size=(32, 16)), axis=1) % 24


def vision(model=ConvNet):
    return {"model": model(), "train_dataset": images(32), "val_dataset": images(8, seed=1)}


def language():
    model = {"gpt2": {"n_layer": 1, "n_head": 2, "n_embd": 32, "n_positions": 16, "vocab_size": 24}}
    return {"model": model, "train_dataset": {"input_ids": TOKENS}, "val_dataset": {"input_ids": TOKENS[:8]}}


@dataclasses.dataclass(frozen=True)
class Contract:
    """How to put a method to work.

    Attributes:
        settings: The method's arguments, which must make it act within a run of `STEPS` steps.
        job: Returns the config keys for the model and the data, and any others that the method needs.
        active_at: A step in the middle of its work, at which the run is stopped and resumed.
        no_op: Whether it is meant to leave the run as it is.
        twin: Makes a stock PyTorch counterpart of the job's model, unless that is built in.
        tolerance: How far a sharded run may be from one device's.
    """

    settings: dict = dataclasses.field(default_factory=dict)
    job: Callable[[], dict] = vision
    active_at: int = 5
    no_op: bool = False
    tolerance: float = 2e-4
    twin: Callable[[], object] = twins.ConvNet

    def config(self, *listed, **changes):
        shared = {
            "batch_size": 8,
            "eval_batch_size": 8,
            "microbatches": 2,
            "max_duration": f"{STEPS}ba",
            "optimizer": {"decoupled_sgdw": {"lr": 0.1, "momentum": 0.5, "weight_decay": 1e-3}},
            "log_interval": "1ba",
            "eval_interval": "1dur",
            "save_interval": None,
            "parallelism": ONE_DEVICE,
            "loggers": [],
        }
        return shared | self.job() | {"methods": list(listed)} | changes


def all_methods():
    """Every method that a file of `jcomposer.methods` defines, by name."""
    found = {}
    for file in pkgutil.iter_modules(methods.__path__):
        module = importlib.import_module(f"jcomposer.methods.{file.name}")
        exported = (getattr(module, name) for name in module.__all__)
        found |= {cls.name: cls for cls in exported if isinstance(cls, type) and issubclass(cls, Method)}
    return dict(sorted(found.items()))


def contract_of(name):
    module = f"tests.methods.test_{name}"
    return (
        getattr(importlib.import_module(module), "CONTRACT", Contract())
        if importlib.util.find_spec(module)
        else Contract()
    )
