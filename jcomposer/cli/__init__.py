"""The `jcomposer` command. JAX loads only once a command needs it."""

from .app import main

__all__ = ["main"]
