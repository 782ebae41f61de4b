"""Loads pickles of plain values and numeric arrays, without running any code that they name."""

import contextlib
import io
import pickle
import pickletools
from typing import Any, Self

import numpy as np

from ...utils.errors import JComposerError, printable
from .files import REPLACE_IT, File

__all__ = ["unpickle"]


def unpickle(file: File) -> Any:
    """The pickled value. Python 2 strings come back as bytes, and arrays as input for `np.asarray`."""
    try:
        _check_numbers(file.content)
        return _Unpickler(io.BytesIO(file.content), encoding="bytes").load()
    except _Refused as error:
        raise JComposerError(
            f"{file.path} asks for {printable(error):.80}, but only numeric arrays and plain values are safe "
            "to unpickle. Use the official files."
        ) from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise JComposerError(f"{file.path} is damaged, cut short or not a pickle. {REPLACE_IT}") from error


def _check_numbers(content: bytes) -> None:
    """`pickle` would make room for any length or index that it reads, however short the file."""
    with contextlib.suppress(UnicodeDecodeError):  # `genops` cannot pass Python 2's bytes in protocol 0
        for opcode, argument, _ in pickletools.genops(content):
            if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > len(content):
                raise pickle.UnpicklingError(opcode.name)


class _Refused(Exception):
    """The pickle wants something that is not on the list."""


# NumPy's own `__setstate__` methods trust their input, so these two classes stand in for its types.
class _Dtype:
    def __init__(self, code: Any, *flags: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biuf":
            raise _Refused(f"an array of {self.dtype.name}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *placeholders: object) -> None:
        self.values = np.empty(0)

    @classmethod
    def from_buffer(cls, buffer: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> Self:
        array = cls()
        array.__setstate__((shape, dtype, order == "F", buffer))
        return array

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, buffer = state[-4:]
        self.values = np.frombuffer(buffer, dtype.dtype).reshape(shape, order="F" if is_fortran else "C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)


_STAND_INS = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, buffer: np.frombuffer(buffer, dtype.dtype).item(),
    "numpy.core.numeric._frombuffer": _Array.from_buffer,
    # How Python 3 writes bytes in protocols 0 to 2.
    "_codecs.encode": lambda text, codec: text.encode("latin-1"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return _STAND_INS[f"{module}.{name}".replace("numpy._core.", "numpy.core.")]
        except KeyError:
            raise _Refused(f"{module}.{name}") from None
