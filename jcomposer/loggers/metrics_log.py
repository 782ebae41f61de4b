"""A run's record: its files, the history in memory, and the loggers behind them."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..core.timeline.clock import Clock
from ..storage.retries import retrying
from ..utils.errors import JComposerError, printable
from ..utils.run_files import LOG, METRICS, TIMING
from .dispatcher import Dispatcher
from .media import Media, as_rows, read_lines
from .pictures import as_images, as_masks
from .terminal import say

__all__ = ["MetricsLog", "finite_or_none"]


class MetricsLog:
    """Gathers what is logged during a step into one line. With no folder, it neither writes nor speaks."""

    def __init__(self, folder: Path | None, loggers: Dispatcher, clock: Callable[[], Clock]) -> None:
        self.latest: dict[str, float] = {}
        self.history: dict[str, list[tuple[int, float]]] = {}
        self._folder, self.loggers, self._clock = folder, loggers, clock
        self._media = folder and Media(folder)
        self.guard: Callable[[], None] = lambda: None  # raises if the folder is no longer this run's
        self._row: dict[str, float] = {}
        self._text = bytearray()
        self._timing: dict[str, float] = {}  # of the row
        self._timing_size = 0
        self._kept_step: int | None = None  # until what a killed run left after that step has been cleared

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        values = {key: _number(key, value) for key, value in jax.device_get(dict(metrics)).items()}
        if self._row and self._row["step"] != step:
            self.commit()
        self._row = {"step": step} | self._row | values
        self._timing = {"step": step, "seconds": round(self._clock().seconds, 6), "time": round(time.time(), 6)}
        self._remember(values, step)
        self.loggers.send("log_metrics", values, step)

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], step: int) -> None:
        columns = [str(column) for column in columns]
        rows = as_rows(name, columns, rows)
        if self._media:
            self._prepare_to_write()
            self._media.add_table(name, columns, rows, step)
        self.loggers.send("log_table", name, columns, rows, step)

    def log_images(self, name: str, images: Any, step: int, masks: Mapping[str, Any] | None = None) -> None:
        images = as_images(name, images)
        masks = as_masks(name, masks, images)
        if self._media:
            self._prepare_to_write()
            self._media.add_images(name, images, masks, step)
        self.loggers.send("log_images", name, images, step, masks)

    def commit(self) -> None:
        """Writes the step's line. The first one replaces whatever `restore` did not keep."""
        if not self._row:
            return
        line, timing = _line(finite_or_none(self._row)), _line(self._timing)
        self._prepare_to_write()
        self._write(METRICS, len(self._text), line)
        self._write(TIMING, self._timing_size, timing)
        self._row = {}
        self._text += line
        self._timing_size += len(timing)

    @property
    def text(self) -> bytes:
        """The lines so far."""
        return bytes(self._text)

    def restore(self, text: bytes, latest: Mapping[str, float | None], step: int | None) -> None:
        """Goes back to a checkpoint's history. What a killed run logged after it will be logged again."""
        self.latest.clear()
        self.history.clear()
        self._row, self._text, self._kept_step = {}, bytearray(text), -1 if step is None else step
        for row in map(json.loads, text.splitlines()):
            logged_at = row.pop("step")
            self._remember(_with_nans(row), logged_at)
        self.latest.update(_with_nans(latest))
        path = self._folder and self._folder / METRICS
        if path and text and not (path.exists() and path.read_bytes().startswith(text)):
            self.guard()
            self._write(METRICS, 0, text)

    def note(self, text: str) -> None:
        """Tells the user, and keeps a copy in `logs/` if the disk allows."""
        if self._folder:
            say("stderr", *text.split("\n"))
            with contextlib.suppress(OSError), (self._folder / LOG).open("a", encoding="utf-8") as file:
                file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {printable(text)}\n")

    def _prepare_to_write(self) -> None:
        """Clears up no sooner, so that a Trainer that only predicts leaves the files as they are."""
        if not self._folder or not self._media:
            return
        self.guard()
        if (step := self._kept_step) is not None:
            self._media.drop_after(step)
            rows = read_lines(self._folder / TIMING)[: self._text.count(b"\n")]
            kept = b"".join(_line(row) for row in rows if row["step"] <= step)
            self._write(TIMING, 0, kept)
            self._timing_size, self._kept_step = len(kept), None

    def _write(self, name: str, offset: int, text: bytes) -> None:
        def write(path: Path) -> None:
            with path.open("ab") as file:
                file.truncate(offset)
                file.write(text)

        if path := self._folder and self._folder / name:
            retrying(lambda: write(path), f"write {path}")

    def _remember(self, values: Mapping[str, float], step: int) -> None:
        self.latest.update(values)
        for key, value in values.items():
            series = self.history.setdefault(key, [])
            if series and series[-1][0] == step:
                series.pop()
            series.append((step, value))


def finite_or_none(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {key: value if math.isfinite(value) else None for key, value in values.items()}


def _line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _with_nans(values: Mapping[str, float | None]) -> dict[str, float]:
    return {key: math.nan if value is None else value for key, value in values.items()}


def _number(key: str, value: Any) -> float:
    if key == "step" or np.size(value) != 1 or not isinstance(number := np.asarray(value).item(), int | float):
        raise JComposerError(
            f"Cannot log {key!r}: a key must not be 'step', and its value must be one number. It is {value!r:.60}."
        )
    return number
