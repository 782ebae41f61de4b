"""Callbacks run on the host, between steps, and may steer the run."""

from ..core.components import Registry
from .callback import EVENTS, Callback
from .run import Run
from .run_directory_uploader import RunDirectoryUploader
from .speed_monitor import SpeedMonitor

__all__ = ["CALLBACKS", "EVENTS", "Callback", "Run", "RunDirectoryUploader", "SpeedMonitor"]

CALLBACKS = Registry("callback", {"speed_monitor": SpeedMonitor, "run_directory_uploader": RunDirectoryUploader})
