"""Rows of tokens, sorted by length and padded to a few shapes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..core.task.batch import Batch

__all__ = ["Buckets"]

_MOST_LENGTHS = 4
_GRAIN = 32


class Buckets:
    """A row's padding does not depend on the size of its batch, and so neither does its result.

    Args:
        limit: No padding goes beyond it.
        left: Whether the padding comes first.
        columns: More entries of a batch, with one number a row.
    """

    def __init__(self, rows: Sequence[np.ndarray], limit: int | None, *, left: bool, **columns: Any) -> None:
        self._rows, self._left = rows, left
        self._columns = {name: np.asarray(column, np.int32) for name, column in columns.items()}
        sizes = np.array([len(row) for row in rows])
        halves = (_round_up(sizes.max() / 2**times, _GRAIN) for times in range(_MOST_LENGTHS))
        lengths = np.unique([min(half, limit or half) for half in halves])
        padded = lengths[np.searchsorted(lengths, sizes)]
        self.members = {int(length): np.flatnonzero(padded == length) for length in np.unique(padded)[::-1]}

    def __len__(self) -> int:
        return len(self._rows)

    def samples(self, size: int, shards: int = 1) -> list[Batch]:
        """A batch of each shape."""
        return [self._batch(groups[0], length) for length, groups in self._groups(size, shards).items()]

    def map(self, apply: Callable[[Iterator[Batch]], Iterable[Any]], size: int, shards: int = 1) -> Any:
        """What `apply` yields for batches of about `size` rows, joined in the order that the rows were given."""
        groups = [(rows, length) for length, groups in self._groups(size, shards).items() for rows in groups]
        results = list(apply(self._batch(*group) for group in groups))
        _, places = np.unique(np.concatenate([rows for rows, _ in groups]), return_index=True)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[places], *results)

    def _groups(self, size: int, shards: int) -> dict[int, np.ndarray]:
        """By length, the rows of each batch. A few come twice, so that all have one shape and each shard its share."""
        groups = {}
        for length, members in self.members.items():
            count = math.ceil(len(members) / _round_up(size, shards))
            groups[length] = np.resize(members, (count, _round_up(len(members) / count, shards)))
        return groups

    def _batch(self, rows: np.ndarray, length: int) -> Batch:
        ids, mask = np.zeros((2, len(rows), length), np.int32)
        for place, row in enumerate(rows):
            tokens = self._rows[row]
            span = slice(length - len(tokens), None) if self._left else slice(len(tokens))
            ids[place, span], mask[place, span] = tokens, 1
        return {"input_ids": ids, "attention_mask": mask} | {name: x[rows] for name, x in self._columns.items()}


def _round_up(number: float, step: int) -> int:
    return math.ceil(number / step) * step
