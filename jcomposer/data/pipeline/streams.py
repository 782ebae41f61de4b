"""Global batches from a stream, which every process reads whole, or of which each has a part of its own."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from ...core.task.batch import Batch
from ...parallel import World
from .padding import widened
from .source import StreamSource, collate

__all__ = ["Reading", "StreamReader"]


class Reading(NamedTuple):
    """The examples that this process read for one batch, and how many of each process's go into it."""

    examples: list[Any]
    counts: list[int]
    cursor: Any  # the position after them


class StreamReader:
    """Processes agree on every batch, so none waits for a step that another will not take."""

    def __init__(self, source: StreamSource, world: World, epoch: int, cursor: Any) -> None:
        self._source, self._world, self._per_process = source, world, bool(source.per_process)
        self._examples = source.examples(epoch)
        if cursor is not None:
            self._examples.set_state(cursor[world.rank] if self._per_process else cursor)

    def read(self, wanted: int, done: int, *, only_whole: bool) -> Reading:
        """Up to `wanted` examples, after `done`. With `only_whole`, none if any process's stream has run out."""
        for turn in range(done, done + self._world.size, wanted):  # a batch may be too small to ask every process
            reading = self._read(wanted, turn, only_whole)
            if any(reading.counts) or only_whole or not self._per_process:
                break
        return reading

    def _read(self, wanted: int, turn: int, only_whole: bool) -> Reading:
        """Processes take turns at the rows that do not divide."""
        world = self._world
        shares = [len(range((rank - turn) % world.size, wanted, world.size)) for rank in range(world.size)]
        asked = shares if self._per_process else [wanted] * world.size
        examples = list(itertools.islice(self._examples, asked[world.rank]))
        cursor = self._examples.get_state()
        counts, cursors = zip(*world.exchange([len(examples), cursor if self._per_process else None]), strict=True)
        if only_whole and list(counts) != asked:
            return Reading([], [0] * world.size, None)
        if self._per_process:
            return Reading(examples, list(counts), list(cursors))
        longest = counts.index(max(counts))
        if len(set(counts)) > 1:
            return Reading(examples, [count * (rank == longest) for rank, count in enumerate(counts)], cursor)
        return Reading(examples, [len(examples)], cursor)

    def share(self, reading: Reading, rows_of: Callable[[int], slice]) -> Batch:
        """The rows of the global batch that this process's devices hold."""
        examples, counts, _ = reading
        rows = rows_of(sum(counts))
        if len(counts) == 1:
            return collate(examples[rows])
        start = sum(counts[: self._world.rank])
        if all(self._world.exchange(rows == slice(start, start + counts[self._world.rank]))):
            return collate(examples)
        return jax.tree.map(lambda x: x[rows], self._pooled(examples, counts))

    def _pooled(self, examples: list[Any], counts: list[int]) -> Batch:
        """All processes' examples in each. It waits for the devices, but as a rule only at an epoch's ragged end."""
        own = collate(examples) if examples else jax.tree.map(lambda x: x[:0], self._source.known())
        arrays, tree = jax.tree.flatten(own)
        forms = self._world.exchange([[x.shape[1:], bool(np.ma.is_masked(x))] for x in arrays])

        def gathered(x: Any) -> np.ndarray:
            parts = multihost_utils.process_allgather(x)
            return np.concatenate([part[:count] for part, count in zip(parts, counts, strict=True)])

        def pooled(x: np.ndarray, *forms: Any) -> np.ndarray:
            shapes, masked = zip(*(form for form, count in zip(forms, counts, strict=True) if count), strict=True)
            shape = (max(counts), *np.max(shapes, axis=0).astype(int))
            wide = widened(x if len(x) else np.zeros((0, *shape[1:]), x.dtype), shape)
            is_ragged = any(masked) or any(other != shapes[0] for other in shapes)
            return np.ma.array(gathered(wide.data), mask=gathered(wide.mask)) if is_ragged else gathered(wide.data)

        with jax.transfer_guard("allow"):
            return jax.tree.unflatten(tree, map(pooled, arrays, *forms))
