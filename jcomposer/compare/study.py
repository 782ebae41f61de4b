"""From finished trials to the files that a comparison leaves: its report, and the winner's config."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ..checkpoint import Best
from ..config import Config
from ..config.resolve import resolve
from ..config.text import dump_yaml
from ..report import read_runs, sections, write_page
from ..storage.ownership import set_aside
from ..storage.urls import local
from ..trainer.plan import plan_run
from ..utils.errors import ConfigError, JComposerError
from ..utils.keys import is_evaluated, label_of
from .presentation import frontier_section
from .processes import Outcome
from .trials import Trial
from .verdicts import Comparison, Runs, judge

__all__ = ["Study", "check_metric", "quality_key"]

_HEADER = "# The winner of a comparison, written by jcomposer.\n"


def check_metric(config: Config, metric: str) -> None:
    """Against the keys that the job would log, told from shapes alone."""
    config = dataclasses.replace(config, device="cpu", parallelism=None)
    keys = filter(is_evaluated, plan_run(resolve(config), "plan").keys)
    quality_key(Outcome(0, 0, dict.fromkeys(keys), ""), metric)


def quality_key(outcome: Outcome, metric: str | None) -> Best:
    """By default the first evaluator's accuracy, or else its loss."""
    keys = list(outcome.metrics)
    label = label_of(keys[0])
    default = next(key for key in (f"metrics/{label}/accuracy", f"loss/{label}/total", keys[0]) if key in keys)
    try:
        return Best(metric or default).among(keys)
    except ConfigError as error:
        raise ConfigError(error.problem, origin="--metric") from None


@dataclass(frozen=True)
class Study:
    """`outcomes` are those of `trials`, which hold every variant at every length and seed."""

    trials: Sequence[Trial]
    outcomes: Sequence[Outcome]
    metric: str | None = None
    target: float | None = None

    @cached_property
    def lengths(self) -> list[float]:
        return sorted({trial.length for trial in self.trials})

    @cached_property
    def key(self) -> Best:
        baseline = self._of(self.trials[0].variant.name, self.lengths[-1])
        if not all(outcome.metrics for _, outcome in baseline):
            raise JComposerError("The baseline diverged, so it sets no quality to reach. Lower its learning rate.")
        return quality_key(baseline[0][1], self.metric)

    @cached_property
    def comparison(self) -> Comparison:
        asked = {str([trial.config.device, trial.config.parallelism]) for trial in self.trials}
        if len(devices := {outcome.devices for outcome in self.outcomes}) > len(asked):
            problem = f"The trials ran on different devices ({', '.join(sorted(devices))}), so their times differ."
            raise JComposerError(f"{problem} Run them on one kind of machine, with --restart.")
        names = dict.fromkeys(trial.variant.name for trial in self.trials)
        return judge({name: self._runs(name) for name in names}, 1 if self.key.mode == "max" else -1, self.target)

    def write_winner(self, file: Path) -> float:
        """At its shortest length that reaches the target, or the one at which it is better. That is returned."""
        name = self.comparison.winner
        standing = self.comparison.standings[name]
        index = standing.length if standing.better_at is None else standing.better_at
        trial = self._of(name, self.lengths[-1 if index is None else index])[0][0]
        elsewhere = dataclasses.replace(trial.config, run_name=None, run_dir=None, save_folder=None)
        if file.exists() and not file.read_bytes().startswith(_HEADER.encode()):
            set_aside(local(file))
        local(file).write((_HEADER + dump_yaml(resolve(elsewhere).written)).encode())
        return trial.length

    def write_report(self, file: Path) -> None:
        """Its curves are those of each variant's first full run."""
        names = self.comparison.standings
        records = [read_runs([self._of(name, self.lengths[-1])[0][0].folder])[0] for name in names]
        records = [dataclasses.replace(record, name=name) for record, name in zip(records, names, strict=True)]
        frontier = frontier_section(self.comparison, self.key.metric, self.lengths)
        write_page(file, f"Comparison of {self.trials[0].config.provenance.stem}", [frontier, *sections(records)])

    def _of(self, name: str, length: float) -> list[tuple[Trial, Outcome]]:
        pairs = zip(self.trials, self.outcomes, strict=True)
        return [(trial, outcome) for trial, outcome in pairs if (trial.variant.name, trial.length) == (name, length)]

    def _runs(self, name: str) -> Runs:
        outcomes = [[outcome for _, outcome in self._of(name, length)] for length in self.lengths]
        if any(each.metrics and self.key.metric not in each.metrics for row in outcomes for each in row):
            raise JComposerError(f"'{name}' logs no {self.key.metric}. Choose a --metric that all variants have.")
        seconds = [[each.seconds for each in row] for row in outcomes]
        return Runs(
            np.array(seconds),
            np.array([[each.metrics.get(self.key.metric) for each in row] for row in outcomes], float),
        )
