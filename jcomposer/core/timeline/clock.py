"""Counts of finished work, kept on the host, and the intervals that fire on them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ...utils.errors import ConfigError
from ...utils.time import Time
from .timeline import Timeline

__all__ = ["Clock", "Interval"]

_COUNTERS = {"ep": "epoch", "ba": "batch", "sp": "sample", "tok": "token", "sec": "seconds"}


class Clock(NamedTuple):
    """Python integers, so that no count of tokens overflows and reading one never waits for a device."""

    epoch: int = 0
    batch: int = 0
    sample: int = 0
    token: int = 0
    batch_in_epoch: int = 0
    sample_in_epoch: int = 0
    token_in_epoch: int = 0
    seconds: float = 0.0

    def after_batch(self, samples: int, tokens: int, seconds: float) -> "Clock":
        return Clock(
            self.epoch,
            self.batch + 1,
            self.sample + samples,
            self.token + tokens,
            self.batch_in_epoch + 1,
            self.sample_in_epoch + samples,
            self.token_in_epoch + tokens,
            self.seconds + seconds,
        )

    def after_epoch(self) -> "Clock":
        return self._replace(epoch=self.epoch + 1, batch_in_epoch=0, sample_in_epoch=0, token_in_epoch=0)

    def as_metrics(self) -> dict[str, int]:
        """The `time/` keys. Wall time is left out: it would differ between two runs of one config."""
        return {
            f"time/{name}": count
            for name, count in self._asdict().items()
            if name != "seconds" and (self.token or not name.startswith("token"))
        }


@dataclass(frozen=True)
class Interval:
    """Fires whenever one of its counters passes a multiple of its period. With no period it is off."""

    periods: tuple[tuple[str, int], ...] = ()

    @classmethod
    def plan(cls, times: Iterable[Time | str | int], timeline: Timeline) -> "Interval":
        periods = []
        for time in map(Time.parse, times):
            if time.unit == "iter":
                raise ConfigError("a run has no iterations. Give the interval in ep, ba, sp, tok or dur.")
            if time.unit == "tok":
                timeline.steps(time)  # refuses data without tokens, on which this would never fire
            if time.value and time.unit == "dur":
                periods.append(("batch", max(1, timeline.steps_to_reach(time))))
            elif time.value:
                periods.append((_COUNTERS[time.unit], int(time.value)))
        return cls(tuple(periods))

    def __bool__(self) -> bool:
        return bool(self.periods)

    def fires(self, before: Clock, after: Clock) -> bool:
        return any(getattr(before, name) // n != getattr(after, name) // n for name, n in self.periods)
