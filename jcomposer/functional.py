"""The methods as plain functions of arrays, pytrees and keys, for any Flax loop.

Images are NHWC and classes lie on the last axis. Nothing changes in place.
"""

import inspect
import sys

from .methods import METHODS

_FUNCTIONS = {
    name: value
    for module in (sys.modules[method.__module__] for method in METHODS.entries.values())
    for name in module.__all__
    if not inspect.isclass(value := getattr(module, name))
}
globals().update(_FUNCTIONS)

__all__ = sorted(_FUNCTIONS)
