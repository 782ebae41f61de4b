"""The user's own rows of varying length, padded to a few lengths so that few programs are compiled.

Rows of unequal length are stacked as masked arrays. What fills them depends on the model, which is known only later.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ...core.task.batch import Batch
from .buckets import Buckets

__all__ = [
    "Lengths",
    "Padding",
    "is_ragged",
    "planned_lengths",
    "probe_for",
    "rounded_up",
    "stacked",
    "varying_axes",
    "widened",
]

_PROBED_ROWS = 4

Axes = Sequence[Sequence[int]]  # those that share one length, each as an array's place in the batch and an axis of it
Lengths = Sequence[int]  # one for each `Axes`


@dataclass(frozen=True)
class Padding:
    """How batches are padded. The default leaves them as they are.

    Attributes:
        planned: Rising lengths, of which a batch takes the first that hold it.
        fills: The value that pads each array.
        adds_mask: Whether to add the `attention_mask` that the rows lack.
        beyond: The lengths for a batch that the planned ones do not hold.
    """

    axes: Sequence[Axes] = ()
    planned: Sequence[Lengths] = ()
    fills: Sequence[Any] = ()
    left: bool = False
    adds_mask: bool = False
    beyond: Callable[[Lengths], Lengths] = tuple

    def lengths_of(self, batch: Batch) -> list[int]:
        arrays = jax.tree.leaves(batch)
        return [max(arrays[place].shape[axis] for place, axis in own) for own in self.axes]

    def holding(self, lengths: Lengths) -> Lengths:
        fitting = (each for each in self.planned if all(np.less_equal(lengths, each)))
        return next(fitting, None) or self.beyond(tuple(lengths))

    def pad(self, batch: Batch, lengths: Lengths = ()) -> Batch:
        """To these lengths, or else only to its longest row. What varies against the plan stays masked."""
        if not self.fills or (self.left and is_ragged(batch)):  # rows were stacked with their gaps on the right
            return batch
        given, tree = jax.tree.flatten(batch)
        arrays, shapes = list(given), defaultdict[int, dict[int, int]](dict)
        for own, length in zip(self.axes, lengths or self.lengths_of(batch), strict=True):
            for place, axis in own:
                shapes[place][axis] = length
        for place, sizes in shapes.items():
            shape = [max(size, sizes.get(axis, 0)) for axis, size in enumerate(given[place].shape)]
            arrays[place] = widened(given[place], shape, left=self.left)
        batch = jax.tree.unflatten(tree, [x.filled(self.fills[i]) if i in shapes else x for i, x in enumerate(arrays)])
        if self.adds_mask:
            batch["attention_mask"] = (~jax.tree.unflatten(tree, arrays)["input_ids"].mask).astype(np.int32)
        return batch


def is_ragged(batches: Any) -> bool:
    return any(map(np.ma.is_masked, jax.tree.leaves(batches)))


def stacked(*rows: Any) -> np.ndarray:
    """Sequences may differ in length. Images may not differ in size."""
    shapes = {np.shape(row) for row in rows}
    is_uneven = len(shapes) > 1 and len({shape[1:] for shape in shapes}) == 1 and {*map(len, shapes)} <= {1, 2}
    if not (is_uneven or any(map(np.ma.is_masked, rows))) or () in shapes:
        return np.stack(list(map(np.asarray, rows)))
    dtype = np.result_type(*(np.asarray(row) for row in rows if len(row)))  # an empty list would make them floats
    stack = np.ma.array(np.zeros((len(rows), *max(shapes)), dtype), mask=True)
    for index, row in enumerate(rows):
        stack[index, : len(row)] = row
    return stack


def widened(array: np.ndarray, shape: Sequence[int], *, left: bool = False) -> np.ma.MaskedArray:
    wide = np.ma.array(np.zeros(shape, array.dtype), mask=True)
    corner = (slice(new - old, new) if left else slice(old) for old, new in zip(array.shape, shape, strict=True))
    wide[tuple(corner)] = array
    return wide


def varying_axes(batches: Sequence[Batch]) -> list[Axes]:
    """Those that differ among the batches or their rows. Two that are always equally long share one length."""
    found = defaultdict(list)
    for place, arrays in enumerate(zip(*map(jax.tree.leaves, batches), strict=False)):
        for axis, sizes in list(enumerate(zip(*(x.shape for x in arrays), strict=False)))[1:]:
            if len(set(sizes)) > 1 or (axis == 1 and is_ragged(arrays)):
                found[sizes].append((place, axis))
    return list(found.values())


def planned_lengths(seen: Sequence[Lengths], longest: Lengths, most: int) -> list[Lengths]:
    """Up to `most`, for batches like those `seen`. Several lengths rise together, or else their compiles multiply."""
    columns = zip(np.transpose(seen), longest, strict=True)
    fitted = [Buckets.fitted(own, last, most, draws=1).lengths for own, last in columns]
    return [[own[min(level, len(own) - 1)] for own in fitted] for level in range(max(map(len, fitted)))]


def rounded_up(length: int, limits: Sequence[int]) -> int:
    """To one of 8, 16, 24, 32, 48, 64, 96 and so on, but past none of the `limits`."""
    step = max(8, 2 ** (length.bit_length() - 2))
    return min([step * math.ceil(length / step), *(limit for limit in limits if limit >= length)])


def probe_for(axes: Axes, batches: Sequence[Batch]) -> Batch:
    """A few short rows, to try padding on. The first has none yet, and the last has the most."""
    place, axis = axes[0]

    def own(batch: Batch) -> np.ndarray:
        return jax.tree.leaves(batch)[place]

    if ragged := [batch for batch in batches if np.ma.is_masked(own(batch))]:
        counts = np.ma.count(own(ragged[0]).reshape(len(own(ragged[0])), -1), axis=1)
        rows = [row for row in np.argsort(-counts) if counts[row] < own(ragged[0])[0].size][:_PROBED_ROWS]
        return jax.tree.map(lambda x: _trimmed(x[rows]), ragged[0])
    batch = min(batches, key=lambda batch: own(batch).shape[axis])
    arrays = jax.tree.leaves(batch)
    # Padding repeats one value.
    changes = sum((np.diff(arrays[place], axis=axis) != 0).reshape(len(own(batch)), -1).sum(1) for place, axis in axes)
    order = np.argsort(-changes)
    rows = order[np.linspace(0, len(order) - 1, min(len(order), _PROBED_ROWS)).astype(int)]
    return jax.tree.map(lambda x: x[rows], batch)


def _trimmed(array: Any) -> np.ndarray:
    return array[:, ~array.mask.all((0, *range(2, array.ndim)))] if np.ma.is_masked(array) else array
