"""Which rows each batch of an epoch takes. Nothing here grows with a large data set."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ...core.timeline.batch_plan import BatchPlan

__all__ = ["Groups", "Order", "batch_sizes", "permutation", "shuffled"]

_MOST_LISTED = 2**20
_BLOCK = 2**14
_ROUNDS = 6


class Order(Protocol):
    """The row at each place of an epoch."""

    def __getitem__(self, places: slice, /) -> np.ndarray: ...


def permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    order = np.arange(size, dtype=np.min_scalar_type(size))
    np.random.RandomState([seed, epoch]).shuffle(order)  # NumPy keeps this generator's draws the same in every release
    return order


def shuffled(size: int, seed: int, epoch: int) -> Order:
    return permutation(size, seed, epoch) if size <= _MOST_LISTED else Scrambled(size, seed, epoch)


@dataclass(frozen=True)
class Scrambled:
    """A permutation of `range(size)` that is worked out where it is read, by a Feistel network."""

    size: int
    seed: int
    epoch: int

    def __getitem__(self, places: slice) -> np.ndarray:
        start, stop, _ = places.indices(self.size)
        firsts = range(start - start % _BLOCK, stop, _BLOCK)
        return np.concatenate([_block(self, first)[max(start - first, 0) : stop - first] for first in firsts])


@functools.lru_cache(maxsize=4)
def _block(order: Scrambled, first: int) -> np.ndarray:
    """The network permutes a square. A number that it sends past the size goes through it again."""
    side = np.uint64(math.isqrt(order.size - 1) + 1)
    keys = np.random.RandomState([order.seed, order.epoch]).randint(2**64, size=_ROUNDS, dtype=np.uint64)
    rows = np.arange(first, min(first + _BLOCK, order.size), dtype=np.uint64)
    pending = np.ones(len(rows), bool)
    while pending.any():
        left, right = np.divmod(rows[pending], side)
        for key in keys:
            left, right = right, (left + _hashed(right + key)) % side
        rows[pending] = left * side + right
        pending = rows >= order.size
    return rows


def _hashed(x: np.ndarray) -> np.ndarray:
    """SplitMix64's mixer, less its last bit, so that a sum cannot wrap."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return (x ^ (x >> 31)) >> 1


@dataclass(frozen=True, eq=False)
class Groups(Sequence[np.ndarray]):
    """The rows of each batch, made when they are asked for: an epoch may have millions of batches.

    Attributes:
        starts: For each batch size in turn, the places in `order` at which its batches start.
        end: Where the last batch stops.
    """

    order: Order | None
    starts: Sequence[range]
    end: int

    @classmethod
    def of(cls, plan: BatchPlan, step: int, position: int, order: Order | None = None) -> "Groups":
        """The rest of the epoch from `position`, which `step` starts at. That is one batch at least."""
        assert plan.examples is not None
        starts, only = [], range(position, plan.examples, plan.size_at(step))
        for until, size in [*plan.ramp, (step + plan.examples + 1, plan.size)]:
            room = plan.examples - (size - 1) * plan.drop_last
            starts.append(own := range(position, room, size)[: max(until - step, 0)])
            step, position = step + len(own), position + len(own) * size
            if step < until:
                break
        if not any(starts):
            return cls(order, [only], plan.examples)
        return cls(order, list(filter(None, starts)), min(position, plan.examples))

    def __len__(self) -> int:
        return sum(map(len, self.starts))

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        for starts in self.starts:
            if index < len(starts):
                break
            index -= len(starts)
        return self.between(starts[index], min(starts[index] + starts.step, self.end))

    def between(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) if self.order is None else self.order[start:stop].astype(np.int64)


def batch_sizes(plan: BatchPlan) -> set[int]:
    """All that a run of any length has, but for the last batch of a stream of unknown length."""
    if plan.examples is None:
        return {plan.size, *(size for _, size in plan.ramp)}
    sizes, step = set[int](), 0
    while True:
        epoch = Groups.of(plan, step, 0)
        sizes.update(min(each.step, epoch.end - start) for each in epoch.starts for start in (each[0], each[-1]))
        if all(end <= step for end, _ in plan.ramp):
            return sizes
        step += len(epoch)
