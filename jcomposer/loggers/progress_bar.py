"""Loss, throughput and time left: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from typing import Literal

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from ..callbacks import Run
from ..core.clock import Clock
from ..core.errors import printable
from .logger import Logger

__all__ = ["ProgressBar"]

_SECONDS_BETWEEN_DRAWS = 0.2
_SECONDS_BETWEEN_LINES = 10.0


class ProgressBar(Logger):
    """Shows only values that were logged anyway, so it never makes the host wait for a device."""

    def __init__(self, stream: Literal["stderr", "stdout"] = "stderr") -> None:
        self._stream = stream
        self._bar: Progress | None = None
        self._marks: deque[tuple[float, Clock]] = deque(maxlen=50)
        self._next_draw = self._next_line = 0.0

    def fit_start(self, run: Run) -> None:
        self._marks.clear()
        self._next_draw = self._next_line = 0.0
        console = Console(file=getattr(sys, self._stream))
        if console.is_interactive:
            columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=console, auto_refresh=False, expand=True, redirect_stdout=False)
            self._bar.add_task("compiling", total=run.last_step, completed=run.step)
            self._bar.start()

    def batch_end(self, run: Run) -> None:
        now = time.perf_counter()
        if now >= self._next_draw or run.step == run.last_step:
            self._next_draw = now + _SECONDS_BETWEEN_DRAWS
            self._marks.append((now, run.clock))
            if self._bar:
                self._bar.update(TaskID(0), completed=run.step, description=self._status(run), refresh=True)
        has_news = run.metrics.get("time/batch") == run.step
        if not self._bar and has_news and (now >= self._next_line or run.step == run.last_step):
            self._next_line = now + _SECONDS_BETWEEN_LINES
            self._print(self._status(run))

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        results = {key.removeprefix("metrics/"): value for key, value in metrics.items() if key.startswith("metrics/")}
        results = results or {k: v for k, v in metrics.items() if k.startswith("loss/") and "/train/" not in k}
        if results:
            self._print(f"step {step}  " + "  ".join(f"{key} {value:.4f}" for key, value in results.items()))

    def close(self, run: Run) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None

    def _status(self, run: Run) -> str:
        parts = [f"step {run.step}/{run.last_step}" if run.last_step else f"step {run.step}"]
        if "loss/train/total" in run.metrics:
            parts.append(f"loss {run.metrics['loss/train/total']:.4f}")
        (began, first), now, last = self._marks[0], time.perf_counter(), run.clock
        if last.batch > first.batch:
            unit, done = ("tokens", last.token - first.token) if last.token else ("samples", last.sample - first.sample)
            parts.append(f"{done / (now - began):,.0f} {unit}/s")
            if run.last_step:
                left = (run.last_step - run.step) * (now - began) / (last.batch - first.batch)
                parts.append(f"{timedelta(seconds=round(left))} left")
        return "  ".join(parts)

    def _print(self, line: str) -> None:
        if self._bar:
            self._bar.console.print(printable(line), markup=False, highlight=False, emoji=False)
        else:
            print(printable(line), file=getattr(sys, self._stream), flush=True)
