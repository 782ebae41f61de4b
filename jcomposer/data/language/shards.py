"""Text, chats or token ids in MDS shards, such as llm-foundry writes."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...storage.threads import in_order
from ...utils.errors import JComposerError, printable
from ..io.rows import Record
from ..mds.encodings import Cell, array_layout
from ..mds.samples import Samples
from ..mds.shards import stamp
from .columns import find_columns, has_columns
from .stored import Stored, TokenType, guess_type

__all__ = ["Shards"]

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Shards:
    """A column `tokens` is read as `input_ids`.

    Attributes:
        dtype: Of ids that are stored as `bytes`.
    """

    name: str
    samples: Samples
    dtype: TokenType | None

    @property
    def names(self) -> list[str]:
        return [printable(shard.file) for shard in self.samples.shards]

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.samples.shards)

    def content(self) -> list[Any]:
        return [(*each, self.dtype) for each in in_order(stamp, self.samples.shards, width=16)]

    def records(self, advance: Callable[[int], None], columns: Mapping[str, str] | None) -> Iterator[Record]:
        samples, keys, found = self.samples, self._keys(columns), self._found(columns)
        ids = found.values() if "input_ids" in found else ()
        decoders = {name: self._decoder(found["input_ids"]) for name in ids if samples.encoding(name) == "bytes"}
        names = list(found.values() if columns else samples.columns)
        for number, shard in enumerate(samples.shards):
            first, name = samples.edges[number], samples.place(samples.edges[number]).removesuffix("0")
            for start in range(0, shard.samples, _ROWS_AT_ONCE):
                rows = first + np.arange(start, min(start + _ROWS_AT_ONCE, shard.samples))
                values = [samples.values(each, rows, decoders.get(each)) for each in names]
                for place, cells in enumerate(zip(*values, strict=True), start):
                    yield f"{name}{place}", {keys[each]: cell for each, cell in zip(names, cells, strict=True)}
                samples.fetch(samples.edges[:-1][number + 1 : number + 3])
            advance(shard.size)

    def stored(self, columns: Mapping[str, str] | None) -> Stored | None:
        """The ids as they lie, if nothing else is to be read and the index shows that all rows are of one length."""
        samples, found = self.samples, self._found(columns)
        if [*found] != ["input_ids"] or not (columns or len(samples.columns) == 1):
            return None
        name = found["input_ids"]
        cells = samples.cells([name], np.arange(samples.shards[0].samples)[:_ROWS_AT_ONCE])[0]
        cell, encoding = cells[0], samples.encoding(name)
        sample = sum(column.size or 4 + len(cell) for column in samples.columns.values())
        if len(set(map(len, cells))) > 1 or not len(cell):
            return None
        if not samples.columns[name].size and any(x.size != x.start + x.samples * sample for x in samples.shards):
            return None
        with samples.decoding(name, lambda: 0):
            ids = self._decoder(name)(cell) if encoding == "bytes" else samples.values(name, np.arange(1))[0]
        if not (isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype.kind in "iu"):
            return None
        head = 0 if encoding == "bytes" else array_layout(encoding, cell)[0]
        guessed = ids.dtype.name if encoding == "bytes" and not self.dtype else None
        return _Rows(self.name, samples, name, bytes(cell[:head]), ids, guessed)

    def _keys(self, columns: Mapping[str, str] | None) -> dict[str, str]:
        """What a record calls each column."""
        is_free = not columns and "input_ids" not in map(str.lower, self.samples.columns)
        is_ids = is_free and "tokens" in self.samples.columns and self.samples.encoding("tokens") != "str"
        if is_ids and self.samples.encoding("tokens") == "json":  # which may be words
            is_ids = not has_columns(list(self.samples.columns), None)
        return {name: "input_ids" if is_ids and name == "tokens" else name for name in self.samples.columns}

    def _found(self, columns: Mapping[str, str] | None) -> dict[str, str]:
        """The column for each use."""
        names = {key: name for name, key in self._keys(columns).items()}
        try:
            return {role: names[key] for role, key in find_columns(list(names), columns).items()}
        except JComposerError as error:
            raise JComposerError(printable(f"{self.name}: {error}")) from None

    def _decoder(self, name: str) -> Callable[[Cell], np.ndarray]:
        rows = np.arange(self.samples.shards[0].samples)[:_ROWS_AT_ONCE]
        dtype = self.dtype or guess_type(self.samples.values(name, rows, bytes))
        return functools.partial(np.frombuffer, dtype=dtype)


class _Rows(Stored):
    """Every cell must start with the same `head`, and then hold ids of the type and number of the `first`."""

    samples: Samples

    def __init__(
        self, name: str, samples: Samples, column: str, head: bytes, first: np.ndarray, guessed: str | None
    ) -> None:
        self.name, self.samples, self.guessed, self._column, self._head = name, samples, guessed, column, head
        self.width, self.size, self._dtype = len(first), len(first) * len(samples), first.dtype
        self.origins = {f"{shard.file.digest} {column}": printable(shard.file) for shard in samples.shards}
        self.digest = f"{samples.digest} {column} {first.dtype}"

    def _read(self, starts: np.ndarray, length: int) -> np.ndarray:
        width, size, head = self.width, self._dtype.itemsize, len(self._head)
        firsts = starts // width
        counts = (starts + length - 1) // width - firsts + 1
        rows = np.repeat(firsts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        offsets = np.repeat(starts, counts) - rows * width
        lefts, rights = (head + size * np.array([offsets, offsets + length]).clip(0, width)).tolist()
        cells = self.samples.cells([self._column], rows)[0]
        for row, cell in enumerate(cells):
            if len(cell) != head + size * width or cell[:head] != self._head:
                problem = f"{self.samples.place(rows[row])} differs from the first in its length or its type."
                raise JComposerError(f"{problem} Set pack: false, or write all rows alike.")
        pieces = [cell[left:right] for cell, left, right in zip(cells, lefts, rights, strict=True)]
        return np.frombuffer(b"".join(pieces), self._dtype)

    def _place(self, token: int) -> str:
        return self.samples.place(token // self.width)
