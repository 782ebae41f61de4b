"""A PyTorch `Dataset`, `IterableDataset` or `DataLoader` as a source of batches."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from jcomposer.core.fingerprint import fingerprint
from jcomposer.core.task.batch import Batch, count_rows
from jcomposer.core.timeline.batch_plan import BatchPlan
from jcomposer.data.datasets import Examples
from jcomposer.data.pipeline.generators import mixed, seed_generators, seeded
from jcomposer.data.pipeline.loader import Loader
from jcomposer.data.pipeline.source import IndexedSource, Source, StreamSource
from jcomposer.data.vision.channels import refuse_channels_first
from jcomposer.utils.errors import JComposerError, require, warn

from .torch_order import Order, begin_epoch, chunks, generators_of, length_of, other_size, samplers_of
from .torch_reading import Reader, as_batch, collate_of, workers_of

__all__ = ["TorchExamples"]

_PROBED_EXAMPLES = 8
_MOST_HASHED_INDICES = 2**25
_EMPTY = "The data set is empty, or its DataLoader drops its only batch."


class TorchExamples(Examples):
    """`Examples` that hold a PyTorch data set or a `DataLoader`."""

    def loader(self, batch_size: int, seed: int, *, training: bool) -> Loader:
        require(self.split is None, "split", "has no meaning for your own examples. Pass each part separately.")
        return _torch_loader(self, batch_size, seed, training=training).apart_from(self.reserve, training=training)


def _torch_loader(examples: Examples, batch_size: int, seed: int, *, training: bool) -> Loader:
    """A `DataLoader` keeps its own order and last batch. A bare data set follows the settings of `examples`."""
    is_bare = not isinstance(examples.data, DataLoader)
    loader = DataLoader(examples.data, batch_size) if is_bare else examples.data
    key = "batch_size" if training else "eval_batch_size"
    if loader.batch_sampler is None:
        raise JComposerError(
            "This DataLoader makes no batches. Give it a batch_size and a data set of single examples."
        )
    if loader.batch_size not in (None, batch_size):
        raise other_size(loader.batch_size, batch_size, key)
    require(is_bare or examples.shuffle is None, "shuffle", "is the DataLoader's to set. Leave it out here.")
    is_stream = isinstance(loader.dataset, IterableDataset)
    require(not (is_stream and examples.shuffle), "shuffle", "cannot reorder a stream. Shuffle it in its __iter__.")
    problem = "is for streams only. Leave it out, and give every process the whole data set."
    require(is_stream or not examples.per_process, "per_process", problem)

    if is_stream or _iterates_itself(loader):
        source = _iterated(loader, examples, seed, batch_size, key)
    else:
        source = _sampled(loader, examples, Order(loader, seed, batch_size, key))
    if examples.channels_first is None:
        refuse_channels_first(source.known())

    drops = training if is_bare else loader.drop_last or getattr(loader.batch_sampler, "drop_last", False)
    shuffle = is_bare and not is_stream and (training if examples.shuffle is None else examples.shuffle)
    plan = BatchPlan(batch_size, source.size, drop_last=drops if examples.drop_last is None else examples.drop_last)
    is_collated = loader.collate_fn is not default_collate or _iterates_itself(loader)
    return Loader(source, plan, shuffle=shuffle, seed=seed, is_collated=is_collated)


def _sampled(loader: Any, examples: Examples, order: Order) -> Source:
    """A data set that is read at the indices that its sampler gives."""
    reader, limit = Reader(loader, order.seed, examples.channels_first), examples.limit
    if not (size := len(order.first[:limit] if limit else order.first)):
        raise JComposerError(_EMPTY)
    (first,) = reader.read([list(enumerate(order.first[: min(size, order.batch_size, _PROBED_EXAMPLES)]))], 0)
    if not order.is_endless:
        problem = "would keep other examples in each epoch, since the DataLoader shuffles. Use a Subset instead."
        require(not limit or order.keeps(limit), "limit", problem)
        return _Indexed(reader, size, order=order, first=first)

    def read(epoch: int, start: int) -> Iterator[Any]:
        whole, extra = divmod(start, order.batch_size)
        jobs = itertools.islice(chunks(enumerate(order.endlessly(epoch)), order.batch_size), whole, None)
        return _examples(reader.read(jobs, epoch), extra)

    return _Stream(read, limit, endless=limit is None, per_process=False, first=first)


def _iterated(loader: Any, examples: Examples, seed: int, batch_size: int, key: str) -> Source:
    """An `IterableDataset`, or a loader whose class has its own way to iterate."""
    is_own, is_stream = _iterates_itself(loader), isinstance(loader.dataset, IterableDataset)
    parts = [loader, *samplers_of(loader)] if is_own else []
    size = None if is_stream or examples.limit else _claimed_size(loader, batch_size)

    def start(epoch: int) -> Iterable[Any]:
        if is_stream and hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(epoch)
        begin_epoch(parts, seed, epoch)
        seed_generators(seed, epoch)
        if is_own:
            return loader
        settings = {"batch_size": loader.batch_size, "collate_fn": collate_of(loader), "drop_last": loader.drop_last}
        generator = torch.Generator().manual_seed(mixed(seed, epoch))
        return DataLoader(loader.dataset, generator=generator, **settings, **workers_of(loader))

    def batches(epoch: int) -> Iterator[Batch]:
        for collated in seeded(lambda: start(epoch), generators_of(parts)):
            batch = as_batch(collated, examples.channels_first, copy=is_own or loader.collate_fn is not default_collate)
            if is_own and count_rows(batch) > batch_size:
                raise other_size(count_rows(batch), batch_size, key)
            yield batch

    def read(epoch: int, start: int) -> Iterator[Any]:
        return _examples(_counted(batches(epoch), size, loader) if size else batches(epoch), start)

    first = _rows(_first_batch(loader, batches), slice(min(examples.limit or _PROBED_EXAMPLES, _PROBED_EXAMPLES)))
    return _Stream(read, examples.limit or size, per_process=examples.per_process if is_stream else False, first=first)


def _iterates_itself(loader: Any) -> bool:
    ways = ("__iter__", "_get_iterator", "_index_sampler")
    return any(getattr(type(loader), name) is not getattr(DataLoader, name) for name in ways)


def _claimed_size(loader: Any, batch_size: int) -> int | None:
    """The examples in `len(loader)` batches. Only the sampler knows whether the last is short."""
    if not (count := length_of(loader)):
        return None
    lengths = (length_of(sampler) or 0 for sampler in (*samplers_of(loader)[1:], loader.sampler))
    return next((length for length in lengths if math.ceil(length / batch_size) == count), count * batch_size)


def _counted(batches: Iterator[Batch], size: int, loader: Any) -> Iterator[Batch]:
    """The run is planned for `size` examples an epoch, and asks for none beyond them."""
    seen = 0
    for batch in batches:
        seen += count_rows(batch)
        if seen > size or (seen == size and next(batches, None) is not None):
            break
        yield batch
        if seen == size:
            return
    raise JComposerError(
        f"{type(loader).__name__}.__iter__ gives {'more than' if seen >= size else f'{seen} of'} the {size} examples "
        "that its length stands for. Correct its __len__, or pass Examples(loader, limit=...) with their number."
    )


def _first_batch(loader: Any, batches: Callable[[int], Iterator[Batch]]) -> Batch:
    """Starts the loader twice, and refuses one that would lose examples or repeat them."""
    is_stream = isinstance(loader.dataset, IterableDataset)
    if not (head := list(itertools.islice(batches(0), 1 + (is_stream and loader.num_workers > 1)))):
        raise JComposerError(_EMPTY)
    is_varied = len({fingerprint(example) for example in _examples(iter(head[:1]), 0)}) > 1
    if len(head) == 2 and is_varied and fingerprint(head[0]) == fingerprint(head[1]):
        raise JComposerError(
            f"Each of the {loader.num_workers} workers gives the same examples of this IterableDataset. "
            "Split them by torch.utils.data.get_worker_info() in its __iter__, or use one worker."
        )
    again = next(batches(0), None)
    if again is None or fingerprint(again) != fingerprint(head[0]):
        held = [loader.dataset, *(value for _, value in inspect.getmembers_static(loader.dataset))]
        if again is None or (is_stream and any(isinstance(value, Iterator) for value in held)):
            raise JComposerError(
                f"This {type(loader.dataset).__name__} continues where it left off when iterated again, so "
                "examples would be lost. "
                "Make its generator, or open its file, inside its __iter__."
            )
        warn(
            f"This {type(loader.dataset if is_stream else loader).__name__} starts differently each time, so it "
            "cannot be resumed exactly. Make its __iter__ start afresh, and draw from torch's generator."
        )
    return again


@dataclass(frozen=True, eq=False, kw_only=True)
class _Indexed(IndexedSource):
    """Its rows are places in the sampler's order, and its `data` is a `Reader`."""

    order: Order
    first: Batch

    def known(self) -> Batch:
        return self.first

    @property
    def is_sampled(self) -> bool:
        return True

    def fingerprint(self) -> str:
        indices = self.order.first if len(self.order.first) <= _MOST_HASHED_INDICES else ()
        text = str([index if type(index) is int else np.asarray(index).tolist() for index in indices])
        return f"{self.size} examples, {fingerprint([self.first, np.frombuffer(text.encode(), np.uint8)])}"

    def batches(self, groups: Sequence[np.ndarray], share: Callable[[int], slice], epoch: int) -> Iterator[Batch]:
        indices, is_whole = self.order.indices(epoch), self.data.needs_whole_batches
        parts = (rows if is_whole else rows[share(len(rows))] for rows in groups)
        for batch in self.data.read(([(row, indices[row]) for row in rows.tolist()] for rows in parts), epoch):
            yield _rows(batch, share(count_rows(batch))) if is_whole else batch


@dataclass(frozen=True, eq=False, kw_only=True)
class _Stream(StreamSource):
    """Its `data` takes an epoch and a number of examples, and gives those that come after them."""

    first: Batch

    def known(self) -> Batch:
        return self.first

    def examples(self, epoch: int) -> "_Cursor":
        return _Cursor(lambda start: self.data(epoch, start))


class _Cursor:
    """An iterator whose state is its count of examples."""

    def __init__(self, read: Callable[[int], Iterator[Any]]) -> None:
        self._read, self._count = read, 0
        self._examples: Iterator[Any] | None = None

    def __iter__(self) -> "_Cursor":
        return self

    def __next__(self) -> Any:
        self._examples = self._examples or self._read(self._count)
        example = next(self._examples)
        self._count += 1
        return example

    def get_state(self) -> int:
        return self._count

    def set_state(self, count: int) -> None:
        self._count, self._examples = count, None


def _examples(batches: Iterator[Batch], skipped: int) -> Iterator[Any]:
    examples = (_rows(batch, row) for batch in batches for row in range(count_rows(batch)))
    if sum(1 for _ in itertools.islice(examples, skipped)) < skipped:
        raise JComposerError(f"The stream ended before example {skipped}, where the run was saved. Has it changed?")
    return examples


def _rows(batch: Batch, rows: slice | int) -> Batch:
    return jax.tree.map(lambda x: x[rows], batch)
