"""A PyTorch `Dataset`, `IterableDataset` or `DataLoader` as a source of batches.

PyTorch's transforms and samplers draw from global generators. Those are seeded from the run's seed and the place in
the run while the user's code runs, and put back afterwards.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from jcomposer.core.batch import Batch, count_rows
from jcomposer.core.batch_plan import BatchPlan
from jcomposer.core.errors import ConfigError, JComposerError, require, warn
from jcomposer.core.fingerprint import fingerprint
from jcomposer.data.channels import channels_last, refuse_channels_first
from jcomposer.data.datasets import Examples
from jcomposer.data.loader import Loader
from jcomposer.data.source import IndexedSource, StreamSource, checked

__all__ = ["torch_loader"]

_PROBED_EXAMPLES = 8
_WORKER_SETTINGS = ("num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout")


def torch_loader(examples: Examples, batch_size: int, seed: int, *, training: bool) -> Loader:
    """A `DataLoader` keeps its own order and last batch. A bare data set follows the settings of `examples`."""
    is_bare = not isinstance(examples.data, DataLoader)
    loader = DataLoader(examples.data, batch_size) if is_bare else examples.data
    key = "batch_size" if training else "eval_batch_size"
    if loader.batch_sampler is None:
        raise JComposerError("This DataLoader makes no batches. Give it a batch_size, and single examples.")
    if loader.batch_size not in (None, batch_size):
        raise _other_size(loader.batch_size, batch_size, key)
    require(is_bare or examples.shuffle is None, "shuffle", "is the DataLoader's to set.")

    source: _Indexed | _Stream
    if is_stream := isinstance(loader.dataset, IterableDataset):
        require(not examples.shuffle, "shuffle", "cannot reorder a stream. Shuffle it in its __iter__.")
        details: Any = {"per_process": examples.per_process, "channels_first": examples.channels_first}
        source = _Stream(loader, examples.limit, seed=seed, **details)
    else:
        require(not examples.per_process, "per_process", "is for streams. Give every process all of this data set.")
        order = _Order(loader, seed, batch_size, key)
        first = order.indices(0)[: examples.limit]
        if not (size := len(first)):
            raise JComposerError("The data set is empty, or its DataLoader drops its only batch.")
        if examples.limit and {*map(str, first)} != {*map(str, order.indices(1)[:size])}:
            raise ConfigError(
                "would take other examples of a shuffling DataLoader in each epoch. Use a Subset.", ("limit",)
            )
        source = _Indexed(loader, size, order=order, channels_first=examples.channels_first)
    if is_stream and dataclasses.replace(source).fingerprint() != source.fingerprint():
        warn(
            "This IterableDataset starts differently each time, so it cannot be resumed, and the batches that were "
            "read to learn its shapes may be lost. Make its __iter__ start afresh, and draw from torch's generator."
        )
    if examples.channels_first is None:
        refuse_channels_first(source.known())

    drops = training if is_bare else loader.drop_last or getattr(loader.batch_sampler, "drop_last", False)
    shuffle = is_bare and not is_stream and (training if examples.shuffle is None else examples.shuffle)
    plan = BatchPlan(batch_size, source.size, drop_last=drops if examples.drop_last is None else examples.drop_last)
    return Loader(source, plan, shuffle=shuffle, seed=seed)


@dataclass(frozen=True)
class _Order:
    """What a loader's sampler or batch sampler gives in each epoch."""

    loader: Any
    seed: int
    batch_size: int
    key: str  # the setting that `batch_size` came from

    def indices(self, epoch: int) -> list[Any]:
        batches = self.loader.batch_sampler
        samplers: list[Any] = [batches, getattr(batches, "sampler", None)]
        with contextlib.ExitStack() as stack:
            for sampler in samplers:
                if getattr(sampler, "num_replicas", 1) > 1:
                    raise JComposerError("Remove the DistributedSampler: each process takes its share of a batch.")
                if isinstance(own := getattr(sampler, "generator", None), torch.Generator):
                    stack.callback(own.set_state, own.get_state())
                    own.manual_seed(_mixed(self.seed, epoch, own.initial_seed()))
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            stack.enter_context(_keeping_generators())
            _seed(self.seed, epoch, "order")
            if type(batches) is BatchSampler and batches.batch_size == self.batch_size:
                return list(batches.sampler)  # with what drop_last would leave out, for batches of other sizes
            batches = [list(batch) for batch in batches]
        for index, batch in enumerate(batches):
            if len(batch) > self.batch_size or (len(batch) < self.batch_size and index < len(batches) - 1):
                raise _other_size(len(batch), self.batch_size, self.key)
        return list(itertools.chain.from_iterable(batches))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Indexed(IndexedSource):
    """Its rows are places in the sampler's order."""

    order: _Order
    channels_first: bool | None

    def known(self) -> Batch:
        return self._first

    @cached_property
    def _first(self) -> Batch:
        indices = self.order.indices(0)[: min(self.size or 0, self.order.batch_size, _PROBED_EXAMPLES)]
        return _as_batch(self._fetcher(0)[list(enumerate(indices))], self.channels_first)

    def fingerprint(self) -> str:
        indices = np.frombuffer(str([np.asarray(index).tolist() for index in self.order.indices(0)]).encode(), np.uint8)
        return f"{self.size} examples, {fingerprint([self.known(), indices])}"

    def batches(self, groups: Sequence[np.ndarray], share: Callable[[int], slice], epoch: int) -> Iterator[Batch]:
        indices = self.order.indices(epoch)
        if len(indices) != len(self.order.indices(0)):
            raise JComposerError(f"The sampler gives {len(indices)} examples in epoch {epoch}. Keep its length fixed.")
        # A collate_fn may pad or mix across rows, so every process gives it the whole batch.
        is_whole = self.data.collate_fn is not default_collate
        parts = (rows if is_whole else rows[share(len(rows))] for rows in groups)
        jobs = [[(row, indices[row]) for row in rows.tolist()] for rows in parts]
        loader = _like(self.data, self._fetcher(epoch), batch_size=None, sampler=jobs, collate_fn=_unchanged)
        for rows, job, collated in zip(groups, jobs, loader, strict=True):
            batch = _as_batch(collated, self.channels_first)
            if count_rows(batch) != len(job):
                raise JComposerError(f"collate_fn made {count_rows(batch)} rows of {len(job)} examples. Keep one each.")
            yield _rows(batch, share(len(rows))) if is_whole else batch

    def _fetcher(self, epoch: int) -> "_Fetcher":
        return _Fetcher(self.data.dataset, self.data.collate_fn, self.order.seed, epoch)


@dataclass(frozen=True)
class _Fetcher:
    """Runs in the loader's workers, if it has any."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int
    epoch: int

    def __getitem__(self, job: list[tuple[int, Any]]) -> Any:
        """`job` pairs each row of the epoch with its index. An index that is sampled twice draws anew."""
        examples = []
        with _keeping_generators():
            for row, index in job:
                _seed(self.seed, self.epoch, row)
                examples.append(self.dataset[index])
            return self.collate(examples)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Stream(StreamSource):
    seed: int
    channels_first: bool | None

    def known(self) -> Batch:
        return self._first

    @cached_property
    def _first(self) -> Batch:
        batch = next(self._batches(0), None)
        if batch is None:
            raise JComposerError("The data set is empty, or its DataLoader drops its only batch.")
        return _rows(batch, slice(min(self.size or _PROBED_EXAMPLES, _PROBED_EXAMPLES)))

    def examples(self, epoch: int) -> "_Replay":
        return _Replay(_rows(batch, row) for batch in self._batches(epoch) for row in range(count_rows(batch)))

    def _batches(self, epoch: int) -> Iterator[Batch]:
        given = self.data
        if hasattr(given.dataset, "set_epoch"):
            given.dataset.set_epoch(epoch)
        settings = {"batch_size": given.batch_size, "collate_fn": given.collate_fn, "drop_last": given.drop_last}
        with _keeping_generators():
            _seed(self.seed, epoch)
            batches = iter(_like(given, given.dataset, _mixed(self.seed, epoch), **settings))
            states = _states()
        while True:
            with _keeping_generators():
                _restore(states)
                collated, states = next(batches, None), _states()
            if collated is None:
                return
            yield _as_batch(collated, self.channels_first)


class _Replay:
    """An iterator whose state is its count of examples. It gets back there by reading them again."""

    def __init__(self, examples: Iterator[Any]) -> None:
        self._examples, self._count = examples, 0

    def __iter__(self) -> "_Replay":
        return self

    def __next__(self) -> Any:
        example = next(self._examples)
        self._count += 1
        return example

    def get_state(self) -> int:
        return self._count

    def set_state(self, count: int) -> None:
        if sum(1 for _ in itertools.islice(self, count)) < count:
            raise JComposerError(f"The stream ended before example {count}, where the run was saved. Has it changed?")


def _other_size(found: int, wanted: int, key: str) -> JComposerError:
    return JComposerError(
        f"The DataLoader makes a batch of {found}, but {key} is {wanted}. Make them equal; only the last may be short."
    )


def _like(given: Any, dataset: Any, seed: int = 0, **settings: Any) -> Any:
    """A loader with the workers of the `given` one, and a generator of its own."""
    workers = {name: getattr(given, name) for name in _WORKER_SETTINGS}
    return DataLoader(dataset, generator=torch.Generator().manual_seed(seed), **workers, **settings)


def _unchanged(batch: Any) -> Any:
    return batch


def _rows(batch: Batch, rows: slice | int) -> Batch:
    return jax.tree.map(lambda x: x[rows], batch)


def _as_batch(collated: Any, channels_first: bool | None) -> Batch:
    batch = checked(_as_numpy(collated))
    return channels_last(batch) if channels_first else batch


def _as_numpy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    if isinstance(value, Mapping):
        return {key: _as_numpy(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):  # `default_collate` turns tuples into lists
        return getattr(value, "_make", tuple)(map(_as_numpy, value))
    return value


def _mixed(*place: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:8]) >> 1


def _seed(*place: object) -> None:
    seed = _mixed(*place)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 31)  # not the bits that torch takes, or the two would draw alike
    random.seed(seed)


def _states() -> tuple[Any, Any, Any]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def _restore(states: tuple[Any, Any, Any]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])


@contextlib.contextmanager
def _keeping_generators() -> Iterator[None]:
    states = _states()
    try:
        yield
    finally:
        _restore(states)
