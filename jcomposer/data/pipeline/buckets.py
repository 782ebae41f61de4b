"""Batches cut to a few lengths, so that little of a step goes to padding and few programs are compiled."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from ...core.task.batch import Batch

__all__ = ["Buckets"]

_MULTIPLE = 8  # what matrix units like, and what a sequence axis divides
_MOST_CANDIDATES = 64
_LEAST_SAVING = 0.1  # the share of all positions that a bucket must save, to be worth its compile
_WINDOW = 64  # batches


@dataclass(frozen=True)
class Buckets:
    """Rising `lengths`. The last is the one that the source pads its rows to, on the right.

    Attributes:
        sequences: The entries of a batch that are cut. By default, all of the last length.
    """

    lengths: tuple[int, ...]
    sequences: tuple[str, ...] = ()

    @classmethod
    def fitted(cls, tokens: np.ndarray, longest: int, most: int, draws: int, least: float = 0) -> "Buckets":
        """Those with the least padding, where a batch is as long as the longest of `draws` rows of so many `tokens`.

        Each further one must save `least` positions a row.
        """
        step = _MULTIPLE * math.ceil(longest / _MULTIPLE / _MOST_CANDIDATES)
        candidates = [*range(step, longest, step), longest]
        fitting = {length: float(np.mean(tokens <= length)) ** draws for length in candidates}
        # For each candidate, the cheapest buckets that end with it, and the positions that they take.
        best: list[tuple[float, tuple[int, ...]]] = [(length * fitting[length], (length,)) for length in candidates]
        for _ in range(most - 1):
            more = [
                min(
                    ((cost + last * (fitting[last] - fitting[ends[-1]]), (*ends, last)) for cost, ends in best[:index]),
                    default=best[index],
                )
                for index, last in enumerate(candidates)
            ]
            if more[-1][0] > min((1 - _LEAST_SAVING) * best[-1][0], best[-1][0] - least):
                break
            best = more
        return cls(best[-1][1])

    def length_for(self, tokens: np.ndarray) -> int:
        return self.lengths[bisect.bisect_left(self.lengths, tokens.max())]

    def cut(self, batch: Batch, length: int) -> Batch:
        if self.sequences:
            return {name: x[:, :length].copy() if name in self.sequences else x for name, x in batch.items()}
        return jax.tree.map(lambda x: x[:, :length].copy() if x.shape[1:2] == self.lengths[-1:] else x, batch)

    def group(
        self, order: np.ndarray, count: Callable[[np.ndarray], np.ndarray], size: int, random: np.random.RandomState
    ) -> None:
        """Reorders each window of `order` into batches of one bucket, which come in a random order.

        Rows are sorted by bucket and no further, so a batch stays as mixed as it can be for its cost. Those that fill
        no batch stay at the end, or else `drop_last` would always drop long ones.
        """
        whole = order[: len(order) - len(order) % size]
        for start in range(0, len(whole), _WINDOW * size):
            window = whole[start : start + _WINDOW * size]
            buckets = np.searchsorted(self.lengths, count(window.astype(np.int64)))
            batches = window[np.argsort(buckets, kind="stable")].reshape(-1, size)
            window[:] = batches[random.permutation(len(batches))].ravel()
