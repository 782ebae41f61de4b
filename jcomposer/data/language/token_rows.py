"""Examples that are tokenised into memory, one to a row."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...core.fingerprint import fingerprint
from ...core.task.batch import Batch
from ...core.task.losses import IGNORE_INDEX
from ..conventions import Conventions
from ..pipeline.source import Extreme, IndexedSource
from .tokenizer import Tokenizer

__all__ = ["Ragged", "TokenRows", "encode_texts"]

_ENCODED_AT_ONCE = 4096
_MULTIPLE = 8  # of a padded length, which matrix units like
_MASKS = {"input_ids": "attention_mask", "positive_ids": "positive_mask", "rejected_ids": "rejected_mask"}


class Ragged(NamedTuple):
    """Rows end to end, and where each starts. Padded to 256, MNLI would take over a gigabyte."""

    values: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Collection[int]], dtype: Any = np.int32) -> "Ragged":
        return cls(np.fromiter(itertools.chain.from_iterable(rows), dtype), np.cumsum([0, *map(len, rows)]))

    @classmethod
    def joined(cls, parts: Sequence["Ragged"]) -> "Ragged":
        lengths = np.concatenate([[0], *(np.diff(part.starts) for part in parts)])
        return cls(np.concatenate([part.values for part in parts]), np.cumsum(lengths))

    def lengths(self, rows: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        return self.starts[1:][rows] - self.starts[:-1][rows]

    def padded(self, rows: np.ndarray, length: int, fill: int) -> tuple[np.ndarray, np.ndarray]:
        """With a mask of what is no padding."""
        mask = np.arange(length) < self.lengths(rows)[:, None]
        values = np.full(mask.shape, fill, np.int32)
        values[mask] = self.values[(self.starts[rows, None] + np.arange(length))[mask]]
        return values, mask.astype(np.int32)


def encode_texts(tokenizer: Tokenizer, columns: Sequence[Sequence[str]], max_length: int) -> tuple[Ragged, Ragged]:
    """The ids and the type ids of one column of texts, or of two as pairs."""
    ids, types = [], []
    for start in range(0, len(columns[0]), _ENCODED_AT_ONCE):
        first, *second = (column[start : start + _ENCODED_AT_ONCE] for column in columns)
        rows, kinds = tokenizer.encode_pairs(first, second[0] if second else None, max_length)
        ids.append(Ragged.of(rows))
        types.append(Ragged.of(kinds, np.int8))
    return Ragged.joined(ids), Ragged.joined(types)


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenRows(IndexedSource):
    """Each `Ragged` entry of `data` is padded to its own longest row, and ids get their mask.

    Attributes:
        places: What errors call each row.
        classes: Numbers by name, where the labels are classes.
    """

    data: Mapping[str, Any]
    tokenizer: Tokenizer
    max_length: int
    places: Sequence[str]
    classes: Mapping[str, int] = field(default_factory=dict)

    readers: ClassVar[int] = 0

    @cached_property
    def sequences(self) -> tuple[str, ...]:
        return (*self._widths, *(_MASKS[name] for name in self._widths if name in _MASKS))

    def take(self, rows: np.ndarray, epoch: int) -> Batch:
        batch = {}
        for name, column in self.data.items():
            if not isinstance(column, Ragged):
                batch[name] = column[rows]
                continue
            fill = IGNORE_INDEX if name.endswith("labels") else self.tokenizer.pad_id or 0 if name in _MASKS else 0
            batch[name], mask = column.padded(rows, self._widths[name], fill)
            batch |= {_MASKS[name]: mask} if name in _MASKS else {}
        return batch

    def count_tokens(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        return self.data["input_ids"].lengths(rows)

    def row_lengths(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        return np.max([self.data[name].lengths(rows) for name in self._widths], axis=0)

    def labels(self) -> np.ndarray | None:
        labels = self._labels
        return labels.values if isinstance(labels, Ragged) else labels

    def extremes(self) -> Sequence[Extreme]:
        if (labels := self._labels) is None:
            return ()
        if isinstance(labels, Ragged):
            row = int(np.searchsorted(labels.starts, labels.values.argmax(), side="right")) - 1
        else:
            row = int(labels.argmax()) // labels[0].size
        return [Extreme(self.take(np.array([row]), epoch=0), lambda: self.places[row])]

    def fingerprint(self) -> str:
        return f"{self.size} examples, {fingerprint(self.data)}"

    def conventions(self, *, training: bool) -> Conventions:
        return {"tokenizer": self.tokenizer.signature} | ({"classes": self.classes} if self.classes else {})

    @cached_property
    def _widths(self) -> dict[str, int]:
        longest = {name: int(x.lengths().max()) for name, x in self.data.items() if isinstance(x, Ragged)}
        return {name: min(max(n + -n % _MULTIPLE, _MULTIPLE), self.max_length) for name, n in longest.items()}

    @property
    def _labels(self) -> Any:
        return self.data.get("labels", self.data.get("label"))
