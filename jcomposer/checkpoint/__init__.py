"""Checkpoints: Orbax arrays, and a manifest that says what they are."""

from .finding import open_checkpoint
from .manifest import FORMAT_VERSION, DamageError, Manifest
from .reader import Checkpoint
from .retention import Best
from .shelf import Shelf

__all__ = ["FORMAT_VERSION", "Best", "Checkpoint", "DamageError", "Manifest", "Shelf", "open_checkpoint"]
