"""A run's record: `metrics.jsonl`, the history in memory, and the loggers behind them."""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..core.errors import JComposerError, printable
from .logger import Logger

__all__ = ["METRICS", "Journal", "finite_or_none"]

METRICS = "metrics.jsonl"


class Journal:
    """Gathers what is logged during a step into one line."""

    def __init__(self, folder: Path, loggers: Sequence[Logger]) -> None:
        self.latest: dict[str, float] = {}
        self.history: dict[str, list[tuple[int, float]]] = {}
        self._folder, self._loggers = folder, loggers
        self._row: dict[str, float] = {}
        self._bytes = self.lines = 0

    def log(self, metrics: Mapping[str, Any], step: int) -> None:
        values = {key: _number(key, value) for key, value in jax.device_get(dict(metrics)).items()}
        if self._row and self._row["step"] != step:
            self.commit()
        self._row = {"step": step} | self._row | values
        self._remember(values, step)
        for logger in self._loggers:
            logger.log_metrics(values, step)

    def commit(self) -> None:
        """Writes the step's line. The first one replaces whatever `restore` did not keep."""
        if not self._row:
            return
        line = json.dumps(finite_or_none(self._row)).encode() + b"\n"
        with (self._folder / METRICS).open("ab") as file:
            file.truncate(self._bytes)
            file.write(line)
        self._row, self._bytes, self.lines = {}, self._bytes + len(line), self.lines + 1

    def restore(self, lines: int, step: int, latest: Mapping[str, float | None]) -> None:
        """Takes back the history up to a checkpoint. What a killed run logged after it will be logged again."""
        path = self._folder / METRICS
        for line in (path.read_bytes() if path.exists() else b"").splitlines(keepends=True)[:lines]:
            try:
                row = json.loads(line)
                logged_at = row.pop("step")
            except (ValueError, KeyError, AttributeError, TypeError):
                break  # the machine went down before this line reached its disk
            if logged_at > step or not line.endswith(b"\n"):
                break
            self._remember(_with_nans(row), logged_at)
            self._bytes, self.lines = self._bytes + len(line), self.lines + 1
        self.latest.update(_with_nans(latest))

    def note(self, text: str) -> None:
        """Tells the user, and keeps a copy in `logs/`."""
        print(printable(text), file=sys.stderr)
        with (self._folder / "logs" / "run.log").open("a", encoding="utf-8") as file:
            file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {printable(text)}\n")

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


def _with_nans(values: Mapping[str, float | None]) -> dict[str, float]:
    return {key: math.nan if value is None else value for key, value in values.items()}


def _number(key: str, value: Any) -> float:
    if key == "step" or np.size(value) != 1 or not isinstance(number := np.asarray(value).item(), int | float):
        raise JComposerError(f"Cannot log {key!r}: a key other than 'step' takes one number, not {value!r:.60}.")
    return number
