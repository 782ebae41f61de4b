"""Checksums of the batches that a run has read, for data whose content shows only as it is read."""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ..core.task.batch import Batch
from ..core.timeline.clock import Clock
from ..data.pipeline.loader import Item, Loader
from ..data.pipeline.source import IndexedSource
from ..utils.errors import JComposerError

__all__ = ["Reads"]

_SUMMED_BYTES = 2**16  # of a larger array, evenly spaced values stand for the rest
_KEPT_BATCHES = 3  # the step's own, and those that are read ahead of it


@dataclass
class Reads:
    """A finished run is held against its first epoch. One that goes on is held against the batches that it had read
    ahead, since it reads those next anyway.

    Attributes:
        rows: Those of a batch that the first process reads.
        batches: How many of the first epoch were read. They all went into `checksum`.
        latest: The checksums of the last batches, each by its step.
    """

    rows: str
    batches: int = 0
    checksum: int = 0
    latest: list[list[int]] = field(default_factory=list)

    @classmethod
    def of(cls, loader: Loader, saved: dict[str, Any] | None) -> "Reads | None":
        rows = str(loader.share(loader.plan.size).indices(loader.plan.size))
        if not loader.source.is_sampled:
            return None
        return cls(**saved) if saved and saved["rows"] == rows else cls(rows)

    def noting(self, loader: Loader, clock: Clock, cursor: Any) -> Iterator[Item]:
        expected = {step: checksum for step, checksum in self.latest if loader.world.rank == 0}
        self.latest, is_first_epoch = [], clock.epoch == 0
        for step, item in enumerate(loader.epochs(clock, cursor), clock.batch):
            checksum = _checksum(item.batch)
            if expected.get(step, checksum) != checksum:
                _refuse_unless_random(loader, f"Batch {step + 1}")
            self.latest = [*self.latest, [step, checksum]][-_KEPT_BATCHES:]
            if is_first_epoch and step == self.batches:
                self.batches, self.checksum = step + 1, self.checksum + checksum
            is_first_epoch &= not item.ends_epoch
            yield item

    def check_first_epoch(self, loader: Loader) -> None:
        items = itertools.islice(loader.epoch(), self.batches)
        if sum(_checksum(item.batch) for item in items) != self.checksum and loader.world.rank == 0:
            _refuse_unless_random(loader, "The first epoch")


def _checksum(batch: Batch) -> int:
    checksum = 0
    for array in map(np.ravel, jax.tree.leaves(batch)):
        checksum = zlib.crc32(array[:: 1 + array.nbytes // _SUMMED_BYTES].tobytes(), checksum)
    return checksum


def _refuse_unless_random(loader: Loader, what: str) -> None:
    """Data that draws from a generator of its own differs from itself, so a difference says nothing."""
    source, rows = loader.source, np.arange(min(loader.source.size or 0, loader.plan.size))

    def read() -> Batch:
        return next(source.batches([rows], slice, 0)) if isinstance(source, IndexedSource) else source.known()

    if _checksum(read()) != _checksum(read()):
        return
    raise JComposerError(
        f"{what} of train_dataset differs from what this run read before. Choose another run_name or run_dir, or pass "
        "--restart (restart=True in Python). To resume with the change, set allow_changes: [train_dataset]."
    )
