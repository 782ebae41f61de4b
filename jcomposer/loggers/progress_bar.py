"""Loss, throughput and time left: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta

from rich.cells import cell_len, set_cell_size
from rich.console import Console

from ..callbacks import Run
from ..core.timeline.clock import Clock
from ..utils.errors import one_line
from ..utils.keys import is_evaluated
from .logger import Logger
from .terminal import Stream, say, tapped, untapped

__all__ = ["ProgressBarLogger"]

_SECONDS_BETWEEN_DRAWS = 0.2
_SECONDS_BETWEEN_LINES = 10.0
_ERASE = "\r\x1b[K"


class ProgressBarLogger(Logger):
    """Shows only values that were logged anyway, so it never makes the host wait for a device."""

    def __init__(self, stream: Stream = "stderr") -> None:
        self._stream: Stream = stream
        self._line: _Line | None = None
        self._marks: deque[tuple[float, Clock]] = deque(maxlen=50)
        self._next_draw = self._next_line = 0.0
        self._eval_batches = 0

    def fit_start(self, run: Run) -> None:
        self._marks.clear()
        self._next_draw = self._next_line = 0.0
        console = Console(file=untapped(self._stream))
        if console.is_interactive:
            self._line = _Line(console)
            self._line.draw(_done(run), "compiling")

    def batch_end(self, run: Run) -> None:
        now, is_last = time.perf_counter(), run.step == run.last_step
        if now >= self._next_draw or is_last:
            self._next_draw = now + _SECONDS_BETWEEN_DRAWS
            self._marks.append((now, run.clock))
            if self._line:
                self._line.draw(_done(run), self._status(run), keep=is_last)
        if not self._line and run.has_logged and (now >= self._next_line or is_last):
            self._next_line = now + _SECONDS_BETWEEN_LINES
            say(self._stream, self._status(run))

    def eval_start(self, run: Run) -> None:
        self._eval_batches = 0

    def eval_batch_start(self, run: Run) -> None:
        self._eval_batches += 1
        if self._line and (now := time.perf_counter()) >= self._next_draw:
            self._next_draw = now + _SECONDS_BETWEEN_DRAWS
            self._line.draw(_done(run), f"step {run.step}  {run.evaluator}: batch {self._eval_batches}")

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        results = {key.removeprefix("metrics/"): value for key, value in metrics.items() if key.startswith("metrics/")}
        results = results or {key: value for key, value in metrics.items() if is_evaluated(key)}
        if results:
            say(self._stream, f"step {step}  " + "  ".join(f"{key} {value:.4f}" for key, value in results.items()))
            self._next_draw = 0.0

    def close(self, run: Run) -> None:
        if self._line:
            self._line.close()
        self._line = None

    def _status(self, run: Run) -> str:
        parts = [f"step {run.step}/{run.last_step}" if run.last_step else f"step {run.step}"]
        if "loss/train/total" in run.metrics:
            parts.append(f"loss {run.metrics['loss/train/total']:.4f}")
        (began, first), (now, last) = self._marks[0], (time.perf_counter(), run.clock)
        if last.batch > first.batch:
            unit, done = ("tokens", last.token - first.token) if last.token else ("samples", last.sample - first.sample)
            parts.append(f"{done / (now - began):,.0f} {unit}/s")
            if run.last_step:
                left = (run.last_step - run.step) * (now - began) / (last.batch - first.batch)
                parts.append(f"{timedelta(seconds=round(left))} left")
        return "  ".join(parts)


class _Line:
    """The terminal's last line, which gives way to whatever else is printed.

    Rich's live display would take the streams away from the `file` logger, and leave the cursor hidden after a kill.
    """

    def __init__(self, console: Console) -> None:
        self._console, self._lock, self._taps = console, threading.RLock(), contextlib.ExitStack()
        self._is_drawn = self._is_taken = False
        for stream in ("stdout", "stderr"):
            if untapped(stream).isatty():
                self._taps.enter_context(tapped(stream, self._give_way))

    def draw(self, done: float, text: str, *, keep: bool = False) -> None:
        text, width = one_line(text), self._console.width - 1  # a full line may wrap
        size = min(width - max(cell_len(text) + 1, 59), 60)  # steady, while the text changes
        if size >= 5:
            full, empty = "━─" if self._console.encoding.startswith("utf") else "#-"
            text = f"{full * round(done * size):{empty}<{size}} {text}"
        with self._lock:
            if not self._is_taken:
                self._write(_ERASE + set_cell_size(text, width).rstrip() + ("\n" if keep else ""))
                self._is_drawn = not keep

    def close(self) -> None:
        self._give_way("\n")
        self._taps.close()

    def _give_way(self, text: str) -> None:
        with self._lock:
            if self._is_drawn:
                self._write(_ERASE)
            self._is_drawn, self._is_taken = False, not text.endswith("\n")

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._console.file.write(text)
            self._console.file.flush()


def _done(run: Run) -> float:
    return min(run.step / run.last_step, 1.0) if run.last_step else 0.0
