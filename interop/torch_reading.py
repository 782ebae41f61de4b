"""Reads a PyTorch data set by index, in the workers of its `DataLoader`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.utils.data import DataLoader, Subset, default_collate, get_worker_info

from jcomposer.core.task.batch import Batch, count_rows
from jcomposer.data.pipeline.generators import keeping_generators, mixed, seed_generators
from jcomposer.data.pipeline.source import checked, collate
from jcomposer.data.vision.channels import channels_last
from jcomposer.utils.errors import JComposerError

__all__ = ["Reader", "as_batch", "collate_of", "workers_of"]

_WORKER_SETTINGS = ("num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout")

Job = list[tuple[int, Any]]  # for each example of a batch, its row in the epoch and its index


class Reader:
    """Seeds each example by its row, so an index that is sampled twice draws anew, and workers change nothing.

    Attributes:
        needs_whole_batches: Whether the user's code sees several rows at once, and so may pad or mix across them.
    """

    def __init__(self, given: Any, seed: int, channels_first: bool | None) -> None:
        fetcher = _Fetcher(given.dataset, collate_of(given), given.worker_init_fn, seed, _reads_batches(given.dataset))
        self.needs_whole_batches = fetcher.reads_batches or given.collate_fn is not default_collate
        self._seed, self._channels_first, self._jobs = seed, channels_first, _Jobs()
        self._generator = torch.Generator()
        self._loader: Any = DataLoader(
            fetcher,
            batch_size=None,
            sampler=self._jobs,
            collate_fn=_unchanged,
            generator=self._generator,
            persistent_workers=given.persistent_workers,
            **workers_of(given) | {"worker_init_fn": fetcher.start_worker},
        )

    def read(self, jobs: Iterable[Job], epoch: int) -> Iterator[Batch]:
        self._jobs.coming = ((epoch, job) for job in jobs)
        self._generator.manual_seed(mixed(self._seed, epoch, "workers"))
        for count, collated in self._loader:
            batch = as_batch(collated, self._channels_first, copy=self.needs_whole_batches)
            if count_rows(batch) != count:
                problem = f"collate_fn made {count_rows(batch)} rows of {count} examples."
                raise JComposerError(f"{problem} It must make one row for each example.")
            yield batch


class _Jobs:
    """A sampler that can be refilled, since a loader with persistent workers keeps the one that it has."""

    coming: Iterator[tuple[int, Job]]

    def __iter__(self) -> Iterator[tuple[int, Job]]:
        return self.coming


@dataclass(frozen=True)
class _Fetcher(torch.utils.data.Dataset[Any]):
    """Runs in the loader's workers, if it has any."""

    dataset: Any
    collate: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    seed: int
    reads_batches: bool

    def start_worker(self, number: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self.dataset)  # the user's code expects its own there
        if self.worker_init_fn:
            self.worker_init_fn(number)

    def __getitem__(self, place: tuple[int, Job]) -> tuple[int, Any]:
        epoch, job = place
        with keeping_generators():
            if self.reads_batches:
                seed_generators(self.seed, epoch, job[0][0])
                return len(job), self.collate(self.dataset.__getitems__([index for _, index in job]))
            examples = []
            for row, index in job:
                seed_generators(self.seed, epoch, row)
                examples.append(self.dataset[index])
            return len(job), self.collate(examples)


def workers_of(loader: Any) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in _WORKER_SETTINGS}


def collate_of(loader: Any) -> Callable[[Any], Any]:
    return _collate_sequences if loader.collate_fn is default_collate else loader.collate_fn


def _collate_sequences(examples: list[Any]) -> Any:
    """As `default_collate`, which would refuse sequences of unequal length, and transpose a tokenizer's lists."""
    if not (isinstance(examples[0], Mapping) and isinstance(examples[0].get("input_ids"), list)):
        with contextlib.suppress(RuntimeError):
            return default_collate(examples)
    return collate([_as_numpy(example, is_row=True) for example in examples])


def as_batch(collated: Any, channels_first: bool | None, *, copy: bool) -> Batch:
    """Batches are read ahead, so they need a `copy` where the user's code may fill one buffer again and again."""
    batch = checked(_as_numpy(collated))
    batch = jax.tree.map(lambda x: x.copy(), batch) if copy else batch
    return channels_last(batch, required=channels_first is True) if channels_first else batch


def _as_numpy(value: Any, *, is_row: bool = False) -> Any:
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    if isinstance(value, Mapping):
        return {key: _as_numpy(entry, is_row=is_row) for key, entry in value.items()}
    if is_row and isinstance(value, list) and all(isinstance(entry, int | float) for entry in value):
        return value
    if isinstance(value, list | tuple):  # `default_collate` turns tuples into lists
        return getattr(value, "_make", tuple)(_as_numpy(entry, is_row=is_row) for entry in value)
    return value


def _reads_batches(dataset: Any) -> bool:
    """Whether it has a `__getitems__` of the user's. Those of PyTorch and Hugging Face only save time."""
    method = getattr(dataset, "__getitems__", None)
    if method and getattr(method, "__module__", "").startswith(("torch.", "datasets.")):
        parts = [dataset.dataset] if isinstance(dataset, Subset) else getattr(dataset, "datasets", ())
        return any(map(_reads_batches, parts.values() if isinstance(parts, Mapping) else parts))
    return bool(method)


def _unchanged(batch: Any) -> Any:
    return batch
