"""The image files of a split in their order, each with its label."""

import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...storage.threads import in_order
from ..pipeline.holding_out import held_out
from .packs import Pack

__all__ = ["Listing"]

_PROBED_FILES = 8
_MOST_FILES_READ, _MOST_BYTES_READ = 2**14, 2**26  # for a checksum, at each start
_SIZES_ASKED_AT_ONCE = 8  # folders; a network file system takes a round trip for each file


@dataclass(frozen=True, eq=False)
class Listing:
    """Some or all of the files in `packs`.

    Attributes:
        rows: For each example its pack, its position in that, and its label.
        classes: Numbers by class name. It is empty where the files bring their own numbers.
    """

    packs: Sequence[Pack]
    rows: np.ndarray
    classes: Mapping[str, int]
    num_classes: int

    @classmethod
    def of(cls, packs: Sequence[Pack], classes: Mapping[str, int]) -> "Listing":
        def rows(index: int, pack: Pack) -> np.ndarray:
            labels = classes[pack.labels] if isinstance(pack.labels, str) else pack.labels
            return np.stack(np.broadcast_arrays(index, np.arange(len(pack.names)), labels), axis=1, dtype=np.int32)

        table = np.concatenate([rows(index, pack) for index, pack in enumerate(packs)])
        return cls(packs, table, classes, 1 + max(classes.values(), default=int(table[:, 2].max())))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> np.ndarray:
        return self.rows[:, 2]

    def select(self, rows: np.ndarray | slice) -> "Listing":
        return dataclasses.replace(self, rows=self.rows[rows])

    def read(self, row: int) -> bytes:
        pack, position, _ = self.rows[row].tolist()
        return self.packs[pack].read(position)

    def name(self, row: int) -> str:
        pack, position, _ = self.rows[row].tolist()
        return self.packs[pack].names[position]

    def path(self, row: int) -> str:
        return f"{self.packs[self.rows[row, 0]].where}/{self.name(row)}"

    def paths(self) -> Iterator[str]:
        return map(self.path, range(len(self)))

    def overlaps(self, other: "Listing") -> bool:
        """Whether both have one file, be it through a link to its folder."""
        own, theirs = ([os.path.realpath(pack.where) for pack in each.packs] for each in (self, other))
        if not (shared := {*own} & {*theirs}):
            return False

        def files(listing: Listing, homes: list[str]) -> Iterator[tuple[str, str]]:
            rows = np.flatnonzero(np.array([home in shared for home in homes])[listing.rows[:, 0]])
            return ((homes[listing.rows[row, 0]], listing.name(row)) for row in rows.tolist())

        return not set(files(other, theirs)).isdisjoint(files(self, own))

    def fingerprint(self) -> str:
        """Of every file's name and label, and of the content of a few. It stays the same when the set moves."""
        digest = hashlib.sha256(np.ascontiguousarray(self.rows).data)
        for pack in self.packs:
            digest.update(os.fsencode("\0".join([pack.labels if isinstance(pack.labels, str) else "", *pack.names])))
        for row in np.linspace(0, len(self) - 1, _PROBED_FILES).astype(int):
            digest.update(self.read(row))
        return digest.hexdigest()[:12]

    @functools.cached_property
    def checksum(self) -> str:
        """Of every file's size, and of the content of all files, or in a large set of evenly spaced ones."""
        digest = hashlib.sha256(self._marks.data)
        for row in range(0, len(self), self._stride):
            digest.update(self.read(row))
        return digest.hexdigest()[:12]

    @functools.cached_property
    def _marks(self) -> np.ndarray:
        marks = list(in_order(lambda pack: pack.marks(), self.packs, width=_SIZES_ASKED_AT_ONCE))
        table = np.concatenate([np.pad(own, ((0, 0), (0, 2 - own.shape[1]))) for own in marks], dtype="<i8")
        starts = np.cumsum([0, *map(len, marks)])
        return table[starts[self.rows[:, 0]] + self.rows[:, 1]]

    @property
    def _stride(self) -> int:
        return math.ceil(max(len(self) / _MOST_FILES_READ, self._marks[:, 0].sum() / _MOST_BYTES_READ))

    def held_out(self, fraction: float, seed: int) -> np.ndarray:
        """A mask of that share of each class, chosen by the files' names."""
        names = [self.name(row).rpartition("/")[2] for row in range(len(self))]
        return held_out(names, self.labels, fraction, seed, "image")
