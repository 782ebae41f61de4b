"""What a search may change, and how a choice of values becomes a config."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..compare.trials import SETTINGS
from ..compare.variants import keys_of
from ..config import Config, parse_override, with_overrides
from ..config.overrides import full_path
from ..config.resolve import RunConfig
from ..optim import SGD, Adam, Muon, Optimizer
from ..optim.schedules import CosineDecay, Linear, WarmupStableDecay
from ..storage.credentials import without_secrets
from ..utils.components import as_list
from ..utils.errors import JComposerError
from ..utils.time import Time
from ..utils.validation import PYTHON_OBJECT, plain
from .watching import Survey

__all__ = ["Dimension", "Recipe", "Space", "Span", "read_space"]

Recipe = dict[str, Any]  # a value for each dimension in which it differs from the job

_SPAN = re.compile(r"(.*\d)\.\.(-?\d.*)")
# These would change how a trial is scored, or are set for each trial.
_OF_THE_SEARCH = {"seed", "val_dataset", "eval_subset_num_batches", "tokenizer", "callbacks", "run_name", "run_dir"}
_OF_THE_SEARCH |= SETTINGS.keys()
_FEWEST_STEPS = 20
_SCHEDULES = {"cool_down": "warmup_stable_decay", "linear": "linear", "cosine": "cosine_decay"}


class Span(NamedTuple):
    """All numbers between two, or all whole ones. A wide span is searched on a log scale."""

    low: float
    high: float

    @property
    def is_wide(self) -> bool:
        return 0 < 10 * self.low <= self.high


Dimension = Span | Sequence[Any]


def read_space(space: Mapping[str, Any] | Sequence[str], config: Config) -> dict[str, Dimension]:
    """By config key. `key=value` pins one, `key=a,b` lists values, and `key=low..high` spans them."""
    pairs = space.items() if isinstance(space, Mapping) else map(_parsed, as_list(space))
    dimensions = {full_path(config, path): _dimension(path, values) for path, values in pairs}
    for key in keys_of(dimensions.items()) & _OF_THE_SEARCH:
        raise JComposerError(f"--space cannot change {key}, which is the same for every trial. Set it in the job.")
    return dimensions


def _parsed(text: str) -> tuple[str, Any]:
    path, _, values = text.partition("=")
    if not (path and values.strip()):
        raise JComposerError(f"Cannot read --space {text}. Write it like optimizer.lr=1e-4..0.1, or batch_size=32,64.")
    return path, values if _SPAN.fullmatch(values) else parse_override(f"values=[{values}]")[1]


def _dimension(path: str, values: Any) -> Dimension:
    if isinstance(values, str) and (ends := _SPAN.fullmatch(values)):
        low, high = (parse_override(f"end={end}")[1] for end in ends.groups())
        if not all(type(end) in (int, float) and math.isfinite(end) for end in (low, high)) or low >= high:
            raise JComposerError(f"Cannot read {path}={values}. Give two numbers, the lower first, such as 1e-4..0.1.")
        return Span(low, high)
    if not (listed := plain(list(values) if isinstance(values, list | tuple | range) else [values])):
        raise JComposerError(f"The space has no values for {path}. List one or more.")
    if PYTHON_OBJECT in str(listed):
        raise JComposerError(f"The space takes only what a config file can hold. Give the values of {path} by name.")
    if without_secrets({path.rpartition(".")[2]: listed}) != {path.rpartition(".")[2]: listed}:
        raise JComposerError(f"The values of {path} would be stored, and one holds a secret. Set that in the job.")
    return listed


@dataclass(frozen=True, eq=False)
class Space:
    """Our dimensions are named by a word, or by a method and its argument. The user's start with `=`.

    Attributes:
        job: Without Composer's spellings.
        given: The user's dimensions. Ours leave the keys that those lie in alone.
        offered: By name, the specs of the user's further methods.
        only_given: Whether to search none of ours.
    """

    job: Config
    resolved: RunConfig
    given: Mapping[str, Dimension]
    offered: Mapping[str, Any]
    only_given: bool
    survey: Survey

    @cached_property
    def dimensions(self) -> dict[str, Dimension]:
        own: dict[str, Dimension] = {}
        if self._is_free("optimizer"):
            own |= {"optimizer": ["own", *self._optimizers]} if self._optimizers else {}
            own |= {"rate": Span(1 / 16, 16.0)} if isinstance(self.resolved.optimizer, Optimizer) else {}
        if self._is_free("schedulers"):
            own |= {"schedule": ["own", *_SCHEDULES], "warmup": [0.03, 0.1, 0.25]}
        if self._is_free("batch_size"):
            own["batch"] = [share for share in (0.25, 0.5, 1, 2, 4) if self._takes_batch(share)]
        if self._is_free("precision") and self.survey.suits_bf16:
            own["bf16"] = [False, True]
        for name, arguments in self.methods.items():
            own[name] = [False, True]
            own |= {f"{name}.{key}": values for key, values in arguments.items()}
        own |= {f"={path}": values for path, values in self.given.items()}
        return {name: values for name, values in own.items() if len(values) > 1}

    @cached_property
    def start(self) -> Recipe:
        """The job's own values, where our dimensions have them."""
        values = {"optimizer": "own", "rate": 1, "schedule": "own", "warmup": 0.03, "batch": 1, "bf16": False}
        values |= {name: name in self._own_methods for name in self.methods}
        values |= {
            f"{name}.{key}": own[0]
            for name in self.methods.keys() - {*self._own_methods, *self.offered}
            for key, own in self.methods[name].items()
        }
        return values

    @cached_property
    def methods(self) -> dict[str, Any]:
        if self.only_given or "methods" in self.given:
            return {}
        taken = {path.split(".")[1] for path in self.given if path.startswith("methods.")} | {*self.given}
        return {name: space for name, space in self.survey.methods.items() if name not in taken}

    @property
    def has_free_length(self) -> bool:
        return not {"max_duration", "scale_schedule_ratio"} & {*self.given} and not self.only_given

    @property
    def has_decay(self) -> bool:
        return any(isinstance(each, Linear | CosineDecay | WarmupStableDecay) for each in self.resolved.schedulers)

    @property
    def pins(self) -> Recipe:
        return {f"={path}": values[0] for path, values in self.given.items() if len(values) == 1}

    def shortest(self, recipe: Recipe) -> float:
        return min(1.0, _FEWEST_STEPS * recipe.get("batch", 1) / self.survey.steps)

    def recipe(self, values: Mapping[str, Any]) -> Recipe:
        """Without those that change nothing, so that equal configs have equal recipes."""
        whole = self.start | dict(values)

        def matters(name: str) -> bool:
            method, dot, _ = name.partition(".")
            is_idle = (dot and whole.get(method) is False) or (name == "warmup" and whole["schedule"] == "own")
            return not is_idle and (name not in self.start or whole[name] != self.start[name])

        return {name: whole[name] for name in self.dimensions if name in values and matters(name)}

    def config(self, recipe: Recipe, length: float) -> Config:
        """`length` is a share of the job's data, whatever the batch size."""
        values, job = self.start | recipe, self.resolved
        changes: dict[str, Any] = {"precision": "bf16"} if values["bf16"] else {}
        if recipe.keys() & {"optimizer", "rate"}:
            spec = self._optimizers.get(values["optimizer"]) or job.settings["optimizer"]
            changes["optimizer"] = _with_rates(spec, values["rate"])
        if name := _SCHEDULES.get(values["schedule"]):
            decay = {"t_decay": "0.7dur"} if values["schedule"] == "cool_down" else {}
            changes["schedulers"] = [{name: {"warmup_ratio": values["warmup"], **decay}}]
            changes["step_schedulers_every_batch"] = True
        if values["batch"] != 1:  # a contrastive loss depends on the rows of a batch
            changes["batch_size"] = int(job.batch_size * values["batch"])
            changes["eval_batch_size"] = job.eval_batch_size or job.batch_size
            length /= values["batch"] if self.has_free_length and Time.parse(job.max_duration or 0).unit == "ba" else 1
        if length != 1:
            changes["scale_schedule_ratio"] = _rounded(job.scale_schedule_ratio * length)
        chosen = recipe | self.pins
        given = [(path, chosen[f"={path}"]) for path in self.given if f"={path}" in chosen]
        return with_overrides(self._with_methods(with_overrides(self.job, changes), values), given)

    def describe(self, recipe: Recipe) -> str:
        def words(name: str, value: Any) -> str:
            if name in ("rate", "batch"):
                return f"{name} x{value:.3g}"
            if name in ("optimizer", "schedule"):
                return value
            if type(value) is bool and "." not in name and not name.startswith("="):
                return name if value else f"no {name}"
            return f"{name.lstrip('=')}={f'{value:.3g}' if type(value) is float else value!s:.40}"

        return ", ".join(words(*pair) for pair in (recipe | self.pins).items()) or "the job's own recipe"

    def _with_methods(self, config: Config, values: Recipe) -> Config:
        added = [name for name in self.methods if values[name] and name not in self._own_methods]
        names, specs = (
            [*self._own_methods, *added],
            [*as_list(config.methods), *(self.offered.get(x, x) for x in added)],
        )
        kept = {name: spec for name, spec in zip(names, specs, strict=True) if values.get(name, True)}
        arguments = {
            f"methods.{index}.{key}": values[f"{name}.{key}"]
            for index, name in enumerate(kept)
            for key in self.methods.get(name, ())
            if f"{name}.{key}" in values
        }
        return with_overrides(config, [("methods", list(kept.values())), *arguments.items()])

    @cached_property
    def _own_methods(self) -> list[str]:
        return [method.name for method in self.resolved.methods]

    @cached_property
    def _optimizers(self) -> dict[str, Any]:
        """Others than the job's own, with the settings that have worked on its kind of model."""
        own, survey = self.resolved.optimizer, self.survey
        rate = own.lr if isinstance(own, Adam) else 5e-5 if survey.is_pretrained else 3e-3
        adamw = {"adamw": {"lr": rate, "betas": [0.9, 0.99]}}
        muon: dict[str, Any] = {"lr": 0.02, "momentum": 0.9, "ns_steps": 4, "fallback": adamw}
        if survey.is_pretrained:
            muon |= {"lr": 2 * rate, "adjust_lr_fn": "match_rms_adamw"}
        elif survey.has_batch_norms:
            sgd = {"sgd": {"lr": 0.2, "momentum": 0.9, "nesterov": True}}
            muon |= {"lr": 0.075, "momentum": 0.8, "renormalize": True, "fallback": sgd}
        others = {"muon": {"muon": muon}} if survey.suits_muon and not isinstance(own, Muon) else {}
        is_grouped = bool(getattr(own, "param_groups", ())) or not isinstance(own, Optimizer)  # it may freeze some
        return {} if is_grouped else others | ({"adamw": adamw} if isinstance(own, SGD) else {})

    def _is_free(self, key: str) -> bool:
        return not self.only_given and key not in keys_of(self.given.items())

    def _takes_batch(self, share: float) -> bool:
        size = self.resolved.batch_size * share
        is_whole = size == int(size) and size >= (self.resolved.microbatches or 1)
        return share == 1 or (self.has_free_length and is_whole and self.survey.steps >= 4 * _FEWEST_STEPS * share)


def _with_rates(spec: Any, factor: float) -> Any:
    if isinstance(spec, Mapping):
        return {key: _rounded(factor * x) if key == "lr" else _with_rates(x, factor) for key, x in spec.items()}
    return [_with_rates(x, factor) for x in spec] if isinstance(spec, list) else spec


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")
