"""Which columns go into a batch, under which names, and as what arrays."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from ...utils.errors import JComposerError, printable, warn
from ..vision.decoding import is_image
from .encodings import IMAGES, stack_arrays
from .samples import Samples

__all__ = ["Fields", "choose_fields"]

_FIRST = np.zeros(1, np.int64)


class Fields:
    """The entries of a batch.

    Attributes:
        image: The column whose pictures are cropped.
        text: The column that is tokenised.
        arrays: The other columns, each by its name in the batch.
        classes: The numbers that stand for the names in a column of labels.
    """

    def __init__(self, samples: Samples, columns: Mapping[str, str], classes: Mapping[str, int] | None = None) -> None:
        self.samples, self.columns, self.classes = samples, columns, classes or {}
        self.image = _cropped(samples, columns)
        self.text = columns["text"] if "text" in columns and samples.encoding(columns["text"]) == "str" else None
        self.arrays = {key: name for key, name in columns.items() if name not in (self.image, self.text)}
        self._firsts: dict[str, np.ndarray] = {}

    def take(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The `arrays`, each with the type and the shape of the set's first sample."""
        batch, columns = {}, self.samples.cells(self.arrays.values(), rows)
        for (key, name), cells in zip(self.arrays.items(), columns, strict=True):
            if name not in self._firsts:
                self._firsts[name] = self._each(name, _FIRST)[0]
            first, array = self._firsts[name], None
            with contextlib.suppress(ValueError, LookupError):  # one at a time, the faulty one is named
                array = stack_arrays(self.samples.encoding(name), cells)
            if array is None or (array.dtype, array.shape[1:]) != (first.dtype, first.shape):
                array = np.array(self._each(name, rows, like=first), first.dtype).reshape(len(rows), *first.shape)
            batch[key] = array
        return batch

    def _each(self, name: str, rows: np.ndarray, like: np.ndarray | None = None) -> list[np.ndarray]:
        arrays = []
        for row, value in zip(rows.tolist(), self.samples.values(name, rows), strict=True):
            array = _as_array(self.classes.get(value, value) if isinstance(value, str) else value)
            if array is None:
                fix = "Give its number in class_index." if isinstance(value, str) else "Leave it out of columns."
                problem = f"holds {value!r:.40}, which is not a number. {fix}"
            elif like is not None and (array.shape != like.shape or not np.can_cast(array.dtype, like.dtype)):
                problem = f"holds {array.dtype}{[*array.shape]}, but in the first sample {like.dtype}{[*like.shape]}."
                problem += " Write all in one type and shape."
            else:
                arrays.append(array)
                continue
            raise JComposerError(printable(f"{self.samples.place(row)}: the column {name!r} {problem}"))
        return arrays


def choose_fields(samples: Samples, given: Mapping[str, str] | Sequence[str] | None, labels: Sequence[str]) -> Fields:
    """Unless the columns are `given`: those with numbers or pictures, a `text`, and any with the name of `labels`."""
    if given:
        return Fields(samples, given if isinstance(given, Mapping) else {name: name for name in given})

    def is_usable(name: str) -> bool:
        if (encoding := samples.encoding(name)) in ("str", "bytes"):
            return name in ("text", *labels) if encoding == "str" else _holds_pictures(samples, name)
        return _as_array(samples.values(name, _FIRST)[0]) is not None

    usable, where = list(filter(is_usable, samples.columns)), samples.shards[0].file.parent
    fix = "Name those to read, as in columns: {text: body, label: stars}."
    if not usable:
        problem = f"{where} has no column of numbers or pictures, and none called text: {[*samples.columns]!s:.120}."
        raise JComposerError(printable(f"{problem} {fix} For tokens or chats, use the data set lm."))
    if others := [name for name in samples.columns if name not in usable]:
        warn(printable(f"The columns {others!s:.120} of {where} hold no numbers, and are left out. {fix}"))
    return Fields(samples, {name: name for name in usable})


def _cropped(samples: Samples, columns: Mapping[str, str]) -> str | None:
    """Of several, such as a picture and its mask, none: a crop of one would part them."""
    pictures = [name for name in columns.values() if _holds_pictures(samples, name)]
    return pictures[0] if len(pictures) == 1 else None


def _holds_pictures(samples: Samples, name: str) -> bool:
    encoding = samples.encoding(name)
    return is_image(io.BytesIO(samples.values(name, _FIRST)[0])) if encoding == "bytes" else encoding in IMAGES


def _as_array(value: Any) -> np.ndarray | None:
    """None unless it is numbers in the shape of an array."""
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    with contextlib.suppress(ValueError):
        array = np.asarray(float(value) if isinstance(value, Decimal) else value)
        return array if array.dtype.kind in "biuf" else None
    return None
