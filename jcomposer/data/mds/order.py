"""A shuffled order that has few shards in use at a time."""

import functools
import itertools
import math

import numpy as np

__all__ = ["SHUFFLED_SHARDS", "ShardOrder"]

SHUFFLED_SHARDS = 8


class ShardOrder:
    """The shards are dealt into windows of up to `width`, and each window's rows are shuffled together.

    Args:
        edges: The row at which each shard starts, and then the number of rows.
        key: The seed, the epoch, and whatever else sets this order apart.
    """

    def __init__(self, edges: np.ndarray, width: int, *key: int) -> None:
        self._edges, self._key = edges, key
        # NumPy keeps this generator's draws the same in every release.
        shards = np.random.RandomState(key).permutation(len(edges) - 1)
        self._windows = np.array_split(shards, math.ceil(len(shards) / width))
        sizes = np.diff(edges)
        self._starts = np.cumsum([0, *(sizes[window].sum() for window in self._windows)])
        self._rows = functools.lru_cache(maxsize=4)(self._shuffle)

    def __getitem__(self, places: slice) -> np.ndarray:
        start, stop, _ = places.indices(int(self._starts[-1]))
        first = int(self._starts.searchsorted(start, "right")) - 1
        windows = itertools.takewhile(lambda window: self._starts[window] < stop, itertools.count(first))
        parts = [self._rows(each)[max(start - self._starts[each], 0) : stop - self._starts[each]] for each in windows]
        return np.concatenate([np.empty(0, np.int64), *parts])

    def _shuffle(self, window: int) -> np.ndarray:
        rows = np.concatenate([np.arange(*self._edges[shard : shard + 2]) for shard in self._windows[window]])
        np.random.RandomState([*self._key, window, 1]).shuffle(rows)
        return rows
