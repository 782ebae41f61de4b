"""Batches in an order that depends on the seed and the position alone."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from ..core.batch import Batch, count_rows
from ..core.errors import JComposerError
from ..core.timeline import Timeline
from .source import ArraySource, RecordSource, Source, collate, count_tokens

__all__ = ["Item", "Loader", "prefetch"]

_READER_THREADS = 4


class Item(NamedTuple):
    """A batch, with what the host needs to know of it."""

    batch: Batch
    samples: int
    tokens: int
    ends_epoch: bool
    cursor: Any  # a stream's position after this batch


@dataclass(frozen=True, eq=False)
class Loader:
    """Global batches of a source.

    Attributes:
        check: Called with each batch and its row numbers, unless the source is in memory.
    """

    source: Source
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    check: Callable[[Batch, np.ndarray], None] | None = None

    def __post_init__(self) -> None:
        if self.samples_per_epoch == 0:
            raise self._too_small(self.source.size)

    @property
    def samples_per_epoch(self) -> int | None:
        size = self.source.size
        return size - size % self.batch_size if size and self.drop_last else size

    def timeline(self) -> Timeline:
        """The sizes that turn durations into steps."""
        samples, known = self.samples_per_epoch, self.source.known()
        return Timeline(
            batches_per_epoch=samples and math.ceil(samples / self.batch_size),
            batch_size=self.batch_size,
            samples_per_epoch=samples,
            tokens_per_sample=count_tokens(known) / count_rows(known) or None,
        )

    def sample(self) -> Batch:
        """The shapes and types of the first batch."""
        rows = min(self.batch_size, self.samples_per_epoch or self.batch_size)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype)),
            self.source.known(),
        )

    def epochs(self, epoch: int = 0, sample_in_epoch: int = 0, cursor: Any = None) -> Iterator[Item]:
        """Batches from this position on, for ever. Nothing before it is read."""
        yield from self.epoch(epoch, sample_in_epoch, cursor)
        for later in itertools.count(epoch + 1):
            yield from self.epoch(later)

    def epoch(self, epoch: int = 0, sample_in_epoch: int = 0, cursor: Any = None) -> Iterator[Item]:
        if isinstance(self.source, ArraySource | RecordSource):
            return self._looked_up(self.source, epoch, sample_in_epoch)
        return self._streamed(sample_in_epoch, cursor)

    def _looked_up(self, source: ArraySource | RecordSource, epoch: int, first: int) -> Iterator[Item]:
        import grain

        assert source.size is not None
        # NumPy keeps the legacy generator's draws the same in every release.
        order = np.random.RandomState([self.seed, epoch]).permutation(source.size) if self.shuffle else None
        end = self.samples_per_epoch or 0

        def read(start: int) -> Item:
            stop = min(start + self.batch_size, end)
            rows = np.arange(start, stop) if order is None else order[start:stop]
            return self._item(source.take(rows, epoch), rows, ends_epoch=stop == end)

        threads = 0 if isinstance(source, ArraySource) else _READER_THREADS
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        return iter(grain.MapDataset.range(first, end, self.batch_size).map(read).to_iter_dataset(options))

    def _streamed(self, done: int, cursor: Any) -> Iterator[Item]:
        examples, end = iter(self.source.data), self.samples_per_epoch
        if cursor is not None:
            examples.set_state(cursor)

        def read(done: int) -> list[Any]:
            wanted = self.batch_size if end is None else min(self.batch_size, end - done)
            rows = list(itertools.islice(examples, wanted))
            if end is not None and len(rows) < wanted:
                raise JComposerError(f"The stream ended after {done + len(rows)} examples. Lower its limit to that.")
            return [] if self.drop_last and len(rows) < self.batch_size else rows

        if not (rows := read(done)):
            raise self._too_small("too few")
        while rows:  # reads one batch ahead, to know which is the epoch's last
            cursor, numbers = examples.get_state(), np.arange(done, done + len(rows))
            done += len(rows)
            batch, rows = collate(rows), read(done)
            yield self._item(batch, numbers, ends_epoch=not rows, cursor=cursor if rows else None)

    def _item(self, batch: Batch, rows: np.ndarray, ends_epoch: bool, cursor: Any = None) -> Item:
        if self.check and not isinstance(self.source, ArraySource):
            self.check(batch, rows)
        return Item(batch, len(rows), count_tokens(batch), ends_epoch, cursor)

    def _too_small(self, size: object) -> JComposerError:
        return JComposerError(
            f"The data set has {size} examples for one batch of {self.batch_size}. "
            "Lower batch_size, or set drop_last: false on the data set."
        )


def prefetch(items: Iterable[Item], put: Callable[[Batch], Batch], ahead: int = 2) -> Iterator[Item]:
    """Starts each batch's copy to the devices `ahead` steps before it is needed."""
    queue: deque[Item] = deque()
    for item in items:
        queue.append(item._replace(batch=put(item.batch)))
        if len(queue) > ahead:
            yield queue.popleft()
    yield from queue
