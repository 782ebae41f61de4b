"""Builds a run from a config, and drives it."""

from ..config import Config, load
from .inference import evaluate, load_model
from .process import Terminated
from .results import Result
from .trainer import Trainer, train

__all__ = ["Result", "Terminated", "Trainer", "TrainerHparams", "evaluate", "load", "load_model", "train"]

TrainerHparams = Config  # Composer's name
