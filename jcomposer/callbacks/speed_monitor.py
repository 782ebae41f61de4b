"""Throughput over the last few steps."""

import time
from collections import deque

from ..core.clock import Clock
from ..core.errors import require
from .callback import Callback
from .run import Run

__all__ = ["SpeedMonitor"]


class SpeedMonitor(Callback):
    """Logs batches, samples and tokens a second, on the steps that log the loss."""

    def __init__(self, window_size: int = 100) -> None:
        require(window_size >= 1, "window_size", "must be 1 or more.")
        self._window: deque[tuple[float, Clock]] = deque(maxlen=window_size + 1)

    def eval_end(self, run: Run) -> None:
        self._window.clear()

    def batch_end(self, run: Run) -> None:
        self._window.append((time.perf_counter(), run.clock))
        if len(self._window) < 2 or run.metrics.get("time/batch") != run.step:
            return
        (began, first), (ended, last) = self._window[0], self._window[-1]
        devices = run.train_step.program.layout.mesh.size
        done = {"batches": last.batch - first.batch, "samples": last.sample - first.sample}
        for unit, count in (done | ({"tokens": last.token - first.token} if last.token else {})).items():
            rate = count / (ended - began)
            run.log({f"throughput/{unit}_per_sec": rate, f"throughput/device/{unit}_per_sec": rate / devices})
