"""The callbacks of a trial: one tells what suits the job, and one ends a trial that is not worth finishing."""

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from ..callbacks import Callback, Run
from ..compare.processes import Abandoned, Outcome
from ..compare.study import quality_key
from ..core.model.job import Job
from ..core.step.method import Method, SearchSpace, arrange
from ..kernels.processor import host
from ..methods import METHODS, Freeze, LoRA
from ..optim import Muon
from ..storage.disk import replacing
from ..utils.errors import ConfigError, JComposerError, JComposerWarning
from ..utils.keys import is_evaluated
from ..utils.validation import plain

__all__ = ["Referee", "Survey", "Surveyor", "noted"]

_NOTES = "notes.json"
_TIMED_SECONDS, _TIMED_STEPS = 2.0, 5  # before a run's length is projected


@dataclass(frozen=True)
class Survey:
    """What the baseline's trial has seen of the job.

    Attributes:
        has_batch_norms: And convolutions, whose scale then does not matter.
        methods: By name, those that suit it, with the values to try.
    """

    steps: int
    is_pretrained: bool
    suits_muon: bool
    has_batch_norms: bool
    suits_bf16: bool
    methods: dict[str, SearchSpace]


class Surveyor(Callback):
    steers = False

    def __init__(self, offered: Sequence[Method], is_pretrained: bool) -> None:
        self._offered, self._is_pretrained = offered, is_pretrained

    def fit_start(self, run: Run) -> None:
        step, job = run.train_step, run.train_step.job
        own, params = step.program.methods, job.variables.params
        is_adapted = any(isinstance(each, LoRA | Freeze) for each in own)
        is_pretrained = self._is_pretrained or is_adapted or bool(job.in_eval.loaded)
        kinds: dict[str, Any] = {**METHODS.entries, **{each.name: each for each in [*self._offered, *own]}}
        if is_adapted or not is_pretrained:
            del kinds[Freeze.name]
        spaces = {name: _space_of(kind, own, job) for name, kind in kinds.items()}
        spaces |= {each.name: spaces.get(each.name) or {} for each in self._offered}
        survey = Survey(
            steps=job.timeline.total_steps,
            is_pretrained=is_pretrained,
            suits_muon=_suits_muon(job),
            has_batch_norms=bool(job.skeleton.statistics) and any(x.ndim == 4 for x in params.values()),
            suits_bf16=job.precision == "fp32" and step.layout.device.platform == "cpu" and host().multiplies_bf16,
            methods={name: space for name, space in spaces.items() if space is not None},
        )
        _note(run.folder, survey=plain(dataclasses.asdict(survey)))


@dataclass(eq=False)
class Referee(Callback):
    """Abandons a trial that would take too long, or that is far behind when it is half done.

    Attributes:
        is_too_long: Takes the seconds that it took to start and compile, and those that all its steps will take.
        floor: The worst score that it may have then.
    """

    metric: str | None
    is_too_long: Callable[[float, float], bool] | None = None
    floor: float | None = None

    steers = False

    def init(self, run: Run) -> None:
        self._key = quality_key(Outcome(0, 0, dict.fromkeys(filter(is_evaluated, run.keys)), ""), self.metric)
        self._first: float | None = None  # the seconds of steps before those that are timed
        self._is_timed = self._is_scored = False

    def batch_end(self, run: Run) -> None:
        stepping = run.spent["steps"] + run.spent["waiting for data"]
        if self._first is None:
            self._first = stepping
        elif not self._is_timed and run.step > _TIMED_STEPS and stepping - self._first > _TIMED_SECONDS:
            self._is_timed, overhead = True, sum(run.spent.values()) - stepping
            steps = run.timeline.total_steps * (stepping - self._first) / (run.step - 1)
            if self.is_too_long and self.is_too_long(overhead, steps):
                _note(run.folder, projected=overhead + steps)
                raise Abandoned("too slow")

    def eval_after_all(self, run: Run) -> None:
        if self._is_scored or not run.timeline.total_steps <= 2 * run.step < 2 * run.timeline.total_steps:
            return
        self._is_scored, score = True, float(run.metrics[self._key.metric])
        if len(run.train_step.phases()) > 1:  # a model that has seen only small images says little yet
            return
        _note(run.folder, halfway=score)
        if self.floor is not None and (score < self.floor if self._key.mode == "max" else score > self.floor):
            raise Abandoned("far behind")


def noted(folder: Path) -> dict[str, Any]:
    """What the callbacks have found."""
    with contextlib.suppress(FileNotFoundError):
        return json.loads((folder / _NOTES).read_bytes())
    return {}


def _note(folder: Path, **notes: Any) -> None:
    with replacing(folder / _NOTES) as file:
        file.write(json.dumps(noted(folder) | notes).encode())


def _space_of(kind: Any, own: Sequence[Method], job: Job) -> SearchSpace | None:
    """None also where the method's own check has anything against its first values."""
    with warnings.catch_warnings(action="error", category=JComposerWarning):
        try:
            if (space := kind.search_space(job)) is not None and isinstance(kind, type):
                method = kind(**{name: values[0] for name, values in space.items()})
                arrange([*own, method])
                method.check(job)
        except (JComposerError, JComposerWarning, AttributeError):  # outputs may be no array
            return None
    return space


def _suits_muon(job: Job) -> bool:
    with contextlib.suppress(ConfigError):
        return bool(jax.eval_shape(Muon().for_model(job.layers).transformation().init, job.variables.params))
    return False
