"""The speed-up methods, for `make_step` and `train`. Their plain functions are in `jcomposer.functional`.

A file in this folder adds a method by naming it in its `__all__`. `make names` then tells type checkers of it.
"""

import importlib
import pkgutil
from collections.abc import Iterator

from ..core.model.job import Job
from ..core.model.variables import Variables
from ..core.step.health import Verdict
from ..core.step.method import Context, Method, Stage
from ..utils.components import Registry


def _built_in() -> Iterator[type[Method]]:
    for file in pkgutil.iter_modules(__path__):
        if file.name != "step":  # which needs the finished registry
            module = importlib.import_module(f".{file.name}", __name__)
            exported = (getattr(module, name) for name in module.__all__)
            yield from (value for value in exported if isinstance(value, type) and issubclass(value, Method))


_CLASSES = {method.__name__: method for method in _built_in()}
globals().update(_CLASSES)

METHODS = Registry(
    "method",
    {method.name: method for method in _CLASSES.values()},
    aliases={"curriculum_learning": "seq_length_warmup"},
)

__all__ = ["METHODS", "Context", "Job", "Method", "Stage", "Variables", "Verdict"]
__all__ += _CLASSES
