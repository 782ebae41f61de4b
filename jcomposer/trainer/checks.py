"""Mistakes that show only when the model, the task and the data are traced together."""

import contextlib
import dataclasses
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..checkpoint.pieces import signature
from ..core.model.abstract_model import AbstractModel
from ..core.model.job import Job
from ..core.model.layout import Layout
from ..core.model.modes import pass_mode
from ..core.model.variables import Variables
from ..core.paths import path_name
from ..core.step.method import Method
from ..core.step.step import Step
from ..core.task.batch import Batch, count_rows
from ..core.task.calling import arguments_by_name
from ..core.task.task import Task, weighted_sums
from ..data.pipeline.loader import Loader
from ..data.pipeline.source import ArraySource, Source
from ..methods import Alibi, GradientClipping, SeqLengthWarmup
from ..models import LanguageModeling, MaskedLanguageModeling
from ..models.building import vocabulary_of
from ..models.language import context_length
from ..utils.errors import ConfigError, JComposerError, first_line, warn

__all__ = [
    "check_job",
    "check_token_labels",
    "checked",
    "couples_rows",
    "explaining_mismatches",
    "explaining_splits",
    "is_plain",
    "refuse_adaptive_clipping",
    "refuse_pairs",
    "refuse_table",
    "trace_phases",
]

_LIBRARIES = {"jcomposer", "jax", "jaxlib", "flax", "optax", "numpy", *sys.stdlib_module_names}

_WEIGHT_COLUMNS = re.compile(r"((sample|example|loss)_)?weights?|loss_mask")
_LABEL_ROWS = 256
_FEWEST_LABELS = 4  # labels, to tell anything from


def check_job(model: AbstractModel, loader: Loader, methods: Sequence[Method]) -> None:
    job = model.job
    _refuse_unused_columns(job)
    _warn_of_unsplit_inputs(job, model.layout)
    _warn_of_lengths(job, loader, methods)
    if job.task.loss:
        refuse_pairs("The loss", job.task.loss, job)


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


@contextlib.contextmanager
def explaining_mismatches(key: str, batch: Batch) -> Iterator[None]:
    """Words an error of shapes or types. One that passed through the user's own code keeps its traceback."""
    try:
        yield
    except JComposerError:
        raise
    except (TypeError, ValueError, AttributeError, IndexError, KeyError) as error:
        held = ", ".join(f"{path_name(path)}: {signature(x)}" for path, x in jax.tree.leaves_with_path(batch))
        if _came_through_user_code(error):
            error.add_note(f"This came from tracing a batch of {key}, which holds {held}.")
            raise
        raise ConfigError(
            f"does not fit the model, task, metrics or optimizer: {first_line(error)}. A batch holds {held}. "
            "Check the model's sizes; a Task's predict= says how to call it.",
            (key,),
        ) from error


@contextlib.contextmanager
def explaining_splits() -> Iterator[None]:
    """For the search for a microbatch size, once the user's code is known to take a whole batch."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if isinstance(error, JComposerError) or not _came_through_user_code(error):
            raise
        raise ConfigError(
            "would split a batch that does not fit in memory, but your model or loss fails on a part of a batch: "
            f"{first_line(error)}. Lower batch_size, or set microbatches to a number whose parts it can take.",
            ("microbatch_size",),
        ) from error


def _came_through_user_code(error: Exception) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES for frame in frames)


def refuse_adaptive_clipping(methods: Sequence[Method], in_torch_layout: Sequence[str]) -> None:
    """It takes a weight's last axis for its outputs."""
    is_adaptive = any(isinstance(each, GradientClipping) and each.clipping_type == "adaptive" for each in methods)
    if is_adaptive and (name := next((name for name in in_torch_layout if "weight" in name), None)):
        problem = f"has adaptive gradient_clipping, which cannot tell the units of {name}. Clip by norm."
        raise ConfigError(problem, ("methods",))


def refuse_table(key: str, source: Source, task: Task) -> None:
    """Of a table's columns, a plain task would show the model one at most."""
    columns = source.data.values() if isinstance(source, ArraySource) and isinstance(source.data, Mapping) else ()
    is_table = len(columns) > 2 and all(getattr(column, "ndim", 0) == 1 for column in columns)
    if is_plain(task) and is_table and task.input_key is None:
        fix = "Pass a pair, as in (frame[features], frame[target]), or set the task's input_key."
        raise ConfigError(f"is a table of {len(columns)} columns, and the model takes one input. {fix}", (key,))


def _refuse_unused_columns(job: Job) -> None:
    columns = job.task.columns(job.batch) if is_plain(job.task) else {}
    if "attention_mask" in columns and "attention_mask" not in (taken := job.inspect(arguments_by_name)):
        for name in (name for name in taken if "mask" in name and name not in columns):
            problem = f"has an attention_mask, and the model takes {name!r}, which it would never get."
            raise ConfigError(f"{problem} Give both one name, or give the task predict=.", ("train_dataset",))
    for name in filter(_WEIGHT_COLUMNS.fullmatch, columns):
        if name not in job.inspect(arguments_by_name):
            fix = f"Give the task weights=lambda batch: batch[{name!r}], or drop the column."
            raise ConfigError(f"has the column {name!r}, which nothing would read. {fix}", ("train_dataset",))


def is_plain(task: Task) -> bool:
    return type(task).__module__.startswith("jcomposer.") and not (task.loss or task.predict or task.weights)


def couples_rows(step: Step, examples: Batch) -> bool:
    """Whether splitting a batch would change its loss, as it does an in-batch contrastive loss, or a sum.

    If it would not, the losses of single rows add up to the batch's. A loss that draws random numbers draws others for
    another shape, so for that the test is that swapping halves between two batches keeps the sum of their losses.
    """
    job = dataclasses.replace(step.job, precision="fp32")
    model = dataclasses.replace(step.abstract_model, job=job, fast_paths=False)
    half = int(np.clip(count_rows(job.batch) // job.microbatches // 2, 2, 32))
    a, b, c, d = np.arange(4 * half).reshape(4, half) % count_rows(examples)
    rows = np.stack([np.r_[a, b], np.r_[c, d], np.r_[a, d], np.r_[c, b], np.r_[a, b]])

    def is_coupled(variables: Variables, batches: Batch) -> jax.Array:
        def loss(batch: Batch, seed: jax.Array) -> tuple[jax.Array, float]:
            key = jax.random.key(seed)
            batch = model.prepare(batch, None) if model.prepare else batch
            losses = job.task.losses(model.instantiate(variables, key, train=False), batch, key)
            rounding = max(jnp.finfo(jnp.result_type(x, float)).eps for x in jax.tree.leaves(losses))
            return weighted_sums(losses, job.task.loss_weights(batch))["total"], float(rounding)

        (ab, cd, ad, cb, redrawn), rounding = jax.lax.map(lambda x: loss(*x), (batches, jnp.array([0, 0, 0, 0, 1])))
        apart = jax.lax.map(lambda row: loss(row, jnp.int32(0))[0], jax.tree.map(lambda x: x[0, :, None], batches))
        tolerance = 32 * rounding[0] * (abs(ab) + abs(cd) + abs(ad) + abs(cb))
        is_additive = (redrawn != ab) | (abs(ab - apart.sum()) <= tolerance)
        return ~is_additive | (abs(ab + cd - ad - cb) > tolerance)

    with jax.transfer_guard("allow"), jax.default_matmul_precision("highest"):
        batches = model.layout.distribute(jax.tree.map(lambda x: np.asarray(x)[rows], examples))
        try:
            return bool(jax.jit(is_coupled, out_shardings=model.layout.replicated)(model.init(0), batches))
        except (TypeError, ValueError):  # it cannot even take a row by itself
            return True


def trace_phases(step: Step, loader: Loader, start: int) -> list[str]:
    """Traces each phase now, so that none fails in mid-run. Returns the keys that the step logs."""

    def logged(done: int) -> list[str]:
        return list(step.trace(step.layout.as_put(loader.sample(done)), done).out_info[1])

    (last, done), *earlier = step.phases(start).items()
    keys = logged(done)  # where the last one works, a fault is a method's
    for phase, done in earlier:
        try:
            keys += logged(done)
        except (TypeError, ValueError, JComposerError) as error:
            name, value = next(
                (m.name, own) for m, own, end in zip(step.program.methods, phase, last, strict=True) if own != end
            )
            problem = (
                f"comes to {value} at step {done}, which the model or its loss does not take: {first_line(error)}."
            )
            raise ConfigError(
                f"{problem} Choose sizes or increments that the model accepts.", ("methods", name)
            ) from error
    return list(dict.fromkeys(keys))


def _warn_of_unsplit_inputs(job: Job, layout: Layout) -> None:
    is_split = any(layout.input_axes(x) != ("batch",) for x in jax.tree.leaves(job.batch))
    if (shards := layout.shards("length")) > 1 and not is_split:
        warn(f"sequence: {shards} divides the length of no input, so its devices may all do the same work.")


def _warn_of_lengths(job: Job, loader: Loader, methods: Sequence[Method]) -> None:
    if getattr(loader.source, "has_responses", False) and any(isinstance(each, SeqLengthWarmup) for each in methods):
        warn(
            "seq_length_warmup cuts responses off their prompts. "
            "A step with no response left learns nothing, and logs a loss of 0."
        )
    length = getattr(loader.source, "seq_len", 0)
    is_bounded = length and not any(isinstance(each, Alibi) for each in methods)
    if is_bounded and length > (most := job.inspect(context_length) or length):
        warn(f"Rows have {length} tokens, but the model was made for {most}. Lower seq_len, unless that is meant.")


def refuse_pairs(name: str, function: Callable[[Any, Batch, jax.Array], Any], job: Job) -> None:
    """Outputs of shape (N, 1) less targets of shape (N,) give every pair of rows, and train on nonsense."""

    def shapes(rows: int) -> list[tuple[int, ...]]:
        def call(variables: Any, batch: Batch) -> Any:
            pass_mode(model := job.skeleton.merge(variables, jax.random.key(0)), train=True)
            return function(model, batch, jax.random.key(0))

        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), job.batch)
        return [part.shape for part in jax.tree.leaves(jax.eval_shape(call, job.variables, batch))]

    rows = count_rows(job.batch)
    if any(rows in shape[1:] for shape in shapes(rows)) and any(2 * rows in shape[1:] for shape in shapes(2 * rows)):
        raise JComposerError(
            f"{name} has a value for every pair of rows, as when outputs of shape (N, 1) meet targets of shape (N,). "
            "Give both one shape; or, if pairs are meant, reduce them to one value per row."
        )


def check_token_labels(examples: Batch, task: Task, key: str) -> None:
    """Only for a task that the user did not name, so that naming it overrules this."""
    if not isinstance(task, LanguageModeling | MaskedLanguageModeling) or not isinstance(examples, Mapping):
        return
    ids, labels = (np.asarray(examples.get(name, [])[:_LABEL_ROWS]) for name in ("input_ids", "labels"))
    if ids.ndim != 2 or ids.shape != labels.shape:
        return
    counted = (labels >= 0) & (np.asarray(examples.get("attention_mask", ids + 1)[:_LABEL_ROWS]) != 0)
    if (changed := counted & (labels != ids)).sum() < _FEWEST_LABELS:
        return
    name = "language_modeling" if isinstance(task, LanguageModeling) else "masked_language_modeling"
    otherwise = f"If they are right as they are, set task: {name}."
    ahead = counted[:, :-1] & counted[:, 1:]
    if name == "language_modeling" and ahead.any() and (labels[:, :-1] == ids[:, 1:])[ahead].all():
        problem = "has labels that are the next tokens, and the task would shift them again. Leave them out."
        raise ConfigError(f"{problem} {otherwise}", (key,))
    # Masking puts one token in the place of many. Tags put a few small numbers on many tokens.
    _, counts = np.unique(ids[changed], return_counts=True)
    is_masked = 2 * counts.max() >= counts.sum() or len(counts) <= len(np.unique(labels[changed]))
    if not is_masked and labels[changed].max() < ids.max():
        problem = "has labels that look like a tag for each token, but this model predicts tokens of its vocabulary."
        raise ConfigError(f"{problem} Set task: token_classification. {otherwise}", (key,))
