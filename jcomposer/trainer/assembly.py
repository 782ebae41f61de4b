"""Fits the parts of a resolved config to one another: data to model, model to task, batch to devices."""

import dataclasses
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..checkpoint import Manifest
from ..config import Config
from ..core.batch import find_input, find_target
from ..core.components import Component
from ..core.errors import ConfigError, JComposerError, require
from ..core.job import Job
from ..core.layout import Layout
from ..core.origin import ModelSource
from ..core.task import Task
from ..core.validation import arguments_of, plain, validate_arguments
from ..data.loader import Loader
from ..data.source import ArraySource
from ..models import TASKS, MultiLabel, Regression

__all__ = ["checked", "count_microbatches", "from_class", "model_source", "sized", "task_for", "vocabulary_of"]


def from_class(model: Any, saved: Any = None) -> Any:
    """A class that takes `rngs` is built as if by name, with the arguments that a run has `saved` for it."""
    if not (inspect.isclass(model) and "rngs" in arguments_of(model)):
        return model
    arguments = next(iter(saved.values())) if isinstance(saved, dict) else {}
    return Component(plain(model), model, validate_arguments(model, arguments))


def sized(model: Any, task: Task | None, loader: Loader) -> Any:
    """A model by name or by class, with the sizes that the user left out taken from the data."""
    if not isinstance(model := from_class(model), Component):
        return model
    examples, facts = loader.source.known(), {}
    try:
        inputs = examples[find_input(examples, task.input_key if task else None)]
        facts = {"in_features": math.prod(inputs.shape[1:]), "in_channels": inputs.shape[-1]}
        targets = examples[find_target(examples, task.target_key if task else None)]
        if targets.shape == inputs.shape and jnp.issubdtype(inputs.dtype, jnp.integer) and inputs.ndim == 2:
            pass  # a label for each token tells no number of classes
        elif jnp.issubdtype(targets.dtype, jnp.floating) or isinstance(task, Regression | MultiLabel):
            facts["num_classes"] = targets.shape[-1] if targets.ndim > 1 else 1
        elif isinstance(loader.source, ArraySource):
            facts["num_classes"] = int(targets.max()) + 1
    except (JComposerError, AttributeError):
        pass  # no plain input or target: the model then asks for what it needs
    facts |= loader.source.facts
    return model.given(**facts, **{"num_labels": facts["num_classes"]} if "num_classes" in facts else {})


def model_source(model: Any) -> ModelSource:
    if not isinstance(model, Component):
        return model
    if "rngs" not in model.given(rngs=None).args:
        return model.build()  # it seeds itself

    def build(rngs: nnx.Rngs) -> nnx.Module:
        return model.given(rngs=rngs).build()

    return build


def task_for(model: Any, task: Task | None) -> Task:
    """The user's, else the one that the model names as its `default_task`, else classification."""
    is_named = isinstance(model, Component)
    default = getattr(model.factory if is_named else model, "default_task", "classification")
    if task or not isinstance(default, str):
        return task or TASKS.build(default, Task)
    settings = model.args if is_named else getattr(model, "settings", {})
    sizes = (
        {"num_labels": settings["num_labels"]}
        if default == "sequence_classification" and "num_labels" in settings
        else {}
    )
    return TASKS.build({default: sizes}, Task)


def vocabulary_of(job: Job) -> int | None:
    """How many tokens a built-in language model has."""
    return job.inspect(lambda model: getattr(model, "settings", {}).get("vocab_size"))


def checked(loader: Loader, job: Job, name: str) -> Loader:
    """Checks the examples against the model: all at once if they are in memory, else each batch as it is read."""
    task, source = job.task, loader.source
    needed = source.facts.get("vocab_size", 0)
    if needed and needed > (own := vocabulary_of(job) or needed):
        raise ConfigError(f"has a tokenizer of {needed} tokens, but the model has {own}. Use the model's own.", (name,))
    if type(task).check is Task.check:
        return loader
    sample = loader.sample()
    if source.prepare:
        sample = jax.eval_shape(lambda batch: source.prepare(batch, None), sample)  # type: ignore[misc]
    same_rows = jax.tree.map(lambda x: x.shape[1:], sample) == jax.tree.map(lambda x: x.shape[1:], job.batch)
    outputs = (job if same_rows else dataclasses.replace(job, sample=sample)).outputs

    def check(examples: Any, rows: Any) -> None:
        try:
            task.check(examples, outputs, rows)
        except JComposerError as error:
            raise ConfigError(str(error), (name,)) from None

    return loader.checked_by(check)


def count_microbatches(config: Config, layout: Layout, saved: Manifest | None) -> int:
    """Batch norm and dropout depend on the count, so a resumed run keeps its own where it can."""
    batch_size, size = config.batch_size or 1, config.microbatch_size
    needed = 1 if size == "auto" else math.ceil(batch_size / (size * layout.batch_shards))
    count = config.microbatches or max(needed, saved.microbatches if saved else 1)
    require(count <= batch_size, "microbatches", f"is more than the {batch_size} examples of a batch.")
    return count
