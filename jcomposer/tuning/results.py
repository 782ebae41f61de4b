"""What a search leaves: its result in words, `tuned.yaml`, and the report."""

import dataclasses
import itertools
import json
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..config import Config
from ..config.resolve import resolve
from ..config.text import dump_yaml
from ..report import Figure, Section, Table, plotly_text, write_page
from ..report.page import check_page
from ..report.parts import colour
from ..storage.ownership import check_replaceable
from ..storage.urls import local
from ..utils.validation import PYTHON_OBJECT, plain
from .confirmation import Confirmation
from .held_out import HeldOut
from .scores import Scores
from .space import Space
from .trials import Trial

__all__ = ["Results", "Tuned", "check_outputs", "clock_time"]

_HEADER = "# Written by jcomposer tune.\n"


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
    """`judged` counts the recipes that have come as far as a confirmation, with this budget and smaller ones."""

    space: Space
    confirmation: Confirmation
    held_out: HeldOut
    judged: int
    spent: float

    def write(self, folder: Path) -> Tuned:
        confirmation, has_passed, seconds = self.confirmation, self.confirmation.has_passed, self.confirmation.seconds
        config = self._candidate if has_passed else self.space.job
        config = dataclasses.replace(config, run_name=None, run_dir=None, save_folder=None)  # the job's run stays
        summary = " ".join(self._sentences())
        local(folder / "tuned.yaml").write(_as_yaml(config, summary).encode())
        write_page(folder / "report.html", f"Tuning of {config.provenance.stem}", list(self._sections(summary)))
        return Tuned(
            config=config,
            changes={key: new for key, (_, new) in self._changes.items() if has_passed},
            is_confirmed=has_passed,
            summary=summary,
            metric=self._scores.key.metric,
            seconds=seconds or None,
            quality=None if confirmation.has_diverged else confirmation.quality or None,
            speedup=seconds["job"] / seconds["tuned"] if seconds else None,
            pays_after=self._pays_after,
            spent=self.spent,
            folder=folder,
            best_run=self._scores.best_in_time.folder if confirmation.goal == "quality" else None,
        )

    @property
    def _scores(self) -> Scores:
        return self.confirmation.scores

    @cached_property
    def _candidate(self) -> Config:
        return self.space.config(*self.confirmation.choice) if self.confirmation.choice else self.space.job

    @cached_property
    def _changes(self) -> dict[str, tuple[Any, Any]]:
        old, new = (resolve(config).written for config in (self.space.job, self._candidate))
        return {key: (old[key], new[key]) for key in new if old[key] != new[key]}

    @property
    def _pays_after(self) -> int | None:
        if not (self.confirmation.has_passed and self.confirmation.goal == "time"):
            return None
        return math.ceil(self.spent / (self.confirmation.seconds["job"] - self.confirmation.seconds["tuned"]))

    def _sentences(self) -> Iterator[str]:
        confirmation = self.confirmation
        if not confirmation.has_passed:
            gain = "faster" if confirmation.goal == "time" else "better"
            yield f"Nothing clearly {gain} was found, so tuned.yaml is the job as it is."
        if error := self._scores.last_error:
            yield f"The search ended early, since its last trials all failed: {error.rstrip('.')}."
        if not confirmation.choice:
            yield from self._why_no_choice()
        elif not confirmation.runs:
            yield "The confirmation ran out of time, or failed: see output.txt in the last folder under trials."
            yield "To finish it, repeat the command with a larger budget."
        elif confirmation.has_diverged:
            yield "A run of the confirmation diverged."
        else:
            yield from self._figures()
        payback = f", and pays for itself after {self._pays_after} runs" if self._pays_after else ""
        yield f"The search took {clock_time(self.spent)}{payback}."

    def _why_no_choice(self) -> Iterator[str]:
        highest = self._scores.highest
        yield f"None of {len(self._scores.estimates)} recipe(s) promised a gain on the held-out examples."
        if self.confirmation.goal == "quality" and highest.stage != "baseline":
            yield f"Trial {highest.number} ({self._described(highest)}) scored better, but took longer than the job."
        if not self.space.only_given:
            yield "A larger budget would try more, since the search must leave time for a confirmation."

    def _figures(self) -> Iterator[str]:
        confirmation, seconds, quality = self.confirmation, self.confirmation.seconds, self.confirmation.quality
        seeds = confirmation.runs["job"].seconds.size
        subject = "The tuned recipe" if confirmation.has_passed else "The best recipe"
        if self._pays_after:
            yield f"{subject} is {seconds['job'] / seconds['tuned']:.2f} times as fast."
            subject = "It"
        yield (
            f"{subject} scores {quality['tuned']:.4f} in {seconds['tuned']:.1f}s, and the job {quality['job']:.4f} in "
            f"{seconds['job']:.1f}s. These are means of {self._scores.key.metric} over {seeds} fresh seeds, "
            f"where a difference of {confirmation.noise:.4f} is noise."
        )
        if not self.space.resolved.val_dataset:
            yield "The job has no val_dataset, so they are from the examples that the search chose on."
        if confirmation.goal == "time" and confirmation.falls_short:
            yield "The recipe may get there if it trains for longer. The report lists its changes."

    def _sections(self, summary: str) -> Iterator[Section]:
        rows = [[key, *map(json.dumps, pair)] for key, pair in self._changes.items()]
        changes = [Table(["Key", "The job", "The best recipe"], rows, prose=True)] if rows else []
        yield Section("Result", [summary, *changes])
        held_out = f"{self.held_out.rows:,} examples that " + (
            "were set aside from train_dataset" if self.held_out.reserve else "were given for that"
        )
        if self.confirmation.choice:
            scored_on = (
                "the job's val_dataset, which no other trial reads" if self.space.resolved.val_dataset else held_out
            )
            method = (
                "Each run is a whole process with nothing cached, on a seed that the search had not used. "
                f"They are scored on {scored_on}. Only seeds that both sides have finished count. "
                f"With all budgets so far, {self.judged} recipe(s) came this far."
            )
            trials = sorted(itertools.chain(*self.confirmation.sides.values()), key=lambda each: each.number)
            yield Section("Confirmation", [method, self._table(trials)])
        method = (
            f"The search chose on {held_out}. Each trial ran a whole schedule, at a share of the job's length. "
            "Trials that differ only in numbers reuse their compiled step, and the chart adds that time again. "
            "The dotted line is the score to reach."
        )
        yield Section("Search", [method, self._figure(), self._table(self._scores.trials)])

    def _described(self, trial: Trial) -> str:
        if trial.stage in ("job", "baseline"):
            return "the job as it is"
        return self.space.describe(trial.recipe)

    def _table(self, trials: Sequence[Trial]) -> Table:
        def row(trial: Trial) -> list[str]:
            score, outcome = self._scores.of(trial), trial.outcome
            quality = (outcome and outcome.fault) or "diverged" if score is None else f"{self._scores.sign * score:.4f}"
            seconds = f"{outcome.process:.1f}" if outcome and outcome.process else ""
            what = [trial.stage, self._described(trial), f"{trial.length:g}", str(trial.seed_in(self.space.resolved))]
            return [str(trial.number), *what, seconds, quality]

        columns = ["Trial", "Stage", "Recipe", "Length", "Seed", "Seconds", self._scores.key.metric]
        return Table(columns, list(map(row, trials)), prose=True)

    def _figure(self) -> Figure:
        scores, traces = self._scores, []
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
