"""The order of rows where some come from shards, of which few should be in use at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..mds.order import ShardOrder
from ..mds.samples import Samples
from ..pipeline.order import Order, shuffled
from .mixture import Mixture
from .packing import Rows, RunningRows
from .stored import Stored

__all__ = ["Streamed", "samples_of"]


@dataclass(frozen=True)
class Streamed(Mixture):
    """Each source has a run of an epoch's row numbers. The `order` takes them by turns, each run shuffled by itself."""

    parts: Sequence[Rows]

    @classmethod
    def of(cls, mixture: Mixture, size: int, parts: Sequence[Rows]) -> "Streamed":
        """An epoch of `size` rows, with the shares of the `mixture`."""
        ends = [size * end // len(mixture) for end in np.cumsum(mixture.counts).tolist()]
        counts = np.diff(ends, prepend=0).tolist()
        # A limit on a single source leaves its first rows, in every epoch.
        return cls(mixture.sizes if parts[1:] else counts, counts, parts)

    def find(self, rows: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        starts = np.cumsum([0, *self.counts])
        sources = starts.searchsorted(rows, "right") - 1
        return sources, (epoch * np.take(self.counts, sources) + rows - starts[sources]) % np.take(self.sizes, sources)

    def order(self, seed: int | None, epoch: int) -> Order | None:
        orders = [self._shuffled(source, seed, epoch) for source in range(len(self.parts))]
        return _ByTurns(self.counts, orders) if orders[1:] else orders[0]

    def _shuffled(self, source: int, seed: int | None, epoch: int) -> Order | None:
        part, size, count = self.parts[source], self.sizes[source], self.counts[source]
        if seed is None or not count:
            return None
        if not (isinstance(part, RunningRows) and (samples := samples_of(part))):
            return shuffled(count, seed, epoch * len(self.parts) + source)
        firsts = (-((part.span[0] - samples.edges * part.corpus.width) // part.step)).clip(0, size)
        rounds = size * np.arange(math.ceil(count / size) + 1)[:, None]  # an epoch may go round a source
        edges = np.unique((firsts + rounds - epoch * count % size).clip(0, count))
        return ShardOrder(edges, samples.width, seed, epoch, source)


@dataclass(frozen=True)
class _ByTurns:
    """Each source takes its share of the places that those before it leave, evenly spaced."""

    counts: Sequence[int]
    orders: Sequence[Order | None]

    def __getitem__(self, span: slice) -> np.ndarray:
        left, first = sum(self.counts), 0
        places = np.arange(*span.indices(left))
        rows, free = np.empty_like(places), np.arange(len(places))
        for count, order in zip(self.counts, self.orders, strict=True):
            if not len(places):
                break
            start, rest = divmod(int(places[0]) * count, left)  # in Python's integers, which do not overflow
            taken = start + (rest + np.arange(len(places) + 1) * count) // left
            own, stop = np.diff(taken) > 0, int(taken[-1])
            if start < stop:
                rows[free[own]] = first + (np.arange(start, stop) if order is None else order[start:stop].astype(int))
            places, free, left, first = (places - taken[:-1])[~own], free[~own], left - count, first + count
        return rows


def samples_of(part: Rows) -> Samples | None:
    """Those that its rows are read from as training goes."""
    return part.corpus.tokens.samples if isinstance(part.corpus.tokens, Stored) else None
