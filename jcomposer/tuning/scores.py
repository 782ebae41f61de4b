"""From trials of any length, how long each recipe would need to reach the baseline's quality."""

import itertools
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..checkpoint import Best
from ..compare.verdicts import SAME_TIME
from .space import Recipe
from .trials import Trial

__all__ = ["Estimate", "Scores"]

_FARTHEST = 6  # a recipe is taken to need at most e to this power times its trial's length, and at least the inverse
_JITTER = 0.1  # of the time to start and compile; a difference within it would rank recipes by chance
_MOST_ERRORS = 5
_GRACE = 2.0  # seconds beyond the same time, which nobody would miss


class Estimate(NamedTuple):
    """Of one recipe.

    Attributes:
        length: At which it would reach the target.
        pace: Its steps' seconds at length 1.
        overhead: Its seconds at any length, with nothing cached.
    """

    recipe: Recipe
    trials: Sequence[Trial]
    length: float
    pace: float
    overhead: float

    @property
    def seconds(self) -> float:
        return self.seconds_at(self.length)

    def seconds_at(self, length: float) -> float:
        return self.overhead + self.pace * length

    def trials_near(self, length: float, factor: float) -> int:
        return sum(1 / factor <= each.length / length <= factor for each in self.trials)


@dataclass(frozen=True, eq=False)
class Scores:
    """A score is a trial's metric, signed so that higher is better.

    Attributes:
        trials: All that have been started, the baseline's among them.
        rows: Of the data that they are scored on.
        is_timed: Whether a better score counts only in the baseline's time.
    """

    trials: Sequence[Trial]
    key: Best
    rows: int
    is_timed: bool = True

    @property
    def sign(self) -> int:
        return 1 if self.key.mode == "max" else -1

    def of(self, trial: Trial) -> float | None:
        quality = trial.outcome.metrics.get(self.key.metric) if trial.outcome else None
        return None if quality is None else self.sign * quality

    @cached_property
    def baseline(self) -> Estimate:
        return self._estimate([each for each in self._scored if each.stage == "baseline"])

    @cached_property
    def usual(self) -> float:
        """The baseline's score."""
        return self._mean(self.baseline.trials)

    @cached_property
    def noise(self) -> float:
        """By how much two seeds' scores may well differ: for a share of the rows, half its sampling error."""
        if self.sign > 0 and 0 <= self.usual <= 1:
            return math.sqrt(max(self.usual * (1 - self.usual), 1 / self.rows) / self.rows) / 2
        return 0.003 * abs(self.usual) or 1e-12

    @property
    def target(self) -> float:
        return self.usual - self.noise

    @cached_property
    def slope(self) -> float:
        """What the job's own recipe gains from a run that is e times as long."""
        shorter = [each for each in self._scored if not each.recipe and each.length < 0.75]
        slopes = [(self.usual - self._mean([each])) / -math.log(each.length) for each in shorter[:1]]
        return max([*slopes, 4 * self.noise])

    @cached_property
    def estimates(self) -> list[Estimate]:
        """The best first."""
        tried = [each for each in self._scored if each.stage != "baseline"]
        return sorted(map(self._estimate, _by_recipe(tried)), key=self.cost)

    def cost(self, estimate: Estimate) -> float:
        return estimate.seconds if self.is_timed else -self._mean(estimate.trials)

    @property
    def best(self) -> Estimate:
        return next(iter(self.estimates), self.baseline)

    def estimate_for(self, recipe: Recipe) -> Estimate | None:
        return next((each for each in self.estimates if each.recipe == recipe), None)

    def length_in_time(self, estimate: Estimate) -> float:
        """At which it takes as long as the baseline."""
        return max(self.baseline.seconds - estimate.overhead, 0) / estimate.pace

    def is_in_time(self, seconds: float, usual: float) -> bool:
        return not self.is_timed or seconds <= SAME_TIME * usual + _GRACE

    @cached_property
    def best_in_time(self) -> Trial:
        """The one with the highest score, of those that took no longer than the baseline."""
        times = ((each, own.seconds_at(each.length)) for own in self.estimates for each in own.trials)
        timely = [each for each, seconds in times if self.is_in_time(seconds, self.baseline.seconds)]
        return max([self.baseline.trials[0], *timely], key=lambda each: self._mean([each]))

    @property
    def highest(self) -> Trial:
        return max(self._scored, key=lambda each: self._mean([each]))

    @property
    def last_error(self) -> str | None:
        """If so many trials in a row could not run that the next would not either."""
        outcomes = [each.outcome for each in self.trials if each.outcome][-_MOST_ERRORS:]
        is_stuck = len(outcomes) == _MOST_ERRORS and not any(each.process for each in outcomes)
        return outcomes[-1].fault if is_stuck else None

    def reaches(self, trial: Trial) -> bool:
        return (score := self.of(trial)) is not None and score >= self.target

    @cached_property
    def _scored(self) -> list[Trial]:
        return [each for each in self.trials if self.of(each) is not None]

    def _mean(self, trials: Sequence[Trial]) -> float:
        return statistics.mean(self.of(each) or 0 for each in trials)

    def _estimate(self, trials: Sequence[Trial]) -> Estimate:
        outcomes = [each.outcome for each in trials if each.outcome]
        pace = max(sum(each.steps for each in outcomes) / sum(each.length for each in trials), 1e-3)
        # The first trial of a program compiled it, and the later ones found it in the cache.
        first = next(each.outcome for each in self._scored if each.program == trials[0].program and each.outcome)
        recipe, overhead = trials[0].recipe, first.process - first.steps
        if trials[0].stage == "baseline":
            return Estimate(recipe, trials, 1, pace, overhead)
        usual = self.baseline.overhead
        overhead -= np.clip(overhead - usual, -_JITTER * usual, _JITTER * usual)
        return Estimate(recipe, trials, self._length_needed(trials), pace, float(overhead))

    def _length_needed(self, trials: Sequence[Trial]) -> float:
        """Between two trials if it can be, and else along the slope with which others have crossed the target."""
        if len(around := self._around_target(trials)) == 2:
            lengths, leads = zip(*around, strict=True)
            return math.exp(np.interp(0, leads, lengths))
        ((length, lead),) = around
        return math.exp(length - np.clip(lead / self._slope_at_target, -_FARTHEST, _FARTHEST))

    @cached_property
    def _slope_at_target(self) -> float:
        """Of the last recipe to cross it. The next ones vary that, and must rank above it if they score above it."""
        searched = _by_recipe([each for each in self._scored if each.stage == "search"])
        for own in reversed(searched):
            if len(around := self._around_target(own)) == 2:
                run, rise = np.subtract(around[1], around[0])
                return max(float(rise / run), 4 * self.noise)
        return self.slope

    def _around_target(self, trials: Sequence[Trial]) -> list[tuple[float, float]]:
        """The log of the length, and the lead over the target: of the longest that falls short, and of the next."""
        groups = itertools.groupby(sorted(trials, key=lambda each: each.length), lambda each: each.length)
        points = [(math.log(length), self._mean(list(own)) - self.target) for length, own in groups]
        failing = [index for index, (_, lead) in enumerate(points) if lead < 0]
        return points[failing[-1] : failing[-1] + 2] if failing else points[:1]


def _by_recipe(trials: Sequence[Trial]) -> list[list[Trial]]:
    recipes: dict[str, list[Trial]] = {}
    for trial in trials:
        recipes.setdefault(json.dumps(trial.recipe, sort_keys=True), []).append(trial)
    return list(recipes.values())
