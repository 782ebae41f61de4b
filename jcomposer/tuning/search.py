"""`tune`: runs the trials that the planner asks for, and then the winner against the job."""

import contextlib
import dataclasses
import functools
import math
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import filelock

from ..checkpoint import Best
from ..compare.inputs import digest_of
from ..compare.processes import Launch, Outcome
from ..compare.study import quality_key
from ..compare.trials import SETTINGS
from ..config import Config, load, with_overrides
from ..config.composer.translation import translated
from ..config.kinds import name_of
from ..config.resolve import RunConfig, resolve
from ..config.schema import KEYS
from ..parallel.gpus import visible_gpus
from ..storage.ownership import set_aside, stamp
from ..storage.urls import local
from ..trainer.trainer import ConfigLike
from ..utils.components import as_list
from ..utils.errors import ConfigError, JComposerError, first_line, printable, require, require_choice
from ..utils.time import Time
from ..utils.validation import expand_path
from .held_out import HeldOut, hold_out
from .results import Results, Tuned, check_outputs, clock_time
from .scores import Scores
from .space import Dimension, Space, read_space
from .stages import SEEDS, Choice, Goal, Planner, least_budget
from .trials import Journal, Trial, digest
from .watching import Referee, Survey, Surveyor, noted

__all__ = ["tune"]

_FRESH_SEEDS = 1000  # from which the confirmation's count
_FAR_BEHIND = 2.5  # slopes below the best trial's score, when both are half done
_UNSURE = 1.1  # a projected time may be this much too long
_TO_WRITE = 1.0  # seconds


def tune(
    config: ConfigLike | None = None,
    *,
    budget: Time | str | float,
    out: str | os.PathLike[str] | None = None,
    goal: Goal = "time",
    metric: str | None = None,
    space: Mapping[str, Any] | Sequence[str] = (),
    only_space: bool = False,
    also_try: Sequence[Any] = (),
    held_out: Any = None,
    restart: bool = False,
    **overrides: Any,
) -> Tuned:
    """Finds the recipe that reaches a job's quality in the least time. Call it again to resume the search.

    Args:
        config: The job, as `train` takes it.
        budget: The time on the clock for all of it, such as `20m`, or seconds. Ten runs of the job is a good start.
        out: The folder for `tuned.yaml` and `report.html`. By default `runs/tune-<config>`.
        goal: `quality` looks for the best result in the job's own time.
        metric: The measure of quality. By default accuracy, or else the loss.
        space: For any config keys, a value to pin, a list of values, or a span such as `"1e-4..0.1"`.
        only_space: Whether to change nothing else.
        also_try: Further methods, such as your own.
        held_out: A data set to choose on, in place of examples that are set aside from `train_dataset`.
        restart: Whether to set an earlier search in the same folder aside.
        **overrides: Config keys, as `train` takes them.
    """
    began, seconds = time.time(), _seconds(budget)
    require_choice(goal, "goal", get_args(Goal))
    given = with_overrides(load({} if config is None else config), overrides)
    resolved = resolve(given)
    job = translated(given, KEYS)
    dimensions = read_space(space, job)
    problem = "would go on with an earlier run, and a search needs whole ones. Set load_weights_only: true."
    require(not resolved.load_path or resolved.load_weights_only, "load_path", problem)
    offered = resolve(dataclasses.replace(job, methods=as_list(also_try)), ("methods",))
    folder = expand_path(out or f"runs/tune-{job.provenance.stem}", "--out")
    check_outputs(folder)
    aside = hold_out(job, resolved, metric, held_out)
    _check_space(job, dimensions, aside, only_space=only_space)
    chosen_on = aside.applied_to(job)
    settings = [resolved.settings, resolve(chosen_on).settings, offered.settings, dimensions, only_space, goal, metric]
    identity = digest([settings, digest_of(job), held_out is not None and digest_of(chosen_on)])
    journal = Journal(folder / "trials", identity, began, restart=restart)
    options = (dimensions, dict(zip((x.name for x in offered.methods), as_list(also_try), strict=True)), only_space)
    surveyor = Surveyor(offered.methods, bool(resolved.load_path) or name_of(job.model) == "pretrained")
    search = _Search(job, resolved, aside, journal, seconds, goal, metric, surveyor, options, _slots(resolved))
    return search.run(folder)


@dataclass(eq=False)
class _Search:
    """Each slot, here or in another process of a job array, takes whichever trial is next.

    Attributes:
        options: What `Space` takes from the user.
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
    options: tuple[Any, ...]
    slots: Sequence[Sequence[str]]
    _stopping: threading.Event = field(default_factory=threading.Event)

    def run(self, folder: Path) -> Tuned:
        baseline = self._baseline()
        self._key: Best = quality_key(baseline, self.metric)
        self._space = Space(self.job, self.resolved, Survey(**noted(self._first.folder)["survey"]), *self.options)
        self._in_all_slots(self._next_of_the_search)
        *earlier, choice = self._choices()
        known = len(self.journal.trials())
        self._in_all_slots(lambda state: self._next_of_the_confirmation(state, choice, known))
        with self.journal.editing() as state:
            shutil.rmtree(self.journal.folder / "compiled", ignore_errors=True)
            trials, judged = self.journal.trials(state), sum(map(bool, [*earlier, choice]))
            facts = self._space, self._scores(trials), self.goal, self.held_out, judged, self._spent
            results = [Results(*facts, each, self._confirmation(trials, each)) for each in [choice, *earlier[::-1]]]
            if (file := folder / "tuned.yaml").exists() and stamp(local(file)) != state.get("written"):
                set_aside(local(file))  # another search's, or edited
            tuned = next((each for each in results if each.is_confirmed), results[0]).write(folder)
            state["written"] = stamp(local(file))
        return tuned

    @property
    def _spent(self) -> float:
        return self.journal.spent()

    @property
    def _first(self) -> Trial:
        return self.journal.trials()[0]

    def _baseline(self) -> Outcome:
        """It stops within seconds if its pace shows that the budget is too small."""
        with self.journal.editing() as state:
            if not state["trials"]:
                self.journal.add(state, "baseline", {}, 1, 0)
        with self._first.lock():
            if not (outcome := self._first.outcome) or outcome.fault:
                most, least_for = _UNSURE * self.budget, functools.partial(least_budget, self.goal, len(self.slots))
                referee = Referee(self.metric, lambda *seconds: least_for(*seconds) > most)
                config = self._config(self._first, self.job, [referee, self.surveyor])
                self._say(f"The baseline runs first, without the {self.held_out.rows:,} examples to choose on.")
                outcome = self._launch(self._first, config, self.slots[0], self._stopping.is_set)
                self._tell(self._first, "the job as it is", outcome)
        projected = noted(self._first.folder).get("projected")
        if not projected and not (
            outcome.metrics and outcome.metrics[quality_key(outcome, self.metric).metric] is not None
        ):
            raise JComposerError("The job diverges, so it sets no quality to reach. Lower its learning rate.")
        overhead, whole = outcome.process - outcome.steps, projected or outcome.process
        least = least_budget(self.goal, len(self.slots), overhead, max(whole - overhead, 0))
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
        """The sides take turns, so that a machine's drift favours neither. One run from `first` on may fail."""
        failures = sum(not each.outcome.process for each in self.journal.trials(state)[first:] if each.outcome)
        if not choice or failures > 1 or self._spent + _TO_WRITE >= self.budget:
            return None
        sides = self._confirmation(self.journal.trials(state), choice)
        for seed in range(_FRESH_SEEDS, _FRESH_SEEDS + SEEDS):
            for stage in ("tuned", "job")[:: 1 if seed % 2 else -1]:
                if all(each.seed != seed for each in sides[stage]):
                    return self.journal.add(state, stage, *(choice if stage == "tuned" else Choice({}, 1)), seed)  # type: ignore[arg-type]
        return None

    def _confirmation(self, trials: Sequence[Trial], choice: Choice | None) -> dict[str, list[Trial]]:
        """Its trials by side, but for those that could not run to their end."""
        kept = [each for each in trials if not each.outcome or each.outcome.process]
        return {
            "job": [each for each in kept if each.stage == "job"],
            "tuned": [each for each in kept if each.stage == "tuned" and (each.recipe, each.length) == choice],
        }

    def _scores(self, trials: Sequence[Trial]) -> Scores:
        searched = [each for each in trials if each.stage not in ("job", "tuned")]
        return Scores(searched, self._key, self.held_out.rows, self.goal == "time" or not self._space.only_given)

    def _planner(self, trials: Sequence[Trial]) -> Planner:
        left, is_confirmed = (
            self.budget - self._spent - _TO_WRITE,
            len(self._confirmation(trials, None)["job"]) >= SEEDS,
        )
        return Planner(self._space, self._scores(trials), self.goal, left, len(self.slots), is_confirmed)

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
        settings["seed"] = (self.resolved.seed + trial.seed) % 2**32
        if watchers and self.goal == "quality":
            best = self._key.metric if trial.number else self.metric
            settings |= {"eval_interval": "0.25dur", "save_interval": "1dur", "keep_best": best}
        elif watchers:
            settings |= {"eval_interval": "0.5dur", "save_interval": None}
        if steering:  # a stopper needs its evaluations
            del settings["eval_interval"]
        config = dataclasses.replace(config, **settings)
        return self.held_out.applied_to(config) if watchers or not self.resolved.val_dataset else config

    def _launch(self, trial: Trial, config: Config, gpus: Sequence[str], is_overdue: Callable[[], bool]) -> Outcome:
        shutil.rmtree(trial.folder, ignore_errors=True)
        cache = None if trial.stage in ("job", "tuned") else self.journal.folder / "compiled" / trial.program
        return Launch(config, trial.folder, cache=cache).run(gpus, is_overdue)

    def _tell(self, trial: Trial, what: str, outcome: Outcome) -> None:
        result = outcome.fault
        if not result:
            score = outcome.metrics.get(quality_key(outcome, self.metric).metric)
            result = f"{'diverged' if score is None else f'{score:.4f}'} in {outcome.process:.1f}s"
        lead = {"job": "confirming ", "tuned": "confirming ", "final": "finalist "}.get(trial.stage, "")
        self._say(f"{trial.number}: {lead}{what}: {result}")

    def _say(self, line: str) -> None:
        print(
            printable(f"[{clock_time(self._spent)} of {clock_time(self.budget)}] {line}"), file=sys.stderr, flush=True
        )


def _takes(held: contextlib.ExitStack, trial: Trial) -> bool:
    with contextlib.suppress(filelock.Timeout):
        held.enter_context(trial.lock().acquire(blocking=False))
        return not Outcome.read(trial.folder)  # it may have ended just now
    return False


def _seconds(budget: Time | str | float) -> float:
    with contextlib.suppress(ConfigError):
        if isinstance(budget, str | Time) and not str(budget).isdecimal():
            budget = parsed.value if (parsed := Time.parse(budget)).unit == "sec" else 0
        if 0 < float(budget) < math.inf:  # type: ignore[arg-type]
            return float(budget)  # type: ignore[arg-type]
    raise JComposerError("The budget must be a time on the clock, such as 90s, 20m or 1h30m.")


def _check_space(job: Config, dimensions: Mapping[str, Dimension], held_out: HeldOut, *, only_space: bool) -> None:
    """Each value by itself, before any trial has cost time."""
    if only_space and not dimensions:
        raise JComposerError("There is nothing to search. Give --space with --only-space.")
    firsts = [(path, values[0]) for path, values in dimensions.items()]
    for index, (path, values) in enumerate(dimensions.items()):
        for value in values:
            try:
                resolve(changed := with_overrides(job, [*firsts[:index], (path, value)]))
                held_out.check_same_rows(job, changed, path)
            except ConfigError as error:
                raise ConfigError(error.problem, error.path, origin=f"--space {path}") from None


def _slots(config: RunConfig) -> list[list[str]]:
    """A job takes all GPUs, unless its `parallelism` says how many it needs."""
    sizes = [getattr(config.parallelism, axis) for axis in ("replicas", "fsdp", "tensor", "sequence", "expert")]
    gpus = [] if config.device == "cpu" else visible_gpus()
    each = math.prod(sizes) if all(isinstance(size, int) and size > 0 for size in sizes) else len(gpus) + 1
    return [gpus[start : start + each] for start in range(0, len(gpus) - each + 1, each)] or [[]]
