"""Batches in an order that depends on the seed and the position alone."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from ..core.batch import Batch, count_rows
from ..core.batch_plan import BatchPlan
from ..core.clock import Clock
from ..core.errors import JComposerError, warn
from ..core.layout import Layout
from ..core.timeline import Timeline
from ..parallel import World
from .source import ArraySource, IndexedSource, Source, StreamSource, count_tokens
from .streams import Reading, StreamReader

__all__ = ["Item", "Loader", "prefetch"]


class Item(NamedTuple):
    """A batch, with what the host needs to know of it."""

    batch: Batch  # this process's share of it
    samples: int
    tokens: int
    ends_epoch: bool
    cursor: Any  # a stream's position after this batch


@dataclass(frozen=True, eq=False)
class Loader:
    """Global batches of a source.

    Attributes:
        check: Called with each batch and its row numbers, unless the source is in memory.
        share: Which of a global batch's rows this process reads.
        content: A fingerprint of the examples, once the loader is `spread`.
    """

    source: Source
    plan: BatchPlan
    shuffle: bool
    seed: int
    check: Callable[[Batch, np.ndarray], None] | None = None
    share: Callable[[int], slice] = slice
    world: World = World()
    content: str = ""

    def __post_init__(self) -> None:
        if self.plan.samples_per_epoch == 0:
            raise self._too_small(self.source.size)

    def spread(self, layout: Layout, world: World) -> "Loader":
        """For one of the processes of a run. They must have the same examples, or each its part of a stream."""
        source, contents = self.source, world.exchange(self.source.fingerprint())
        differ = len(set(contents)) > 1
        if differ and (source.per_process is False or not isinstance(source, StreamSource)):
            raise JComposerError(
                f"The processes have different examples ({'; '.join(dict.fromkeys(contents))}). "
                "Give each the whole data set, from the same seed: it reads only its share."
            )
        if differ and source.per_process is None:
            warn(
                "The processes' streams differ, so each is taken to be a part of its own. If so, pass "
                "jcomposer.data.Examples(stream, per_process=True). If not, seed the stream, or examples count twice."
            )
        per_process = world.size > 1 and (differ or bool(source.per_process))
        source = dataclasses.replace(source, per_process=per_process)
        content = " + ".join(contents) if per_process else contents[0]
        return dataclasses.replace(self, source=source, share=layout.share, world=world, content=content)

    def timeline(self) -> Timeline:
        """The sizes that turn durations into steps."""
        known = self.source.known()
        tokens = self.world.first(lambda: count_tokens(known) / count_rows(known) or None)
        return Timeline(None, self.plan.batches_per_epoch, self.plan, tokens)

    def sample(self, step: int | None = None) -> Batch:
        """The shapes and types of a full batch, or of that step's."""
        rows = min(self.plan.size if step is None else self.plan.size_at(step), self.source.size or self.plan.size)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype)),
            self.source.known(),
        )

    def epochs(self, clock: Clock = Clock(), cursor: Any = None) -> Iterator[Item]:  # noqa: B008
        """Batches from this position on, for ever. Nothing before it is read."""
        while True:
            for item in self.epoch(clock, cursor):
                yield item
                clock = clock._replace(batch=clock.batch + 1)
            clock, cursor = clock.after_epoch(), None

    def epoch(self, clock: Clock = Clock(), cursor: Any = None) -> Iterator[Item]:  # noqa: B008
        """The rest of the clock's epoch."""
        if isinstance(self.source, IndexedSource):
            items = self._looked_up(self.source, clock)
        else:
            items = self._streamed(clock, cursor)
        return items if self.world.size == 1 else map(self._with_all_tokens, items)

    def _looked_up(self, source: IndexedSource, clock: Clock) -> Iterator[Item]:
        assert source.size is not None
        # NumPy keeps the legacy generator's draws the same in every release.
        order = np.random.RandomState([self.seed, clock.epoch]).permutation(source.size) if self.shuffle else None
        starts, is_last = [clock.sample_in_epoch], False
        while not is_last:
            size, is_last = self.plan.batch(clock.batch + len(starts) - 1, starts[-1])
            starts.append(starts[-1] + size)

        spans = itertools.pairwise(starts)
        groups = [np.arange(start, stop) if order is None else order[start:stop] for start, stop in spans]
        for rows, batch in zip(groups, source.batches(groups, self.share, clock.epoch), strict=True):
            yield self._item(batch, rows, ends_epoch=rows is groups[-1])

    def _streamed(self, clock: Clock, cursor: Any) -> Iterator[Item]:
        assert isinstance(self.source, StreamSource)
        reader = StreamReader(self.source, self.world, clock.epoch, cursor)
        step, done = clock.batch, clock.sample_in_epoch

        def read() -> tuple[Reading, int, bool]:
            wanted, is_last = self.plan.batch(step, done)
            reading = reader.read(wanted, done, only_whole=self.plan.drop_last and not self.plan.examples)
            rows = sum(reading.counts)
            if self.plan.examples and rows < wanted:
                raise JComposerError(f"The stream ended after {done + rows} examples. Lower its limit to that.")
            return reading, rows, is_last

        reading, rows, is_last = read()
        if not rows:
            raise self._too_small("too few")
        while rows:  # reads one batch ahead, to know which is the epoch's last
            batch, numbers, cursor = reader.share(reading, self.share), np.arange(done, done + rows), reading.cursor
            step, done = step + 1, done + rows
            reading, rows, is_last = (reading, 0, True) if is_last else read()
            yield self._item(batch, numbers, ends_epoch=not rows, cursor=cursor if rows else None)

    def _item(self, batch: Batch, rows: np.ndarray, ends_epoch: bool, cursor: Any = None) -> Item:
        if self.check and not isinstance(self.source, ArraySource):
            self.check(batch, rows[self.share(len(rows))])
        return Item(batch, len(rows), count_tokens(batch), ends_epoch, cursor)

    def _with_all_tokens(self, item: Item) -> Item:
        if "input_ids" not in (item.batch if isinstance(item.batch, dict) else ()):
            return item
        shares = self.world.exchange([self.share(item.samples).start, item.tokens])
        return item._replace(tokens=sum(dict(shares).values()))  # processes that hold the same rows count once

    def _too_small(self, size: object) -> JComposerError:
        return JComposerError(
            f"The data set has {size} examples for one batch of {self.plan.size}. "
            "Lower batch_size, or set drop_last: false on the data set."
        )


def prefetch(items: Iterable[Item], put: Callable[[Batch, int], Batch], ahead: int = 2) -> Iterator[Item]:
    """Starts each batch's copy to the devices `ahead` steps before it is needed."""
    queue: deque[Item] = deque()
    for item in items:
        queue.append(item._replace(batch=put(item.batch, item.samples)))
        if len(queue) > ahead:
            yield queue.popleft()
    yield from queue
