"""Runs the trials that the planner asks for, and then those of the confirmation."""

import contextlib
import dataclasses
import functools
import math
import shutil
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..checkpoint import Best
from ..compare.processes import Launch, Outcome
from ..compare.study import quality_key
from ..compare.trials import SETTINGS, needs_evaluations
from ..config import Config
from ..config.resolve import RunConfig
from ..storage.ownership import set_aside, stamp
from ..storage.urls import local
from ..utils.components import as_list
from ..utils.errors import JComposerError, first_line, printable
from ..utils.time import Time
from .confirmation import Confirmation
from .held_out import HeldOut
from .results import Results, Tuned, clock_time
from .scores import Scores
from .space import Space
from .stages import SEEDS, Choice, Goal, Planner, least_budget
from .trials import Journal, Trial
from .watching import Referee, Survey, Surveyor, noted

__all__ = ["Search"]

_FAR_BEHIND = 2.5  # slopes below the best trial's score, when both are half done
_UNSURE = 1.1  # a projected time may be this much too long
_TO_WRITE = 1.0  # seconds


@dataclass(eq=False)
class Search:
    """Each slot, here or in another process of a job array, takes whichever trial is next.

    Attributes:
        slots: The GPUs of each trial that runs at a time.
    """

    job: Config
    resolved: RunConfig
    held_out: HeldOut
    journal: Journal
    budget: float
    goal: Goal
    metric: str | None
    surveyor: Surveyor
    space_for: Callable[[Survey], Space]
    slots: Sequence[Sequence[str]]
    _stopping: threading.Event = field(default_factory=threading.Event)

    def run(self, folder: Path) -> Tuned:
        baseline = self._baseline()
        self._key: Best = quality_key(baseline, self.metric)
        self._space = self.space_for(Survey(**noted(self._first.folder)["survey"]))
        self._in_all_slots(self._next_of_the_search)
        *earlier, choice = self._choices()
        known = len(self.journal.trials())
        self._in_all_slots(lambda state: self._next_of_the_confirmation(state, choice, known))
        with self.journal.editing() as state:
            shutil.rmtree(self.journal.folder / "compiled", ignore_errors=True)
            tried = [self._confirmation(self.journal.trials(state), each) for each in [choice, *reversed(earlier)]]
            shown = next((each for each in tried if each.has_passed), tried[0])
            if (file := folder / "tuned.yaml").exists() and stamp(local(file)) != state.get("written"):
                set_aside(local(file))  # another search's, or edited
            judged = sum(bool(each.choice) for each in tried)
            tuned = Results(self._space, shown, self.held_out, judged, self._spent).write(folder)
            state["written"] = stamp(local(file))
        return tuned

    @property
    def _spent(self) -> float:
        return self.journal.spent()

    @property
    def _growth(self) -> float:
        """A run of so many epochs gets longer when the held-out examples come back."""
        reserve, is_in_epochs = self.held_out.reserve, Time.parse(self.resolved.max_duration or 0).unit == "ep"
        return 1 / (1 - reserve.share) if reserve and is_in_epochs and self.resolved.val_dataset else 1

    @property
    def _first(self) -> Trial:
        return self.journal.trials()[0]

    def _baseline(self) -> Outcome:
        """It stops within seconds if its pace shows that the budget is too small."""
        least_for = functools.partial(least_budget, self.goal, len(self.slots), self._growth)
        with self.journal.editing() as state:
            if not state["trials"]:
                self.journal.add(state, "baseline", {}, 1, 0)
        with self._first.lock():
            if not (outcome := self._first.outcome) or outcome.fault:
                most = _UNSURE * self.budget
                referee = Referee(self.metric, lambda *seconds: least_for(*seconds) > most)
                config = self._config(self._first, self.job, [referee, self.surveyor])
                self._say(f"The baseline runs first, without the {self.held_out.rows:,} examples to choose on.")
                outcome = self._launch(self._first, config, self.slots[0], self._stopping.is_set)
                self._tell(self._first, "the job as it is", outcome)
        projected = noted(self._first.folder).get("projected")
        if not projected and self._quality(outcome) is None:
            raise JComposerError("The job diverges, so it sets no quality to reach. Lower its learning rate.")
        overhead, whole = outcome.process - outcome.steps, projected or outcome.process
        least = least_for(overhead, max(whole - overhead, 0))
        if projected or (least > self.budget and len(self.journal.trials()) == 1):
            good = max(10 * whole, 1.5 * least)
            raise JComposerError(
                f"A budget of {clock_time(self.budget)} is too small, since one run of this job takes about "
                f"{clock_time(whole)}. It needs {clock_time(1.05 * least + self._spent * bool(projected))} at least, "
                f"and {clock_time(good)} is a good start."
            )
        return outcome

    def _in_all_slots(self, choose: Callable[[dict[str, Any]], Trial | None]) -> None:
        """Until `choose` has no more trials, and none is running in any process."""

        def work(gpus: Sequence[str]) -> None:
            while not self._stopping.is_set():
                with contextlib.ExitStack() as held:
                    with self.journal.editing() as state:
                        waiting = [each for each in self.journal.trials(state) if not each.outcome]
                        trial = next((each for each in waiting if _takes(held, each)), None)  # a killed one
                        if not trial and (trial := choose(state)):
                            held.enter_context(trial.lock())
                    if trial:
                        self._try(trial, gpus)
                    elif waiting:
                        time.sleep(0.5)
                    else:
                        return

        with ThreadPoolExecutor(len(self.slots)) as pool:
            try:
                for slot in [pool.submit(work, gpus) for gpus in self.slots]:
                    slot.result()
            except BaseException:
                self._stopping.set()
                raise

    def _next_of_the_search(self, state: dict[str, Any]) -> Trial | None:
        if state.get("budget", 0) >= self.budget or not (wanted := self._planner(self.journal.trials(state)).next()):
            return None
        return self.journal.add(state, *wanted)

    def _choices(self) -> list[Choice | None]:
        """One for each budget so far, so that all processes confirm the same recipe."""
        with self.journal.editing() as state:
            if state.get("budget", 0) < self.budget:
                choice = self._planner(self.journal.trials(state)).choice()
                state |= {"budget": self.budget, "choices": [*state.get("choices", []), choice]}
            return [each and Choice(*each) for each in state["choices"]]

    def _next_of_the_confirmation(self, state: dict[str, Any], choice: Choice | None, first: int) -> Trial | None:
        """Of the runs from the number `first` on, one may fail and be repeated."""
        trials = self.journal.trials(state)
        failures = sum(not each.outcome.process for each in trials[first:] if each.outcome)
        is_over = failures > 1 or self._spent + _TO_WRITE >= self.budget
        wanted = None if is_over else self._confirmation(trials, choice).next()
        return wanted and self.journal.add(state, *wanted)

    def _confirmation(self, trials: Sequence[Trial], choice: Choice | None) -> Confirmation:
        return Confirmation(choice, trials, self._scores(trials), self.goal)

    def _scores(self, trials: Sequence[Trial]) -> Scores:
        searched = [each for each in trials if each.stage not in ("job", "tuned")]
        return Scores(searched, self._key, self.held_out.rows, self.goal == "time" or not self._space.only_given)

    def _planner(self, trials: Sequence[Trial]) -> Planner:
        left = self.budget - self._spent - _TO_WRITE
        is_confirmed = len(self._confirmation(trials, None).sides["job"]) >= SEEDS
        return Planner(self._space, self._scores(trials), self.goal, left, self._growth, len(self.slots), is_confirmed)

    def _try(self, trial: Trial, gpus: Sequence[str]) -> None:
        """Whatever goes wrong in a trial is its result."""
        planner, confirms = self._planner(self.journal.trials()), trial.stage in ("job", "tuned")
        end = time.time() + (planner.left if confirms else planner.spare)
        is_the_job = trial.stage in ("job", "baseline")
        try:
            config = self.job if is_the_job else self._space.config(trial.recipe, trial.length)
            config = self._config(trial, config, [] if confirms else [self._referee(trial, planner.scores)])
            outcome = self._launch(trial, config, gpus, lambda: self._stopping.is_set() or time.time() > end)
        except (TimeoutError, JComposerError) as error:
            if self._stopping.is_set():
                return
            reason = first_line(error).removeprefix(f"Trial {trial.number}: ") if error.args else "out of time"
            (outcome := Outcome(0, 0, {}, "", fault=reason)).write(trial.folder)
        what = "the job as it is" if is_the_job else f"{self._space.describe(trial.recipe)} at length {trial.length:g}"
        self._tell(trial, what, outcome)
        with self.journal.editing() as state:
            trials = self.journal.trials(state)
            kept = self._scores(trials).best_in_time.number if self.goal == "quality" else None
            for each in (each for each in trials if each.outcome and each.number != kept):
                shutil.rmtree(each.folder / "checkpoints", ignore_errors=True)

    def _referee(self, trial: Trial, scores: Scores) -> Referee:
        if trial.stage != "search":
            return Referee(self.metric)
        nearest = min(scores.best.trials, key=lambda each: abs(math.log(each.length / trial.length)))
        halfway = noted(nearest.folder).get("halfway") if nearest.length <= trial.length else None
        floor = None if halfway is None else halfway - scores.sign * _FAR_BEHIND * scores.slope
        most = 3 * scores.best.seconds_at(trial.length) if scores.is_timed else math.inf
        return Referee(self.metric, lambda *seconds: sum(seconds) > most, floor)

    def _config(self, trial: Trial, config: Config, watchers: Sequence[Any]) -> Config:
        """Callbacks that only watch stay out, since they may write to the user's places."""
        specs = zip(as_list(self.job.callbacks), self.resolved.callbacks, strict=True)
        steering = [spec for spec, callback in specs if callback.steers]
        settings: dict[str, Any] = SETTINGS | {"run_name": f"Trial {trial.number}", "callbacks": [*steering, *watchers]}
        settings["seed"] = trial.seed_in(self.resolved)
        if watchers and self.goal == "quality":
            best = self.resolved.keep_best or (self._key.metric if trial.number else self.metric)
            settings |= {"eval_interval": "0.25dur", "save_interval": "1dur", "keep_best": best}
        elif watchers:
            settings |= {"eval_interval": "0.5dur", "save_interval": None}
        if needs_evaluations(self.resolved):
            del settings["eval_interval"]
        config = dataclasses.replace(config, **settings)
        return self.held_out.applied_to(config) if watchers or not self.resolved.val_dataset else config

    def _launch(self, trial: Trial, config: Config, gpus: Sequence[str], is_overdue: Callable[[], bool]) -> Outcome:
        shutil.rmtree(trial.folder, ignore_errors=True)
        cache = None if trial.stage in ("job", "tuned") else self.journal.folder / "compiled" / trial.program
        return Launch(config, trial.folder, cache=cache, best=self.resolved.keep_best).run(gpus, is_overdue)

    def _quality(self, outcome: Outcome) -> float | None:
        return outcome.metrics[quality_key(outcome, self.metric).metric] if outcome.metrics else None

    def _tell(self, trial: Trial, what: str, outcome: Outcome) -> None:
        quality = self._quality(outcome)
        result = (outcome.fault or "diverged") if quality is None else f"{quality:.4f} in {outcome.process:.1f}s"
        lead = {"job": "confirming ", "tuned": "confirming ", "final": "finalist "}.get(trial.stage, "")
        self._say(f"{trial.number}: {lead}{what}: {result}")

    def _say(self, line: str) -> None:
        clock = f"[{clock_time(self._spent)} of {clock_time(self.budget)}]"
        print(printable(f"{clock} {line}"), file=sys.stderr, flush=True)


def _takes(held: contextlib.ExitStack, trial: Trial) -> bool:
    return trial.claim(held) and not Outcome.read(trial.folder)  # it may have ended just now
