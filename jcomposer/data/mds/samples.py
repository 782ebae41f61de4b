"""The samples of many shards, which are opened when they are needed, or shortly before."""

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from ...core.task.batch import Batch
from ...storage.threads import start
from ...utils.errors import JComposerError, printable, suggest
from ..io.bounded_cache import BoundedCache
from ..vision.decoding import DamagedImageError
from .encodings import UNDECODABLE, Cell, decoder, stack_arrays
from .index import Shard
from .order import SHUFFLED_SHARDS
from .shards import OpenShard, open_shard

__all__ = ["Samples", "fetching_ahead"]

_FETCHED_AT_ONCE = 4
_PROBED_BYTES = 2**20


class Samples(Sequence[dict[str, Any]]):
    """Each is a dict of values by column. Any thread may read them.

    Attributes:
        edges: The row at which each shard starts, and then the number of rows.
        width: How many shards are in use at a time.
    """

    def __init__(
        self, shards: Sequence[Shard], cache: BoundedCache | None, width: int = SHUFFLED_SHARDS, in_place: bool = True
    ) -> None:
        self.shards, self.columns, self.width = shards, shards[0].columns, width
        if other := next((shard for shard in shards if [*shard.columns.items()] != [*self.columns.items()]), None):
            raise JComposerError(printable(f"{other.file} has other columns than {shards[0].file}. Read them apart."))
        self.edges = np.cumsum([0, *(shard.samples for shard in shards)])
        self._open = functools.partial(open_shard, cache=cache, in_place=in_place)
        self._held: collections.OrderedDict[int, Future[OpenShard]] = collections.OrderedDict()
        self._lock, self._turns = threading.Lock(), threading.Semaphore(_FETCHED_AT_ONCE)

    def __len__(self) -> int:
        return int(self.edges[-1])

    def __getitem__(self, row: Any) -> Any:
        rows = np.array([range(len(self))[row]])
        return {name: self.values(name, rows)[0] for name in self.columns}

    @functools.cached_property
    def digest(self) -> str:
        """Of the index, with any hashes in it, and of the first samples. It stays the same when the set moves."""
        listed = [(shard.samples, shard.size, shard.hashes) for shard in self.shards]
        digest = hashlib.sha256(json.dumps(listed, sort_keys=True).encode())
        digest.update(self._hold(0).result().content[self.shards[0].start :][:_PROBED_BYTES])
        return digest.hexdigest()

    @property
    def is_hashed(self) -> bool:
        return all(shard.hashes for shard in self.shards)

    def encoding(self, name: str) -> str:
        """Of a column that can be read."""
        where = self.shards[0].file.parent
        if name not in self.columns:
            raise JComposerError(printable(f"{where} has no column {name!r}. {suggest(name, self.columns)[:200]}"))
        if decoder(encoding := self.columns[name].encoding) is None:
            kind = (
                "holds pickles, which could run any code" if encoding == "pkl" else f"has the unknown type {encoding}"
            )
            fix = "Name the columns to read in the setting columns, or write it as another type."
            raise JComposerError(printable(f"The column {name!r} of {where} {kind}. {fix}"))
        return encoding

    def place(self, row: int) -> str:
        """Where errors say that it is."""
        number = int(self._shards_of(row))
        return f"{self._hold(number).result().name}, sample {row - self.edges[number]}"

    def fetch(self, rows: np.ndarray) -> None:
        """Starts to open their shards. A failure is raised only where one is read."""
        for number in np.unique(self._shards_of(rows))[: self.width].tolist():
            self._hold(number)

    def cells(self, names: Iterable[str], rows: np.ndarray) -> list[list[Cell]]:
        """For each of these columns, the bytes of each row."""
        columns = list(map([*self.columns].index, names))
        numbers = self._shards_of(rows)
        shards = {number: self._hold(number) for number in np.unique(numbers).tolist()}
        edges, contents = np.empty((len(self.columns) + 1, len(rows)), np.int64), {}
        for number, future in shards.items():
            shard, own = future.result(), numbers == number
            edges[:, own], contents[number] = shard.edges[:, rows[own] - self.edges[number]], shard.content
        homes = [contents[number] for number in numbers.tolist()]
        return [
            [home[left:right] for home, left, right in zip(homes, *edges[column : column + 2].tolist(), strict=True)]
            for column in columns
        ]

    def values(self, name: str, rows: np.ndarray, decode: Callable[[Cell], Any] | None = None) -> list[Any]:
        """By default, as the column's type says."""
        decode, values = decode or decoder(self.encoding(name)) or bytes, list[Any]()
        cells = self.cells([name], rows)[0]
        with self.decoding(name, lambda: int(rows[len(values)])):
            for cell in cells:
                values.append(decode(cell))
        return values

    def column(self, name: str) -> list[Any]:
        """All of its values, which should be small."""
        values: list[Any] = []
        for number, rows in enumerate(itertools.starmap(np.arange, itertools.pairwise(self.edges))):
            self.fetch(self.edges[number:-1])
            stacked = stack_arrays(self.encoding(name), self.cells([name], rows)[0])
            values += self.values(name, rows) if stacked is None else stacked.tolist()
        return values

    @contextlib.contextmanager
    def decoding(self, name: str, row: Callable[[], int]) -> Iterator[None]:
        try:
            yield
        except (*UNDECODABLE, DamagedImageError):
            problem = f"{self.place(row())}: the column {name!r} is no valid {self.columns[name].encoding}."
            raise JComposerError(printable(f"{problem} Copy or write the shard again.")) from None

    def _shards_of(self, rows: Any) -> np.ndarray:
        return self.edges.searchsorted(rows, "right") - 1

    def _hold(self, number: int) -> Future[OpenShard]:
        def work() -> OpenShard:
            with self._turns:
                return self._open(self.shards[number])

        with self._lock:
            future = self._held.pop(number, None)
            if future is None or (future.done() and future.exception()):  # the store may be back by now
                future = start(work)
            self._held[number] = future
            if len(self._held) > 3 * self.width:  # the last window's, this one's and the next one's
                self._held.popitem(last=False)
        return future


def fetching_ahead(
    batches: Iterator[Batch], groups: Sequence[np.ndarray], fetch: Callable[[np.ndarray], None], rows: float, width: int
) -> Iterator[Batch]:
    """`batches`, while the `groups` up to `width` shards of so many `rows` ahead are fetched. The first goes first."""
    shard = rows / len(groups[0])  # in batches
    stride, reach = max(int(shard / 2), 1), max(int(width * shard), 1)
    ahead = stride
    for index, batch in enumerate(batches):
        yield batch
        for _ in range(2):  # which catches up, and yet fetches little for a run of a few steps
            if ahead <= min(index + reach, len(groups) - 1):
                fetch(groups[ahead])
                ahead += stride
