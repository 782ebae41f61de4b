"""The teacher of a run that distils, loaded and held against the run's data."""

import dataclasses
import os
from typing import Any

from ..config.resolve import RunConfig
from ..data.conventions import Conventions, check_inputs, check_targets, heritage_of
from ..interop import from_pretrained
from ..interop.pretrained import find_pretrained
from ..interop.torch_models import as_flax
from ..methods import Distillation
from ..models.building import task_for
from ..utils.errors import ConfigError, at, require
from .data import Data

__all__ = ["teachers_in", "with_teacher"]


def with_teacher(config: RunConfig, data: Data) -> RunConfig:
    def settled(method: Distillation) -> Distillation:
        with at("methods", method.name, "teacher"):
            teacher = _loaded(method.teacher)
            _check(
                heritage_of(teacher).conventions, config.train_dataset.conventions(data.loader.source, training=True)
            )
        return method.with_teacher(teacher, task_for(teacher, config.task, data.loader.sample()))

    methods = [settled(each) if isinstance(each, Distillation) else each for each in config.methods]
    return dataclasses.replace(config, methods=methods)


def teachers_in(config: RunConfig) -> list[tuple[Any, Any]]:
    """Each with the task that calls it."""
    return [(each.teacher, each.teacher_task) for each in config.methods if isinstance(each, Distillation)]


def _loaded(teacher: Any) -> Any:
    from .inference import load_model  # which builds on the plan

    if hub := find_pretrained(teacher):
        fresh = (hub.load(0) if hub.is_module else hub.weights()).fresh
        require(not fresh, hub.address, f"has no weights for {next(iter(fresh), '')}. Fine-tune it first.")
        return from_pretrained(teacher)
    is_run = isinstance(teacher, str | os.PathLike) or hasattr(teacher, "run_dir")
    return load_model(teacher) if is_run else as_flax(teacher)


def _check(taught: Conventions, data: Conventions) -> None:
    """A teacher that reads the data in another way would teach nonsense."""
    try:
        check_inputs(taught, data)
        check_targets(taught, data)
    except ConfigError as error:
        raise ConfigError(f"does not fit train_dataset, which {error.problem}") from None
