"""A tensor that stays in its file until it is asked for."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from .spans import CHUNK, Span, damaged, refusal

__all__ = ["DTYPES", "Tensor", "allocate", "counts", "stored_tensor"]

_IN_NUMPY = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
_IN_ML_DTYPES = "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"

# PyTorch and NumPy call each of these by the same name.
DTYPES: dict[str, np.dtype] = {name: np.dtype(name) for name in _IN_NUMPY.split()} | {
    name: np.dtype(getattr(ml_dtypes, name)) for name in _IN_ML_DTYPES.split()
}


@dataclass(frozen=True, eq=False)
class Tensor:
    """`np.asarray` reads it, anew each time, in about the memory of the result.

    Attributes:
        storage_key: Equal for the names of one tied tensor, and different for other views of the same storage.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    storage_key: Hashable = field(repr=False)
    _load: Callable[[], np.ndarray] = field(repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._load(), dtype)


def counts(values: Iterable[Any]) -> tuple[int, ...]:
    """Sizes, strides or offsets from a file, which are checked before any arithmetic trusts them."""
    found = tuple(values)
    if len(found) > 64 or not all(type(value) is int and 0 <= value < 2**63 for value in found):
        raise ValueError("not a list of counts")
    return found


def allocate(shape: tuple[int, ...], dtype: np.dtype, name: object) -> np.ndarray:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        raise refusal(name, f"holds a tensor of shape {shape}, which does not fit in memory.") from None


def stored_tensor(
    storage: Span, dtype: np.dtype, shape: Iterable[int], strides: Iterable[int] | None = None, offset: int = 0
) -> Tensor:
    """A view of `storage`. Strides and the offset count elements, and the default is row-major."""
    sizes, (offset,) = counts(shape), counts([offset])
    dense = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    steps = dense if strides is None else counts(strides)
    # The stride of an axis of one element means nothing.
    steps = tuple(step if size > 1 else usual for size, step, usual in zip(sizes, steps, dense, strict=True))
    if all(sizes) and (offset + _extent(sizes, steps)) * dtype.itemsize > storage.size:
        raise damaged(storage.name, f"a tensor of shape {sizes} reaches past its data")

    def load() -> np.ndarray:
        array = allocate(sizes, dtype, storage.name)
        if array.size and steps == dense:
            storage.read_into(array.reshape(-1).view(np.uint8), offset * dtype.itemsize)
        elif array.size:
            _gather(storage, array, steps, offset)
        return array

    return Tensor(sizes, dtype, (storage, dtype, sizes, steps, offset), load)


def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The number of elements from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _gather(storage: Span, out: np.ndarray, strides: tuple[int, ...], offset: int) -> None:
    """Fills `out` by halves, until a half lies within a small stretch of the file."""
    if (extent := _extent(out.shape, strides) * out.itemsize) <= CHUNK:
        storage.read_into(buffer := np.empty(extent, np.uint8), offset * out.itemsize)
        out[...] = np.ndarray(out.shape, out.dtype, buffer, strides=[stride * out.itemsize for stride in strides])
        return
    axis = max((axis for axis in range(out.ndim) if out.shape[axis] > 1), key=strides.__getitem__)
    middle = out.shape[axis] // 2
    first, second = np.split(out, [middle], axis)
    _gather(storage, first, strides, offset)
    _gather(storage, second, strides, offset + middle * strides[axis])
