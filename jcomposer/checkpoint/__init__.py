"""Checkpoints: Orbax arrays, and a manifest that says what they are."""

from .directory import CheckpointDirectory
from .finding import open_checkpoint
from .manifest import FORMAT_VERSION, DamageError, Manifest
from .reader import Checkpoint
from .retention import Best

__all__ = ["FORMAT_VERSION", "Best", "Checkpoint", "CheckpointDirectory", "DamageError", "Manifest", "open_checkpoint"]
