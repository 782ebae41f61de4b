"""What a search leaves: the verdict of its confirmation, `tuned.yaml`, and the report."""

import dataclasses
import json
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..compare.verdicts import Runs, judge
from ..config import Config
from ..config.resolve import resolve
from ..config.text import dump_yaml
from ..report import Figure, Section, Table, plotly_text, write_page
from ..report.page import check_page
from ..report.parts import colour
from ..storage.ownership import check_replaceable
from ..storage.urls import local
from ..utils.validation import PYTHON_OBJECT, plain
from .held_out import HeldOut
from .scores import Scores
from .space import Space
from .stages import Choice, Goal
from .trials import Trial

__all__ = ["Results", "Tuned", "check_outputs", "clock_time"]

_HEADER = "# Written by jcomposer tune.\n"
_CLEARLY = 1.05  # times as fast, in its slowest run against the job's fastest
_PLACES = {"run_name": None, "run_dir": None, "save_folder": None}  # the job's own run stays as it is


@dataclass(frozen=True, eq=False)
class Tuned:
    """A finished search. Its figures are the means of the confirmation, and None if there was none.

    Attributes:
        config: To pass to `train`. It is the job itself, unless the winner `is_confirmed`.
        changes: The keys in which it differs from the job.
        summary: The result in a few sentences.
        seconds: Of a whole process, for `job` and `tuned`. `quality` has their scores.
        pays_after: The number of runs that save as much time as the search took.
        best_run: With the goal `quality`, the folder of the best trial, which keeps its best checkpoint.
    """

    config: Config = field(repr=False)
    changes: dict[str, Any]
    is_confirmed: bool
    summary: str
    metric: str
    seconds: dict[str, float] | None
    quality: dict[str, float] | None
    speedup: float | None
    pays_after: int | None
    spent: float
    folder: Path
    best_run: Path | None


def check_outputs(folder: Path) -> None:
    check_page(folder / "report.html")
    check_replaceable(local(folder / "tuned.yaml"), _HEADER)


def clock_time(seconds: float) -> str:
    """As `--budget` takes it."""
    minutes, seconds = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = zip((hours, minutes, 0 if hours else seconds), "hms", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count) or "0s"


@dataclass(frozen=True, eq=False)
class Results:
    """Of one choice.

    Attributes:
        judged: How many choices have been confirmed or rejected, with this budget and smaller ones.
        sides: The confirmation's trials of the `job` and of the `tuned` recipe.
    """

    space: Space
    scores: Scores
    goal: Goal
    held_out: HeldOut
    judged: int
    spent: float
    choice: Choice | None
    sides: Mapping[str, Sequence[Trial]]

    def write(self, folder: Path) -> Tuned:
        is_confirmed = self.is_confirmed
        config = dataclasses.replace(self._candidate if is_confirmed else self.space.job, **_PLACES)  # type: ignore[arg-type]
        best_run = self.scores.best_in_time.folder if self.goal == "quality" else None
        summary = " ".join(self._sentences())
        check_outputs(folder)
        local(folder / "tuned.yaml").write(_as_yaml(config, summary).encode())
        write_page(folder / "report.html", f"Tuning of {config.provenance.stem}", list(self._sections(summary)))
        seconds, quality = (self._means(part) if self._runs else None for part in Runs._fields)
        return Tuned(
            config=config,
            changes={key: new for key, (_, new) in self._changes.items()} if is_confirmed else {},
            is_confirmed=is_confirmed,
            summary=summary,
            metric=self.scores.key.metric,
            seconds=seconds,
            quality=quality,
            speedup=(seconds and seconds["job"] / seconds["tuned"]) or None,
            pays_after=self._pays_after if is_confirmed and self.goal == "time" else None,
            spent=self.spent,
            folder=folder,
            best_run=best_run,
        )

    @cached_property
    def _candidate(self) -> Config:
        return self.space.config(*self.choice) if self.choice else self.space.job

    @cached_property
    def _changes(self) -> dict[str, tuple[Any, Any]]:
        old, new = (resolve(config).written for config in (self.space.job, self._candidate))
        return {key: (old[key], new[key]) for key in new if old[key] != new[key]}

    @cached_property
    def _runs(self) -> dict[str, Runs]:
        """Of the seeds that both sides have finished, if those are two or more."""
        seeds = set.intersection(*({each.seed for each in own if each.outcome} for own in self.sides.values()))
        outcomes = {
            side: [each.outcome for each in sorted(own, key=lambda x: x.seed) if each.seed in seeds and each.outcome]
            for side, own in self.sides.items()
        }
        return {
            side: Runs(
                np.array([[each.process for each in own]]),
                np.array([[each.metrics.get(self.scores.key.metric) for each in own]], float),
            )
            for side, own in outcomes.items()
            if len(seeds) > 1
        }

    def _means(self, part: str) -> dict[str, float]:
        return {side: float(getattr(runs, part).mean()) for side, runs in self._runs.items()}

    @property
    def _has_failed(self) -> bool:
        return not all(np.isfinite(runs).all() for runs in self._runs.values())

    @property
    def is_confirmed(self) -> bool:
        if not self._runs or self._has_failed:
            return False
        if self.goal == "quality":
            seconds = self._means("seconds")
            untimed = {side: runs._replace(seconds=np.ones_like(runs.seconds)) for side, runs in self._runs.items()}
            is_better = judge(untimed, self.scores.sign).standings["tuned"].better_at is not None
            return is_better and self.scores.is_in_time(seconds["tuned"], seconds["job"])
        is_faster = _CLEARLY * self._runs["tuned"].seconds.max() < self._runs["job"].seconds.min()
        return is_faster and self._lead >= -self._noise

    @property
    def _lead(self) -> float:
        quality = self._means("quality")
        return self.scores.sign * (quality["tuned"] - quality["job"])

    @property
    def _noise(self) -> float:
        """The standard deviation between seeds, which so few can make out to be smaller than it is."""
        return max(math.sqrt(np.mean([runs.quality.var(ddof=1) for runs in self._runs.values()])), self.scores.noise)

    @property
    def _pays_after(self) -> int:
        seconds = self._means("seconds")
        return math.ceil(self.spent / (seconds["job"] - seconds["tuned"]))

    def _sentences(self) -> Iterator[str]:
        gain = "faster" if self.goal == "time" else "better"
        if not self.is_confirmed:
            yield f"Nothing clearly {gain} was found, so tuned.yaml is the job as it is."
        if error := self.scores.last_error:
            yield f"The search ended early, since its last trials all failed: {error.rstrip('.')}."
        if not self.choice:
            yield from self._why_no_choice()
        elif not self._runs:
            yield "The confirmation ran out of time, or failed: see output.txt in the last folder under trials."
            yield "To finish it, repeat the command with a larger budget."
        elif self._has_failed:
            yield "A run of the confirmation diverged."
        else:
            yield from self._figures()
        yield f"The search took {clock_time(self.spent)}" + (
            f", and pays for itself after {self._pays_after} run(s)." if self.is_confirmed and gain == "faster" else "."
        )

    def _why_no_choice(self) -> Iterator[str]:
        scores, highest = self.scores, self.scores.highest
        yield f"None of {len(scores.estimates)} recipe(s) promised a gain on the held-out examples."
        if self.goal == "quality" and highest.stage != "baseline":
            yield f"Trial {highest.number} ({self._described(highest)}) scored better, but took longer than the job."
        if not self.space.only_given:
            yield "A larger budget would try more, since the search must leave time for a confirmation."

    def _figures(self) -> Iterator[str]:
        seconds, quality, name = self._means("seconds"), self._means("quality"), self.scores.key.metric
        subject = "The tuned recipe" if self.is_confirmed else "The best recipe"
        if self.is_confirmed and self.goal == "time":
            yield f"{subject} is {seconds['job'] / seconds['tuned']:.2f} times as fast."
            subject = "It"
        yield (
            f"{subject} scores {quality['tuned']:.4f} in {seconds['tuned']:.1f}s, and the job {quality['job']:.4f} in "
            f"{seconds['job']:.1f}s. These are means of {name} over {self._runs['job'].seconds.size} fresh seeds, "
            f"where a difference of {self._noise:.4f} is noise."
        )
        if not self.space.resolved.val_dataset:
            yield "The job has no val_dataset, so they are from the examples that the search chose on."
        if not self.is_confirmed and self.goal == "time" and self._lead < -self._noise:
            yield "It may get there if it trains for longer. The report lists its changes."

    def _sections(self, summary: str) -> Iterator[Section]:
        rows = [[key, *map(json.dumps, pair)] for key, pair in self._changes.items()]
        changes = [Table(["Key", "The job", "The best recipe"], rows, prose=True)] if rows else []
        yield Section("Result", [summary, *changes])
        held_out = f"{self.held_out.rows:,} examples that " + (
            "were set aside from train_dataset" if self.held_out.reserve else "were given for that"
        )
        if self.choice:
            scored_on = (
                "the job's val_dataset, which no other trial reads" if self.space.resolved.val_dataset else held_out
            )
            method = (
                "Each run is a whole process with nothing cached, on a seed that the search had not used. "
                f"They are scored on {scored_on}. With all budgets so far, {self.judged} recipe(s) came this far."
            )
            trials = sorted((each for own in self.sides.values() for each in own), key=lambda each: each.number)
            yield Section("Confirmation", [method, self._table(trials)])
        method = (
            f"The search chose on {held_out}. Each trial ran a whole schedule, at a share of the job's length. "
            "Trials that differ only in numbers reuse their compiled step, and the chart adds that time again. "
            "The dotted line is the score to reach."
        )
        yield Section("Search", [method, self._figure(), self._table(self.scores.trials)])

    def _described(self, trial: Trial) -> str:
        if trial.stage in ("job", "baseline"):
            return "the job as it is"
        return self.space.describe(trial.recipe)

    def _table(self, trials: Sequence[Trial]) -> Table:
        def row(trial: Trial) -> list[str]:
            score, outcome = self.scores.of(trial), trial.outcome
            quality = (outcome and outcome.fault) or "diverged" if score is None else f"{self.scores.sign * score:.4f}"
            seconds = f"{outcome.process:.1f}" if outcome and outcome.process else ""
            return [str(trial.number), trial.stage, self._described(trial), f"{trial.length:g}", seconds, quality]

        columns = ["Trial", "Stage", "Recipe", "Length", "Seconds", self.scores.key.metric]
        return Table(columns, list(map(row, trials)), prose=True)

    def _figure(self) -> Figure:
        scores, traces = self.scores, []
        for index, estimate in enumerate([scores.baseline, *scores.estimates]):
            trials = sorted(estimate.trials, key=lambda each: each.length)
            traces.append(
                {
                    "name": plotly_text(f"{self._described(trials[0]):.60}"),
                    "x": [estimate.seconds_at(each.length) for each in trials],
                    "y": [scores.sign * (scores.of(each) or 0) for each in trials],
                    "mode": "lines+markers",
                    "marker": {"color": colour(index), "size": 9},
                }
            )
        target = scores.sign * scores.target
        line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": target, "y1": target}
        layout = {
            "height": 460,
            "xaxis": {"title": {"text": "seconds of a whole process"}, "rangemode": "tozero"},
            "yaxis": {"title": {"text": plotly_text(scores.key.metric)}},
            "shapes": [line | {"line": {"color": "#5d6877", "width": 1, "dash": "dot"}}],
        }
        return Figure(traces, layout)


def _as_yaml(config: Config, summary: str) -> str:
    """Only the keys that are set. One that holds an object from Python is left for `train` to be given."""
    written, defaults = resolve(config).written, Config()
    settings = {key: x for key, x in written.items() if plain(getattr(config, key)) != plain(getattr(defaults, key))}
    objects = [key for key, x in settings.items() if PYTHON_OBJECT in str(x)]
    notes = summary + (f" Pass {', '.join(objects)} to train, as you did to tune." if objects else "")
    comment = textwrap.fill(" ".join(notes.split()), 118, initial_indent="# ", subsequent_indent="# ")
    return f"{_HEADER}{comment}\n{dump_yaml({key: x for key, x in settings.items() if key not in objects})}"
