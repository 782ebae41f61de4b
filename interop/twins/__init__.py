"""PyTorch counterparts of the built-in models, and of the layers that methods put into any model."""

from .building import NoCounterpart, build_twin
from .rewrites import rewrite_in_place

__all__ = ["NoCounterpart", "build_twin", "rewrite_in_place"]
