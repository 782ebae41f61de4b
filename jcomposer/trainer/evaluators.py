"""Each evaluator's data, metrics and interval."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..config import Evaluator
from ..config.resolve import RunConfig
from ..core.model.abstract_model import AbstractModel
from ..core.model.job import Job
from ..core.model.layout import Layout
from ..core.model.variables import Variables
from ..core.step.evaluation import Evaluation
from ..core.task.batch import Batch, count_rows
from ..core.task.metrics import Accuracy, Metric
from ..core.task.task import Task
from ..core.timeline.clock import Interval
from ..data import ICL, Dataset
from ..data.conventions import Conventions, check_inputs, check_targets
from ..data.datasets import Examples
from ..data.pipeline.loader import Loader, prefetch
from ..data.pipeline.source import Source
from ..interop.torch_models import is_torch_model
from ..models import Classification, MaskedLanguageModeling
from ..parallel import World
from ..prompting.exams import exam_for
from ..prompting.samples import LogTable
from ..prompting.sweep import Watch
from ..utils.errors import ConfigError, at, require, suggest, warn
from .checks import check_token_labels, checked, explaining_mismatches, refuse_pairs, refuse_table
from .lengths import as_rows, with_padding
from .mistakes import Review

__all__ = ["EvalRunner", "eval_runner_for", "zeros"]

_COMPOSER_S_METRICS = {
    **dict.fromkeys(("crossentropyloss", "languagecrossentropy", "languagecrossentropyloss"), "cross_entropy"),
    "multiclassaccuracy": "accuracy",
    "languageperplexity": "perplexity",
    "binaryf1score": "f1",
    "matthewscorrcoef": "matthews_correlation",
    "spearmancorrcoef": "spearman_correlation",
}


@dataclass(frozen=True, eq=False)
class EvalRunner:
    """An `Evaluator`, ready to run."""

    label: str
    loader: Loader
    evaluation: Any  # an `Evaluation`, or the `Exam` of in-context learning
    interval: Interval
    layout: Layout
    asked_size: int | None = None  # the `eval_batch_size` that the user gave
    keys: tuple[str, ...] = ()  # of its results

    @property
    def rows(self) -> int:
        """Of its largest batch."""
        return count_rows(self.loader.sample())

    def resized(self, batch_size: int) -> "EvalRunner":
        plan = dataclasses.replace(self.loader.plan, size=batch_size)
        return dataclasses.replace(self, loader=dataclasses.replace(self.loader, plan=plan))

    def batches(self, review: Review | None = None) -> Iterator[Batch]:
        items = self.loader.padded(self.loader.epoch())
        return (item.batch for item in prefetch(review.noting(items) if review else items, self.layout.put))

    def new_review(self) -> Review | None:
        """For one pass, if the model is a classifier."""
        return Review(self.loader) if getattr(self.evaluation, "classifies", False) else None

    def traces(self, *, of_all_shapes: bool = False) -> Iterable[jax.stages.Traced]:
        """By default, only the programs that may need the most memory."""
        return map(self.evaluation.trace, self.loader.shapes() if of_all_shapes else [self.loader.sample()])

    def try_out(self, variables: Variables, seed: jax.Array) -> None:
        self.evaluation.try_out(variables, seed, zeros(self.loader.sample(), self.layout))

    def __call__(
        self,
        variables: Variables,
        seed: jax.Array,
        watch: Watch = iter,
        log_table: LogTable | None = None,
        review: Review | None = None,
    ) -> dict[str, float]:
        return self.evaluation(variables, seed, watch(self.batches(review)), review and review.add)


class _Prompter(EvalRunner):
    """For in-context learning. The exam makes its own batches, of as many sequences as the loader's plan says."""

    @property
    def rows(self) -> int:
        return min(self.loader.plan.size, max(len(sweep.buckets) for sweep in self.evaluation.sweeps))

    def traces(self, *, of_all_shapes: bool = False) -> Iterable[jax.stages.Traced]:
        return [traced for sweep in self.evaluation.sweeps for traced in sweep.traces(self.rows)]

    def try_out(self, variables: Variables, seed: jax.Array) -> None:
        for sweep in self.evaluation.sweeps:
            sweep.try_out(variables, seed, self.rows)

    def __call__(
        self,
        variables: Variables,
        seed: jax.Array,
        watch: Watch = iter,
        log_table: LogTable | None = None,
        review: Review | None = None,
    ) -> dict[str, float]:
        results = self.evaluation(variables, seed, self.rows, watch, log_table)
        return {key: results[key] for key in self.keys}


def zeros(shapes: Batch, layout: Layout) -> Batch:
    """A batch to try a program on."""
    rows = count_rows(shapes)
    return layout.put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype)[layout.share(rows)], shapes), rows)


def eval_runner_for(
    evaluator: Evaluator,
    config: RunConfig,
    model: AbstractModel,
    world: World,
    learnt: Conventions,
    trained_on: Source | None = None,
    *,
    scored: bool = True,
    warns_of_lengths: bool = True,
) -> EvalRunner:
    """The evaluator, with its data checked against the model and against training's.

    Args:
        learnt: What the model takes for granted.
        trained_on: The training data, where it is at hand.
        scored: False for data without targets, which is only predicted on.
        warns_of_lengths: False where training's rows could not be padded either, which the user has been told.
    """
    label = evaluator.label or "eval"
    # One microbatch of training is known to fit in memory.
    asked = evaluator.eval_batch_size or config.eval_batch_size
    whole = model.job.task.over_microbatches(model.job.microbatches)
    model = dataclasses.replace(model, job=dataclasses.replace(model.job, task=whole)) if whole else model
    batch_size = asked or math.ceil((config.batch_size or 1) / (1 if whole else model.job.microbatches))
    with at("val_dataset"):
        dataset = _for_model(evaluator.dataset, config, model).following(learnt, training=False)
        evaluator = dataclasses.replace(evaluator, dataset=dataset)
        loader = evaluator.dataset.loader(batch_size, config.seed, training=False).spread(model.layout, world)
        if loader.source.endless:
            raise ConfigError("repeats for ever. Drop its .repeat() or its endless sampler, or give it a limit.")
    refuse_table("val_dataset", loader.source, model.job.task)
    _check_against(learnt, trained_on, dataset, loader.source, scored=scored)
    with at("eval_interval"):
        times = config.eval_interval if evaluator.eval_interval is None else evaluator.eval_interval
        interval = Interval.plan(times if scored else [], model.job.timeline)
    if isinstance(evaluator.dataset, ICL):
        require(
            scored,
            "val_dataset",
            "is in-context learning, which has scores and no outputs. Pass other data to predict.",
        )
        return _prompter(evaluator, _Prompter(label, loader, None, interval, model.layout, asked), model)
    with at("val_dataset"):
        offered = model.job.task.metrics if evaluator.metrics is None else evaluator.metrics
        metrics = {name: offered[name] for name in _chosen(evaluator, offered)}
    names = {number: name for name, number in reversed(learnt.get("classes", {}).items())}
    metrics = {key: each.for_classes(names) if isinstance(each, Metric) else each for key, each in metrics.items()}
    evaluation = Evaluation(dataclasses.replace(model, prepare=loader.source.prepare), label, metrics)
    if not scored:
        loader = dataclasses.replace(loader, shuffle=False, plan=dataclasses.replace(loader.plan, drop_last=False))
    loader = with_padding(
        loader, dataset, "val_dataset", lambda _: model, metrics if scored else None, warns=warns_of_lengths
    )
    if not scored:
        return EvalRunner(label, loader, evaluation, interval, model.layout)
    _check_numbering(learnt, dataset, loader.source, model.job)
    if not config.task:
        check_token_labels(loader.source.known(), model.job.task, "val_dataset")
    if loader.plan.drop_last:
        warn(f"drop_last may leave examples out of the evaluator '{label}'. Remove it to count each one.")
    with explaining_mismatches("val_dataset", loader.sample()):
        loader = checked(loader, model.job, "val_dataset")
        evaluation.classifies = _classifies(model.job, metrics)
        keys = evaluation.keys(loader.sample())
    for name, function in evaluation.functions().items():
        with contextlib.suppress(KeyError):  # it reads an entry that only the evaluator's batches have
            refuse_pairs(name, function, model.job)
    return EvalRunner(label, loader, evaluation, interval, model.layout, asked, keys)


def _classifies(job: Job, metrics: Mapping[str, Any]) -> bool:
    """Whether each row has one class. The task has checked its labels then, or an accuracy will."""
    is_checked = type(job.task).check is Classification.check and not job.task.loss
    sees_outputs = type(job.task).examine is Task.examine  # and not the scores of pairs
    has_classes = is_checked or (sees_outputs and any(type(each) is Accuracy for each in metrics.values()))
    return has_classes and getattr(job.outputs, "ndim", 0) == 2


def _for_model(dataset: Dataset, config: RunConfig, model: AbstractModel) -> Dataset:
    dataset = as_rows(dataset, model.job.task)
    settled = dataset.for_model(config.tokenizer, isinstance(model.job.task, MaskedLanguageModeling))
    settled = settled.for_task(model.job.task)
    is_a_guess = not config.tokenizer and getattr(settled, "tokenizer", None) != getattr(dataset, "tokenizer", None)
    require(not is_a_guess, "tokenizer", "is needed, since the model's is not known. Name the one it was trained with.")
    return settled.for_pytorch() if isinstance(settled, Examples) and model.job.inspect(is_torch_model) else settled


def _check_numbering(learnt: Conventions, dataset: Dataset, source: Source, job: Job) -> None:
    """Some of a model's classes cannot be numbered by their own order."""
    is_guessed = getattr(dataset, "class_index", ()) is None and source.conventions(training=False).get("classes")
    if not is_guessed or learnt.get("classes") or job.task.loss:
        return
    if (count := source.facts["num_classes"]) < (outputs := getattr(job.outputs, "shape", (0,))[-1]):
        problem = f"has {count} classes, but the model has {outputs}, and their names are not known."
        raise ConfigError(f"{problem} Give the model's numbers for them as the class_index.", ("val_dataset",))


def _check_against(
    learnt: Conventions, trained_on: Source | None, dataset: Dataset, source: Source, *, scored: bool
) -> None:
    assumed = dataset.conventions(source, training=False)
    check_inputs(learnt, assumed)
    if scored:
        check_targets(learnt, assumed, is_numbered=getattr(dataset, "class_index", None) is not None)
        if trained_on and not dataset.reserve.share:
            trained_on.check_held_out(source)


def _prompter(evaluator: Evaluator, blank: _Prompter, model: AbstractModel) -> EvalRunner:
    with at("val_dataset"):
        require(evaluator.metrics is None, "metrics", "cannot replace those of in-context learning. Use metric_names.")
        with at("icl"):
            exam = exam_for(evaluator.dataset, blank.loader, model, blank.label)
        prompter = dataclasses.replace(blank, evaluation=exam, keys=exam.keys(_chosen(evaluator, exam.metrics)))
    prompter.traces()  # a model that cannot do it fails here, and not after the training
    return prompter


def _chosen(evaluator: Evaluator, metrics: Collection[str]) -> list[str]:
    if evaluator.metric_names is None:
        return list(metrics)
    chosen = set()
    for given in evaluator.metric_names:
        pattern = _COMPOSER_S_METRICS.get(given.lower(), given)
        try:
            # Composer's CrossEntropy finds cross_entropy.
            found = {
                name for name in metrics for form in (name, name.replace("_", "")) if re.search(pattern, form, re.I)
            }
        except re.error as error:
            raise ConfigError(f"{pattern!r} is not a regular expression: {error}.", ("metric_names",)) from None
        if not found:
            raise ConfigError(f"{pattern!r} matches no metric. {suggest(pattern, metrics)}", ("metric_names",))
        chosen |= found
    return [name for name in metrics if name in chosen]
