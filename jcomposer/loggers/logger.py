"""The interface of loggers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ..callbacks import Callback
from ..core.timeline.clock import Clock

__all__ = ["Logger", "Masks", "Outcome", "RunInfo", "Stamp"]

Masks = Mapping[str, np.ndarray]
Outcome = Literal["finished", "paused", "failed"]


class Stamp(NamedTuple):
    """When something was logged: in seconds since 1970, and on the run's clock."""

    time: float
    clock: Clock


@dataclass(frozen=True)
class RunInfo:
    """What a logger learns of a run as it begins or goes on. Any thread may read it.

    Attributes:
        id: The same after every resume, and new after a restart.
        step: The step that it goes on from. What an earlier process logged after that is logged again.
        metrics: The latest value of every key, at that step.
        note: Tells the user a line.
        complain: Reports a fault. Only the first becomes a warning.
    """

    id: str
    name: str
    folder: Path
    step: int
    last_step: int | None
    metrics: Mapping[str, float]
    rank: int
    note: Callable[[str], None]
    complain: Callable[[str], None]


class Logger(Callback):
    """A callback that is also handed all that is logged. A fault in the methods below never stops the run.

    Attributes:
        background: Whether those methods are called on a thread of the logger's own, in order. By default they are,
            unless it also handles events, which would overtake them.
        every_process: Whether it works in all processes, and not only in the first.
        flush_seconds: How long entries gather before that thread hands them over.
        flush_batches: And for how many batches at most.
        timeout: How many seconds the end of the run waits for that thread, and one more for each MB of files.
        stamp: When the entry at hand was logged.
    """

    background: bool | None = None
    every_process = False
    flush_seconds = 1.0
    flush_batches: int | None = None
    timeout = 30.0
    stamp = Stamp(0.0, Clock())

    def begin(self, run: RunInfo) -> int | None:
        """Connects. If it returns the last step that it already holds, it is handed the run's values since then."""
        return None

    def log_hyperparameters(self, hyperparameters: Mapping[str, Any]) -> None:
        """The config, library versions and hardware, as one flat dict."""

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None: ...

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], step: int) -> None: ...

    def log_images(self, name: str, images: np.ndarray, step: int, masks: Masks | None = None) -> None:
        """`images` is uint8 NHWC, with 1, 3 or 4 channels. Each mask holds classes, as NHW."""

    def log_file(self, path: Path, name: str, step: int) -> None:
        """`name` is a relative path. The file may be deleted once this returns."""

    def log_checkpoint(self, folder: Path, step: int) -> None:
        """A whole checkpoint, which stays until this returns."""

    def flush(self) -> None:
        """Sends what it has gathered. In the background, it is called again after a fault that may pass."""

    def end(self, outcome: Outcome) -> None:
        """`fit` or `eval` is returning or raising. A later one begins again."""

    def takes(self, method: str) -> bool:
        """Whether it has a use for calls of that method. No file is copied that no logger takes."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(Logger, method)
