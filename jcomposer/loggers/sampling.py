"""Thins out what a run logs, for those who read along."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from ..core.timeline.clock import Clock, Interval
from ..core.timeline.timeline import Timeline
from ..utils.errors import at
from ..utils.keys import is_evaluated
from ..utils.time import Time

__all__ = ["Sampler", "matches_any", "position"]


class Sampler:
    """Admits the first and last logged steps, the first after each interval, and evaluations."""

    def __init__(self, interval: Time | str | int) -> None:
        with at("log_interval"):
            self._period = Time.parse(interval)
        self._interval = Interval()
        self._last_step: int | None = None
        self._admitted: Clock | None = None

    def plan(self, timeline: Timeline, last_step: int | None) -> None:
        with at("loggers", "log_interval"):
            self._interval = Interval.plan([self._period], timeline)
        self._last_step, self._admitted = last_step, None

    def admitted(self, metrics: Mapping[str, float], clock: Clock) -> dict[str, float]:
        clock = clock._replace(epoch=int(metrics.get("time/epoch", clock.epoch)))  # that counts the one just ended
        last = self._admitted
        is_due = not last or clock.batch in (last.batch, self._last_step) or self._interval.fires(last, clock)
        if is_due and "time/batch" in metrics:  # a callback's values between must not use up the loss's turn
            self._admitted = clock
        return {key: value for key, value in metrics.items() if is_due or is_evaluated(key)}


def matches_any(key: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(key, glob) for glob in globs)


def position(step: int, last_step: int | None) -> str:
    return f"[batch={step}/{last_step}]" if last_step else f"[batch={step}]"
