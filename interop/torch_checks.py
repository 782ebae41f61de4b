"""Before a run's first step: its PyTorch module and its PyTorch loss against PyTorch, on a few real rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jcomposer.core.model.abstract_model import shapes_of
from jcomposer.core.model.job import Job
from jcomposer.core.model.modules import extend
from jcomposer.core.task.batch import Batch
from jcomposer.core.task.task import Task
from jcomposer.data.pipeline.loader import Loader
from jcomposer.utils.errors import ConfigError, require

from .torch_models import is_torch_model

__all__ = ["checked_for_microbatches", "verify_loss", "verify_model"]

_ROWS_OF_A_LOSS = 8
_TELLING_LABELS = (-100, -1, 0, 1, 255)  # those that a loss usually ignores or weighs apart
_CHANGED = "so microbatches would change it. Use a loss module with reduction='mean', or set microbatches: 1."


def verify_model(model: Any, task: Task, loader: Loader) -> None:
    """On what the task first calls it with. Any other model than a PyTorch module passes."""
    if not is_torch_model(model):
        return
    extend(own := nnx.clone(model), _Interrupting)
    count = 4 if nnx.state(model, nnx.BatchStat) else 2  # over two rows, batch norm would magnify rounding
    with jax.transfer_guard("allow"):
        try:
            task.losses(own, _rows(loader, count), jax.random.key(0))
        except _Called as called:
            args, kwargs = called.args
        else:
            return
        model.verify(*args, **kwargs)


def verify_loss(job: Job, loader: Loader) -> None:
    """Any other loss than PyTorch's passes."""
    if verify := getattr(job.task.criterion, "verify", None):
        with jax.transfer_guard("allow"):
            verify(_noise(job, loader), job.task.targets(_rows(loader, _ROWS_OF_A_LOSS)))


def checked_for_microbatches(loader: Loader, job: Job) -> Loader:
    """`loader`, which then refuses the labels with which microbatches would change a PyTorch loss."""
    task = job.task
    if job.microbatches == 1 or not hasattr(task.criterion, "verify"):
        return loader
    with jax.transfer_guard("allow"):
        outputs, batch = _noise(job, loader), _rows(loader, _ROWS_OF_A_LOSS)
        require(_is_mean(task, outputs, batch), "task", f"is not a mean over the rows, {_CHANGED}")
        labels = task.targets(batch)
        are_integers = isinstance(labels, jax.Array) and jnp.issubdtype(labels.dtype, jnp.integer)
        tried = _TELLING_LABELS if are_integers else ()
        uneven = [x for x in tried if not _is_mean(task, outputs, _with_label(batch, labels, x))]

    def check(examples: Batch, rows: Any) -> None:
        for label in np.intersect1d(task.targets(examples), uneven)[:1]:
            raise ConfigError(f"is not a mean over the rows where a label is {label}, {_CHANGED}", ("task",))

    return loader.checked_by(check) if uneven else loader


def _rows(loader: Loader, count: int) -> Batch:
    batch = jax.tree.map(lambda x: jnp.asarray(np.resize(x, (count, *x.shape[1:]))), loader.known())
    return loader.source.prepare(batch, None) if loader.source.prepare else batch


def _noise(job: Job, loader: Loader) -> Any:
    """In place of the model's outputs. It lies between 0 and 1, as some losses need."""
    like, noise = dataclasses.replace(job, sample=shapes_of(_rows(loader, 2))).outputs, np.random.default_rng(0)
    return jax.tree.map(lambda x: noise.random((_ROWS_OF_A_LOSS, *x.shape[1:]), np.float32), like)


def _with_label(batch: Batch, labels: jax.Array, label: int) -> Batch:
    """In two of its even rows."""
    return jax.tree.map(lambda x: x.astype(jnp.int32).at[:4:2].set(label) if x is labels else x, batch)


def _is_mean(task: Task, outputs: Any, batch: Batch) -> bool:
    """Microbatches add up to the batch's loss only if that is a mean under the task's weights."""

    def total(rows: slice) -> Any:
        own, part = jax.tree.map(lambda x: x[rows], (outputs, batch))
        given = dataclasses.replace(task, predict=lambda model, batch: own)
        return given.loss_sums(None, part, jax.random.key(0))["total"]

    return bool(np.isclose(total(np.s_[:]), total(np.s_[::2]) + total(np.s_[1::2]), 1e-4))


class _Called(Exception): ...


class _Interrupting(nnx.Module):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise _Called(args, kwargs)
