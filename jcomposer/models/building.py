"""From a model as a config gives it to one that can be traced, and to its task."""

import inspect
from typing import Any

from flax import nnx

from ..core.model.abstract_model import ModelSource
from ..core.model.job import Job
from ..core.task.task import Task
from ..utils.components import Component
from ..utils.validation import arguments_of, plain, validate_arguments, written_arguments
from . import TASKS

__all__ = ["from_class", "model_source", "task_for", "vocabulary_of"]


def from_class(model: Any, saved: Any = None) -> Any:
    """A class that takes `rngs` is built as if by name, with the arguments that a run has `saved` for it."""
    if not (inspect.isclass(model) and "rngs" in arguments_of(model)):
        return model
    arguments = written_arguments(saved)
    return Component(plain(model), model, validate_arguments(model, arguments))


def model_source(model: Any) -> ModelSource:
    if not isinstance(model, Component):
        return model
    if "rngs" not in model.given(rngs=None).args:
        return model.build()  # it seeds itself

    def build(rngs: nnx.Rngs) -> nnx.Module:
        return model.given(rngs=rngs).build()

    return build


def task_for(model: Any, task: Task | None, sample: Any = None) -> Task:
    """The user's, else the one that the model names as its `default_task`, else classification.

    A model that takes its batches in another layout, as PyTorch's do, adapts the task to a `sample` of them.
    """
    task = task or _default_task(model)
    return model.adapted_task(task, sample) if sample is not None and hasattr(model, "adapted_task") else task


def _default_task(model: Any) -> Task:
    is_named = isinstance(model, Component)
    default = getattr(model.factory if is_named else model, "default_task", "classification")
    settings = model.args if is_named else getattr(model, "settings", {})
    if default == "sequence_classification" and "num_labels" in settings:
        return TASKS.build({default: {"num_labels": settings["num_labels"]}}, Task)
    return TASKS.build(default, Task)


def vocabulary_of(job: Job) -> int | None:
    """How many tokens a built-in language model has."""
    return job.inspect(lambda model: getattr(model, "settings", {}).get("vocab_size"))
