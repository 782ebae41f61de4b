"""A run's training data, read as the first weights expect it: with their tokenizer, classes and preprocessing."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from ..config.resolve import RunConfig, write_model
from ..core.model.job import Job
from ..core.model.layout import Layout
from ..core.step.method import plan_timeline
from ..core.timeline.timeline import Timeline
from ..data.conventions import PREPROCESSING, Conventions, Heritage, check_fine_tuning, names_classes
from ..data.datasets import Dataset, Examples
from ..data.language.tokenizer import load_tokenizer
from ..data.language.tokenizer_files import absolute_name
from ..data.pipeline.durations import with_tokens_counted
from ..data.pipeline.loader import Loader
from ..data.pipeline.source import ArraySource, Source
from ..data.vision.class_index import class_name
from ..models import TASKS, LanguageModeling, MaskedLanguageModeling
from ..models.building import task_for, vocabulary_of
from ..models.tasks import Classifying
from ..parallel import World
from ..utils.components import Component
from ..utils.errors import ConfigError, at, printable, require, suggest, warn
from ..utils.validation import plain
from .checks import refuse_table
from .lengths import as_rows
from .weights import WeightSource, may_replace_head

__all__ = ["Data", "build_data", "check_tokenizer", "following", "learnt_conventions", "with_class_weights"]

_MOST_TOKENS_FOR_BYTES = 1024  # a larger vocabulary is more than padding


class Data(NamedTuple):
    """`timeline` is what the config asks for. A resumed run may follow its stored one."""

    loader: Loader
    timeline: Timeline
    trains: bool  # or else this is held-out data, which only tells the shapes


def following(config: RunConfig, source: WeightSource, *, trains: bool = True) -> RunConfig:
    """`config`, with a model's folder absolute, one tokenizer throughout, and data that follows the model."""
    model, written = config.model, dict(config.written)
    if source.hub and isinstance(model, Component):
        model = dataclasses.replace(model, args={**model.args, "name": source.hub.address})
        written["model"] = write_model(model)
    own = getattr(config.train_dataset, "tokenizer", None) if trains else None
    if own and config.tokenizer:
        with at("tokenizer"):
            is_same = load_tokenizer(own).signature == load_tokenizer(config.tokenizer).signature
        require(is_same, "tokenizer", "differs from the one that train_dataset names. Remove one of the two.")
    name = config.tokenizer or own or source.heritage.tokenizer
    task = config.task if source.hub else task_for(model, config.task)  # a hub model's own is not known yet
    dataset = as_rows(config.train_dataset, task).for_model(name, source.is_masked(config)).for_task(config.task)
    dataset = dataset.for_pytorch() if source.is_pytorch(config) and isinstance(dataset, Examples) else dataset
    # Fewer classes than the model has get a head of their own, where that may be replaced.
    of_all = trains and bool(source.hub or may_replace_head(config)) and not source.resumed
    with at("train_dataset"):
        followed = _inherited(source) if trains else source.heritage.conventions
        dataset = dataset.following(followed, training=trains, of_all=of_all)
    name = name or (getattr(dataset, "tokenizer", None) if trains else None)
    written["tokenizer"] = tokenizer = name and absolute_name(name)
    if dataset.usual and isinstance(written["train_dataset"], dict):
        ((kind, args),) = written["train_dataset"].items()
        settled = {key: plain(dataset.setting(key)) for key in args if key in dataset.usual}
        written["train_dataset"] = {kind: args | settled}
    return dataclasses.replace(config, model=model, train_dataset=dataset, tokenizer=tokenizer, written=written)


def build_data(config: RunConfig, layout: Layout, world: World, *, trains: bool) -> Data:
    with at("train_dataset"):
        loader = config.train_dataset.loader(config.batch_size, config.seed, training=trains).spread(layout, world)
    refuse_table("train_dataset", loader.source, task_for(config.model, config.task))
    sizes = loader.timeline().lasting(config.max_duration, config.scale_schedule_ratio)
    timeline = with_tokens_counted(plan_timeline(sizes, config.methods), loader)
    problem = "is in epochs, but train_dataset repeats for ever."
    fix = "Drop its .repeat() or endless sampler, or give it a limit."
    require(timeline.planned_steps or not loader.source.endless, "max_duration", f"{problem} {fix}")
    return Data(loader, timeline, trains)


def with_class_weights(config: RunConfig, data: Data) -> RunConfig:
    """`config` with its task's class weights as a list, so that the run's checkpoints need no data to rebuild it."""
    if not (isinstance(task := config.task, Classifying) and isinstance(config.written["task"], dict)):
        return config
    ((kind, args),) = config.written["task"].items()
    if task.class_weights is None and not TASKS.built_in(kind):  # stored runs of such a task have no such key
        args = {key: x for key, x in args.items() if key != "class_weights"}
    elif isinstance(task.class_weights, str | Mapping):
        with at("task", kind, "class_weights"):
            weights = _listed_weights(task, config.train_dataset, data.loader.source)
        task, args = dataclasses.replace(task, class_weights=weights), args | {"class_weights": weights}
    return dataclasses.replace(config, task=task, written=config.written | {"task": {kind: args}})


def learnt_conventions(config: RunConfig, source: WeightSource, data: Data) -> Conventions:
    """After training. What the data does not tell stays as the first weights had it.

    Under `inherited` is what the data set could follow, so that it follows the same when the run resumes.
    """
    if not data.trains:
        return source.heritage.conventions
    first = dict(source.heritage.conventions)
    told = dict(config.train_dataset.conventions(data.loader.source, training=True))
    if not source.resumed and (may_replace_head(config) or source.new_layers):
        first.pop("classes", None)
    check_fine_tuning(first, told)
    if "classes" in first and not names_classes(told):
        told["classes"] = first["classes"]
    is_numbered = getattr(config.train_dataset, "class_index", None) is not None
    follows = (*PREPROCESSING, "classes") if is_numbered else PREPROCESSING
    inherited = {key: x for key, x in _inherited(source).items() if key in follows}
    kept = {key: x for key, x in first.items() if key in PREPROCESSING}
    tokenizer = {} if "tokenizer" in told else _tokenizer_of(config, source.heritage)
    return kept | tokenizer | told | ({"inherited": inherited} if inherited else {})


def check_tokenizer(given: RunConfig, source: WeightSource, data: Data, job: Job) -> None:
    """Refuses bytes in place of the tokens that weights were trained on. `given` is the config before `following`."""
    if given.tokenizer or getattr(given.train_dataset, "tokenizer", None) or source.heritage.tokenizer:
        return
    predicts_tokens = isinstance(job.task, LanguageModeling | MaskedLanguageModeling)
    size = vocabulary_of(job) or (job.outputs.shape[-1] if predicts_tokens else 0)
    problem = f"Text would be read as bytes, since no tokenizer is named, but the model has {size:,} tokens."
    is_loaded = bool(given.load_path) and size > data.loader.source.facts.get("vocab_size", size)
    if is_loaded or (size > _MOST_TOKENS_FOR_BYTES and isinstance(given.model, nnx.Module)):
        raise ConfigError(f"{problem} Name the one that its weights were trained with, or bytes.", ("tokenizer",))
    if size > _MOST_TOKENS_FOR_BYTES:
        warn(f"{problem.replace('would be', 'is')} Set tokenizer to the model's own.")


def _listed_weights(task: Classifying, dataset: Dataset, source: Source) -> list[float]:
    classes = dataset.conventions(source, training=True).get("classes", {})
    count = max(source.facts.get("num_classes", 0), 1 + max(classes.values(), default=-1))
    labels = np.asarray(task.targets(source.known())) if isinstance(source, ArraySource) else source.labels()
    if labels is None and not (count and isinstance(task.class_weights, Mapping)):
        raise ConfigError("needs all of the data's labels, which it tells only as it is read. Give a list.")
    weights = np.ones(count) if labels is None else task.balanced(labels, count)
    if isinstance(task.class_weights, Mapping):
        weights, classes = np.ones_like(weights), classes or {str(number): number for number in range(len(weights))}
        for name, weight in task.class_weights.items():
            if class_name(name) not in classes:
                raise ConfigError(printable(f"is not a class of the data. {suggest(name, classes)[:200]}"), (name,))
            weights[classes[class_name(name)]] = weight
    return weights.tolist()


def _inherited(source: WeightSource) -> Conventions:
    """What the training data follows: the same at every start of a run."""
    conventions = source.heritage.conventions
    return conventions.get("inherited", {}) if source.resumed else conventions


def _tokenizer_of(config: RunConfig, heritage: Heritage) -> dict[str, Any]:
    """Bare ids are taken to be those of the run's tokenizer."""
    if not config.tokenizer:
        return {}
    if heritage.tokenizer and config.tokenizer == absolute_name(heritage.tokenizer):
        return {key: x for key, x in heritage.conventions.items() if key == "tokenizer"}
    with at("tokenizer"):
        return {"tokenizer": load_tokenizer(config.tokenizer).signature}
