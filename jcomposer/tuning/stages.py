"""What a search does next with the time that it has left, and which recipe it ends on."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..compare.verdicts import SAME_TIME
from .proposals import propose
from .scores import Estimate, Scores
from .space import Recipe, Space
from .trials import Stage

__all__ = ["SEEDS", "Choice", "Goal", "Next", "Planner", "least_budget"]

Goal = Literal["time", "quality"]

SEEDS = 3  # of each side, in the confirmation

_SHORT = 0.35  # the share of the baseline's steps' time that a trial of the search takes
_SLACK = 1.05  # for a machine's drift
_MARGIN, _MOST_MARGIN = 6, 0.25  # times the noise in a score; and the share of the time that this may add
_WORTH_CONFIRMING = 1.1  # times as fast
_NEAR = 1.3  # between two lengths, for one trial to speak for the other


class Choice(NamedTuple):
    recipe: Recipe
    length: float


class Next(NamedTuple):
    stage: Stage
    recipe: Recipe
    length: float
    seed: int


def least_budget(goal: Goal, slots: int, growth: float, overhead: float, steps: float) -> float:
    """For the baseline, two short trials and the confirmation."""
    pair = 2 * overhead + growth * steps * (1 + (_SHORT if goal == "time" else 1))
    return overhead + steps + (2 * (overhead + _SHORT * steps) + _SLACK * SEEDS * pair) / slots


@dataclass(frozen=True)
class Planner:
    """Every trial runs a schedule to its end. The short ones rank recipes, and the final ones have a full length.

    Attributes:
        left: Seconds of the budget.
        growth: How many times as many steps a run takes on all the data, as in the confirmation.
        slots: How many trials run at once.
        has_confirmed_job: Whether the baseline's side of the confirmation is done, from a smaller budget.
    """

    space: Space
    scores: Scores
    goal: Goal
    left: float
    growth: float = 1
    slots: int = 1
    has_confirmed_job: bool = False

    @property
    def spare(self) -> float:
        """The seconds that the confirmation will not need."""
        baseline, best = self.scores.baseline, self.scores.best
        usual = baseline.seconds_at(self.growth)
        if self.goal == "quality":
            tuned = usual if self.scores.is_timed else best.seconds_at(self.growth)
        elif len(self.scores.estimates) < 2:  # no other recipe has had its chance yet
            tuned = baseline.seconds_at(self.growth * _SHORT)
        else:
            tuned = min(best.seconds_at(self.growth * self._with_margin(best, best.length)), usual)
        rounds = math.ceil(SEEDS / self.slots)
        return self.left - _SLACK * rounds * (tuned + usual * (not self.has_confirmed_job))

    def next(self) -> Next | None:
        scores, stages = self.scores, [each.stage for each in self.scores.trials]
        if (seeds := stages.count("baseline")) < SEEDS and self.spare > 15 * scores.baseline.seconds:
            return Next("baseline", {}, 1, seeds)
        if scores.last_error:
            return None
        final, search = self._final(), None if stages[-1] == "final" and self._is_ending else self._search()
        for_finals = scores.best.seconds_at(self._full_length(scores.best)) if self.space.has_free_length else 0
        if search and (self.spare >= self._cost(search) + for_finals or len(scores.estimates) < 2):
            return search if self.spare >= self._cost(search) else None
        return next((each for each in (final, search) if each and self.spare >= self._cost(each)), None)

    def choice(self) -> Choice | None:
        """None if no recipe that was judged at its full length promises a gain."""
        scores = self.scores
        if self.goal == "quality":
            best = scores.best_in_time
            return None if best.stage == "baseline" else Choice(best.recipe, best.length)
        timed = [(each.seconds_at(x), Choice(each.recipe, x)) for each in scores.estimates if (x := self._proven(each))]
        seconds, choice = min(timed, key=lambda pair: pair[0], default=(math.inf, None))
        return choice if seconds * _WORTH_CONFIRMING <= scores.baseline.seconds else None

    @property
    def _is_ending(self) -> bool:
        return self.spare < 4 * self.scores.best.seconds_at(self._short_length())

    def _search(self) -> Next | None:
        scores, best = self.scores, self.scores.best
        if self.space.has_free_length:
            if not any(each.stage == "search" for each in scores.trials):  # it tells what length is worth
                return Next("search", {}, _rounded(max(_SHORT, self.space.shortest({}))), 0)
            if self.goal == "time" and (halved := self._halved(best)):
                return Next("search", best.recipe, halved, 0)
        if (recipe := propose(self.space, scores)) is None:
            return None
        length = max(self._short_length(), self.space.shortest(recipe)) if self.space.has_free_length else 1
        return Next("search", recipe, _rounded(length), 0)

    def _halved(self, estimate: Estimate) -> float | None:
        """For a recipe that has reached the target at every length so far, while that would still save time."""
        length = _rounded(min(each.length for each in estimate.trials) / 2)
        is_worth = estimate.pace * length > estimate.overhead / 10 and length >= self.space.shortest(estimate.recipe)
        is_new = not any((each.recipe, each.length) == (estimate.recipe, length) for each in self.scores.trials)
        return length if is_worth and is_new and all(map(self.scores.reaches, estimate.trials)) else None

    def _final(self) -> Next | None:
        """The best recipes at their full length, on new seeds."""
        if not self.space.has_free_length:
            return None
        finalists, wanted = (self.scores.estimates[:1], 2) if self.goal == "time" else (self.scores.estimates[:3], 1)
        for each in finalists:
            length = _rounded(max(self._full_length(each), self.space.shortest(each.recipe)))
            tried = [own for own in self.scores.trials if own.stage != "baseline" and own.recipe == each.recipe]
            is_open = len(tried) == len(each.trials) and (each.recipe or self.goal == "time")  # none runs, or failed
            seconds, usual = each.seconds_at(length), self.scores.baseline.seconds
            is_timely = seconds * _WORTH_CONFIRMING <= usual if self.goal == "time" else seconds <= SAME_TIME * usual
            if is_open and is_timely and each.trials_near(length, _NEAR) < wanted:
                return Next("final", each.recipe, length, len(tried))
        return None

    def _full_length(self, estimate: Estimate) -> float:
        in_time = self.scores.length_in_time(estimate)
        if self.goal == "quality":
            return in_time
        return min(max(estimate.length, min(each.length for each in estimate.trials) / 2), in_time)

    def _short_length(self) -> float:
        """That of the best recipe's last trial if it will do, since equal lengths compare best."""
        usual, best = self.scores.baseline, self.scores.best
        seconds = min(max(_SHORT * usual.pace, self.spare / 20), usual.pace)
        wanted = min(seconds / best.pace, self._full_length(best)) or _SHORT
        last = best.trials[-1].length
        return last if 1 / 1.5 < wanted / last < 1.5 else wanted

    def _proven(self, estimate: Estimate) -> float | None:
        """A length at which its trials show that it reaches the target."""
        lengths = [each.length for each in estimate.trials if each.length >= estimate.length]
        if self.space.has_free_length and estimate.trials_near(estimate.length, _NEAR):
            lengths.append(estimate.length)
        return self._with_margin(estimate, min(lengths)) if lengths else None

    def _with_margin(self, estimate: Estimate, length: float) -> float:
        """The recipe that looks best has had some luck, which more training makes up for as far as that is cheap."""
        if not self.space.has_free_length:
            return length
        affordable = length + _MOST_MARGIN * estimate.seconds_at(length) / estimate.pace
        return _rounded(min(length * math.exp(_MARGIN * self.scores.noise / self.scores.slope), affordable))

    def _cost(self, trial: Next) -> float:
        return (self.scores.estimate_for(trial.recipe) or self.scores.best).seconds_at(trial.length)


def _rounded(length: float) -> float:
    return float(f"{length:.2g}")
