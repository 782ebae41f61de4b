"""Durations as Composer writes them: `10ep`, `500ba`, `1e6tok`, `0.1dur`, `1h30m`."""

import functools
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, cast, get_args

from .errors import ConfigError

__all__ = ["Time", "Unit"]

Unit = Literal["iter", "ep", "ba", "sp", "tok", "dur", "sec"]

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = rf"(?:{_DIGITS}\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{{1,2}})?"
_AMOUNT = re.compile(rf"({_NUMBER}) ?({'|'.join(get_args(Unit))})")
_WALL_CLOCK = re.compile(r"(?:([0-9]{1,9})h)?(?:([0-9]{1,9})m)?(?:([0-9]{1,9})s)?")


@functools.total_ordering
@dataclass(frozen=True)
class Time:
    """An amount of training. Only `dur`, a fraction of the run, need not be whole."""

    value: float
    unit: Unit

    def __post_init__(self) -> None:
        if self.unit not in get_args(Unit) or not 0 <= self.value < math.inf:
            raise ConfigError(f"{self} is not a time. Write it like 10ep, 500ba or 0.1dur.")
        if self.unit != "dur" and self.value != int(self.value):
            raise ConfigError(f"{self} is not a whole number. Use a smaller unit, or dur.")
        object.__setattr__(self, "value", float(self.value) if self.unit == "dur" else int(self.value))

    @classmethod
    def parse(cls, time: "Time | str | int") -> "Time":
        """Reads a time string, in any letter case. A bare integer counts epochs."""
        if isinstance(time, Time):
            return time
        if isinstance(time, int) and not isinstance(time, bool):
            return cls(time, "ep")
        text = str(time).strip().lower()
        if amount := _AMOUNT.fullmatch(text):
            number = Decimal(amount[1])  # a float would round large token counts
            return cls(int(number) if number == int(number) else float(number), cast(Unit, amount[2]))
        if text and (wall_clock := _WALL_CLOCK.fullmatch(text)):
            hours, minutes, seconds = map(int, wall_clock.groups("0"))
            return cls(3600 * hours + 60 * minutes + seconds, "sec")
        raise ConfigError(
            f"{time!r} is not a time. Write a number and one of the units ep, ba, sp, tok and dur, "
            "such as 10ep, or a wall-clock time such as 1h30m."
        )

    def __str__(self) -> str:
        return f"{self.value}{self.unit}"

    def __lt__(self, other: "Time | str") -> bool:
        return self.value < self._in_own_unit(other)

    def __add__(self, other: "Time | str") -> "Time":
        return Time(self.value + self._in_own_unit(other), self.unit)

    def __sub__(self, other: "Time | str") -> "Time":
        return Time(self.value - self._in_own_unit(other), self.unit)

    def __truediv__(self, other: "Time | str") -> "Time":
        return Time(self.value / self._in_own_unit(other), "dur")

    def __mul__(self, factor: float) -> "Time":
        value = self.value * factor
        return Time(value if self.unit == "dur" else int(value), self.unit)

    __rmul__ = __mul__

    def _in_own_unit(self, other: "Time | str") -> float:
        other = Time.parse(other)
        if other.unit != self.unit:
            raise ConfigError(f"{self} and {other} cannot be combined. Give both in one unit.")
        return other.value
