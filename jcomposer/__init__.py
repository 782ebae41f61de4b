"""Train Flax models to a given quality in less time, and serve them in PyTorch.

`__init__.pyi` lists the public names. They load on first use, so that importing a method does not import the trainer.
"""

import importlib.util

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if not importlib.util.find_spec(f".{name}", __name__)]  # without the packages
