"""Meshes, the rules that place a run on them, and the processes that share one.

The public names load on first use, so that the launcher can count GPUs without JAX.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..core.model.blocks import Checkpointing
    from ..core.model.layout import Layout
    from .mesh import Parallelism, make_layout
    from .world import World, initialize

__all__ = ["Checkpointing", "Layout", "Parallelism", "World", "initialize", "make_layout"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ..core.model import blocks
    from . import mesh, world

    return next(getattr(module, name) for module in (world, mesh, blocks) if hasattr(module, name))
