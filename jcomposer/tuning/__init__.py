"""Finds the recipe that reaches a job's quality soonest, or that does best in its time."""

from .results import Tuned
from .starting import tune

__all__ = ["Tuned", "tune"]
