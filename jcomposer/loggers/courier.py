"""Carries entries to one logger, so that its faults and stalls stay its own."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..storage.credentials import scrub
from .logger import Logger, RunInfo, Stamp

__all__ = ["KINDS", "MOST_SECONDS_BETWEEN_ATTEMPTS", "Courier", "Entry", "History"]

History = Mapping[str, Sequence[tuple[int, float]]]

# What each method's entries are called, and how many may wait. Beyond that the oldest is dropped.
KINDS = {
    "log_hyperparameters": ("set(s) of hyperparameters", 1),
    "log_metrics": ("step(s) of metrics", 10_000),
    "log_table": ("table(s)", 1000),
    "log_images": ("set(s) of images", 100),
    "log_file": ("file(s)", 100),
    "log_checkpoint": ("checkpoint(s)", 3),
    "end": ("notice of the run's end", 1),
}
MOST_SECONDS_BETWEEN_ATTEMPTS = 30.0


@dataclass(frozen=True)
class Entry:
    """A call of one of a logger's methods. `files` keeps a copy on the disk for as long as the entry lives."""

    method: str
    args: tuple[Any, ...]
    stamp: Stamp
    files: Any = None


class Courier:
    """Calls the logger at once, from `begin` to `end`. Each `fit` has a new one."""

    def __init__(self, logger: Logger) -> None:
        self.logger, self.dropped = logger, Counter[str]()
        self.fault: str | None = None  # the first
        self._beginning: Callable[[], None] | None = None  # until it has succeeded
        self._next_try = 0.0

    def begin(self, run: RunInfo, history: History) -> None:
        self._beginning = functools.partial(self._begin, run, history, self.put)
        self._has_begun()

    def put(self, entry: Entry) -> None:
        if not (self._has_begun() and self._guarded(lambda: self._deliver(entry))):
            self.dropped[entry.method] += 1

    def finish(self, end: Entry) -> None:
        if self._has_begun():
            self._guarded(self.logger.flush)
        self.put(end)

    def wait(self) -> None:
        """For the work that `finish` has started."""

    def check(self) -> str | None:
        return self.fault

    def complain(self, problem: str) -> None:
        self.fault = self.fault or " ".join(scrub(problem, getattr(self.logger, "__dict__", {})).split())[:300]

    def losses(self) -> str:
        return ", ".join(f"{count} {KINDS[method][0]}" for method, count in self.dropped.items() if count)

    def _has_begun(self) -> bool:
        if (beginning := self._beginning) and time.monotonic() >= self._next_try:
            self._beginning = None
            if not self._guarded(beginning):
                self._beginning, self._next_try = beginning, time.monotonic() + MOST_SECONDS_BETWEEN_ATTEMPTS
        return not self._beginning

    def _begin(self, run: RunInfo, history: History, send: Callable[[Entry], None]) -> None:
        stamp = self.logger.stamp
        held = self.logger.begin(run)
        missed: dict[int, dict[str, float]] = {}
        for key, series in history.items() if isinstance(held, int) else ():
            for step, value in (pair for pair in series if pair[0] > held):  # type: ignore[operator]
                missed.setdefault(step, {})[key] = value
        for step, metrics in sorted(missed.items()):
            send(Entry("log_metrics", (metrics, step), stamp))

    def _deliver(self, entry: Entry) -> None:
        object.__setattr__(self.logger, "stamp", entry.stamp)  # a user's may be a frozen dataclass
        getattr(self.logger, entry.method)(*(dict(x) if type(x) is dict else x for x in entry.args))  # its to change

    def _guarded(self, action: Callable[[], object]) -> bool:
        try:
            action()
        except Exception as error:
            self._failed(error)
            return False
        return True

    def _failed(self, error: BaseException) -> None:
        self.complain(f"{type(error).__name__}: {error}")
