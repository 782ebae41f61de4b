"""Meshes, and the rules that place a run on them."""

from ..core.layout import Layout
from .mesh import Parallelism, make_layout

__all__ = ["Layout", "Parallelism", "make_layout"]
