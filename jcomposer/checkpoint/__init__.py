"""Checkpoints: Orbax arrays by name, and a manifest that says what they are."""

from .manifest import FORMAT_VERSION, Manifest
from .reader import Checkpoint, saved_steps
from .writer import Writer

__all__ = ["FORMAT_VERSION", "Checkpoint", "Manifest", "Writer", "saved_steps"]
