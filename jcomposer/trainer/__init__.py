"""Builds a run from a config, and drives it."""

from .loading import evaluate, load_model
from .process import Terminated
from .trainer import Result, Trainer, train

__all__ = ["Result", "Terminated", "Trainer", "evaluate", "load_model", "train"]
