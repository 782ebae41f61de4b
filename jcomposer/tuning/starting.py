"""`tune`: checks what it is given, before any trial has cost time."""

import contextlib
import functools
import math
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from ..compare.inputs import digest_of
from ..config import Config, load, with_overrides
from ..config.composer.translation import translated
from ..config.kinds import name_of
from ..config.resolve import RunConfig, resolve
from ..config.schema import KEYS
from ..parallel.gpus import visible_gpus
from ..trainer.trainer import ConfigLike
from ..utils.components import as_list
from ..utils.errors import ConfigError, JComposerError, require, require_choice
from ..utils.time import Time
from ..utils.validation import expand_path
from .held_out import HeldOut, hold_out
from .results import Tuned, check_outputs
from .search import Search
from .space import Dimension, Space, read_space
from .stages import Goal
from .trials import Journal, digest
from .watching import Surveyor

__all__ = ["tune"]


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
    offered = _offered(also_try)
    folder = expand_path(out or f"runs/tune-{job.provenance.stem}", "--out")
    check_outputs(folder)
    aside = hold_out(job, resolved, metric, held_out)
    _check_space(job, dimensions, aside, only_space=only_space)
    identity = digest([*_traces(job, aside), offered.settings, dimensions, only_space, goal, metric])
    journal = Journal(folder / "trials", identity, began, restart=restart)
    specs = {method.name: spec for method, spec in zip(offered.methods, as_list(also_try), strict=True)}
    space_for = functools.partial(Space, job, resolved, dimensions, specs, only_space)
    surveyor = Surveyor(offered.methods, bool(resolved.load_path) or name_of(job.model) == "pretrained")
    search = Search(job, resolved, aside, journal, seconds, goal, metric, surveyor, space_for, _slots(resolved))
    return search.run(folder)


def _offered(methods: Sequence[Any]) -> RunConfig:
    try:
        return resolve(Config(methods=as_list(methods)), ("methods",))
    except ConfigError as error:
        raise ConfigError(error.problem, error.path[2:], origin="--also-try") from None


def _traces(job: Config, held_out: HeldOut) -> Iterator[Any]:
    """What a search must not go on with once it has changed."""
    for config in [job] if held_out.reserve else [job, held_out.applied_to(job)]:
        yield resolve(config).settings, digest_of(config)
    yield re.sub(r"0x\w+", "", repr(job.model))  # the layers of one that was built in Python


def _seconds(budget: Time | str | float) -> float:
    with contextlib.suppress(ConfigError, OverflowError, ValueError):
        span = Time.parse(budget if isinstance(budget, str | Time) else f"{math.ceil(budget)}s")
        if span.unit == "sec" and span.value:
            return span.value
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
