"""A run's start from PyTorch's, Composer's or the hub's files."""

import contextlib
from pathlib import Path
from typing import Any, Protocol

from ..checkpoint import Checkpoint, open_checkpoint
from ..checkpoint.manifest import describe_file
from ..checkpoint.selection import Selection
from ..config import Config
from ..core.clock import Clock
from ..core.errors import JComposerError
from ..core.interop import interop
from ..core.state import TrainState
from ..core.step import Step
from ..core.timeline import Timeline
from ..storage import Location, locate
from ..storage.urls import local

__all__ = ["Foreign", "first_weights_trace", "load_path_of", "open_load_path", "trace_of_checkpoint"]

_MODEL_FILES = ("config.json", "*.safetensors", "*.bin")


class Foreign(Protocol):
    @property
    def source(self) -> str: ...

    @property
    def remark(self) -> str:
        """Which layers start afresh, and which weights stay unused."""

    def clock(self, timeline: Timeline) -> Clock | None:
        """Where the run goes on, unless these are only weights."""

    def first_state(self, step: Step, seed: int, selection: Selection, optimizer: Any = None) -> TrainState: ...


def load_path_of(config: Config) -> Location | str | None:
    """A name on the hub stays text."""
    if isinstance(config.load_path, str) and interop("formats").is_hub_name(config.load_path):
        return config.load_path
    return locate(config.load_path, "load_path") if config.load_path else None


def open_load_path(load_path: Location | str, *, weights_only: bool) -> Checkpoint | Foreign:
    if isinstance(load_path, Location) and not interop("formats").recognizes(load_path):
        return open_checkpoint(load_path)
    content = interop("importing").read_content(load_path)
    return interop("composer").ComposerRun.of(str(load_path), content, weights_only=weights_only)


def first_weights_trace(load_path: Location | str | None, pretrained: Any) -> str | None:
    """What would change if something else lay there now. Nothing is downloaded to tell."""
    if not load_path and pretrained and Path(pretrained.address).is_absolute():
        load_path = local(pretrained.address)
    with contextlib.suppress(JComposerError):  # it may be gone by now
        return _trace_of(load_path) if isinstance(load_path, Location) else None
    return None


def _trace_of(load_path: Location) -> str | None:
    if load_path.local and load_path.local.is_file():
        return "a file of {} bytes with the checksum {}".format(*describe_file(load_path.local))
    if load_path.local and (load_path.local / "config.json").is_file():
        files = sorted(path for pattern in _MODEL_FILES for path in load_path.local.glob(pattern))
        return f"files with the sizes and checksums {list(map(describe_file, files))}"
    if load_path.exists():
        return load_path.version()
    return None if interop("formats").recognizes(load_path) else trace_of_checkpoint(open_checkpoint(load_path))


def trace_of_checkpoint(checkpoint: Checkpoint) -> str:
    return f"step {checkpoint.manifest.step} of the run {checkpoint.manifest.start['id']}"
