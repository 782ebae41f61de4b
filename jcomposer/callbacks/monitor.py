"""Callbacks whose statistics are computed inside the step."""

from typing import Any

from ..core.model.variables import Arrays
from ..core.step.probe import Seen
from ..core.timeline.timeline import Timeline
from ..utils.errors import at, require
from ..utils.time import Time
from .callback import Callback
from .run import Run

__all__ = ["Monitor", "Seen"]


class Monitor(Callback):
    """Override `measure`. It is compiled into the step, and runs once an `interval`."""

    steers = False

    def __init__(self, interval: Time | str = "10ba") -> None:
        with at("interval"):
            self.interval = Time.parse(interval)
        require(self.interval.value, "interval", "must be above 0.")

    def measure(self, seen: Seen) -> Arrays:
        """Arrays by name. It is pure, as a method's hooks are."""
        raise NotImplementedError

    def report(self, run: Run, values: dict[str, Any]) -> None:
        """Gets them on the host, in float32."""
        run.log(values)

    def period(self, timeline: Timeline) -> int:
        with at("callbacks"):
            return max(1, timeline.period(self.interval))

    def batch_end(self, run: Run) -> None:
        if reading := run.train_step.reading(self, run.step):
            self.report(run, reading.fetch())
