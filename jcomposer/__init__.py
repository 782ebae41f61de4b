"""Train Flax models to a given quality in less time, and serve them in PyTorch.

The public names load on first use, so that importing a method does not import the trainer.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .callbacks import Callback
    from .config import Config, Evaluator, load
    from .core.errors import ConfigError, DivergenceError, JComposerError, JComposerWarning, RunError
    from .core.method import Context, Method, Stage
    from .core.metrics import Metric
    from .core.state import TrainState
    from .core.step import Step
    from .core.task import Task
    from .core.time import Time
    from .core.timeline import Timeline
    from .loggers import Logger
    from .methods.step import make_step
    from .trainer import Result, Trainer, evaluate, load_model, train

__version__ = "0.1.0"

__all__ = [
    "Callback",
    "Config",
    "ConfigError",
    "Context",
    "DivergenceError",
    "Evaluator",
    "JComposerError",
    "JComposerWarning",
    "Logger",
    "Method",
    "Metric",
    "Result",
    "RunError",
    "Stage",
    "Step",
    "Task",
    "Time",
    "Timeline",
    "TrainState",
    "Trainer",
    "evaluate",
    "load",
    "load_model",
    "make_step",
    "train",
]

_HOMES = {
    "callbacks": ["Callback"],
    "config": ["Config", "Evaluator", "load"],
    "core.errors": ["ConfigError", "DivergenceError", "JComposerError", "JComposerWarning", "RunError"],
    "core.method": ["Context", "Method", "Stage"],
    "core.metrics": ["Metric"],
    "core.state": ["TrainState"],
    "core.step": ["Step"],
    "core.task": ["Task"],
    "core.time": ["Time"],
    "core.timeline": ["Timeline"],
    "loggers": ["Logger"],
    "methods.step": ["make_step"],
    "trainer": ["Result", "Trainer", "evaluate", "load_model", "train"],
}
_MODULES = (
    *("algorithms", "callbacks", "data", "functional", "interop", "kernels", "layers", "loggers", "methods"),
    *("metrics", "models", "optim", "parallel", "prompting", "report", "storage", "trainer"),
)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f".{name}", __name__)
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f".{home}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES])
