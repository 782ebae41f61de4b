"""A chosen recipe against the job itself: on fresh seeds, on all the data, and timed as whole processes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..compare.verdicts import Runs, judge
from .scores import Scores
from .stages import SEEDS, Choice, Goal, Next
from .trials import Stage, Trial

__all__ = ["Confirmation"]

_FRESH_SEEDS = range(1000, 1000 + SEEDS)
_CLEARLY = 1.05  # times as fast, in its slowest run against the job's fastest


@dataclass(frozen=True, eq=False)
class Confirmation:
    """`journal` has all trials, of which it picks its own."""

    choice: Choice | None
    journal: Sequence[Trial]
    scores: Scores
    goal: Goal

    @cached_property
    def sides(self) -> dict[Stage, list[Trial]]:
        """Without the trials that could not run to their end."""
        kept = [each for each in self.journal if not each.outcome or each.outcome.process]
        return {
            "job": [each for each in kept if each.stage == "job"],
            "tuned": [each for each in kept if each.stage == "tuned" and (each.recipe, each.length) == self.choice],
        }

    def next(self) -> Next | None:
        """The sides take turns, so that a machine's drift favours neither."""
        if not (choice := self.choice):
            return None
        for seed in _FRESH_SEEDS:
            turns = [Next("job", {}, 1, seed), Next("tuned", choice.recipe, choice.length, seed)]
            for turn in reversed(turns) if seed % 2 else turns:
                if all(each.seed != seed for each in self.sides[turn.stage]):
                    return turn
        return None

    @cached_property
    def runs(self) -> dict[str, Runs]:
        """Of the seeds that both sides have finished, if those are two or more."""
        outcomes = {side: {x.seed: x.outcome for x in own if x.outcome} for side, own in self.sides.items()}
        seeds, metric = sorted(outcomes["job"].keys() & outcomes["tuned"].keys()), self.scores.key.metric
        return {
            side: Runs(
                np.array([[own[seed].process for seed in seeds]]),
                np.array([[own[seed].metrics.get(metric) for seed in seeds]], float),
            )
            for side, own in outcomes.items()
            if len(seeds) > 1
        }

    @property
    def seconds(self) -> dict[str, float]:
        return {side: float(own.seconds.mean()) for side, own in self.runs.items()}

    @property
    def quality(self) -> dict[str, float]:
        return {side: float(own.quality.mean()) for side, own in self.runs.items()}

    @property
    def has_diverged(self) -> bool:
        return not all(map(math.isfinite, self.quality.values()))

    @property
    def noise(self) -> float:
        """Between the job's seeds alone, or an erratic recipe would excuse itself. So few may show too little."""
        return max(float(self.runs["job"].quality.std(ddof=1)), self.scores.noise)

    @property
    def falls_short(self) -> bool:
        return self.scores.sign * (self.quality["job"] - self.quality["tuned"]) > self.noise

    @property
    def has_passed(self) -> bool:
        if not self.runs or self.has_diverged:
            return False
        if self.goal == "time":
            is_faster = _CLEARLY * self.runs["tuned"].seconds.max() < self.runs["job"].seconds.min()
            return bool(is_faster) and not self.falls_short
        untimed = {side: own._replace(seconds=np.ones_like(own.seconds)) for side, own in self.runs.items()}
        is_better = judge(untimed, self.scores.sign).standings["tuned"].better_at is not None
        return is_better and self.scores.is_in_time(self.seconds["tuned"], self.seconds["job"])
