"""The types of MDS columns, and how the bytes of a cell become its value."""

import functools
import io
import itertools
import json
import struct
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from PIL import Image

from ..vision.decoding import Picture

__all__ = ["IMAGES", "UNDECODABLE", "Cell", "array_layout", "as_image_file", "decoder", "stack_arrays"]

Cell = memoryview

IMAGES = ("jpeg", "png", "pil")
UNDECODABLE = (ValueError, LookupError, TypeError, ArithmeticError, RecursionError, struct.error)

# By the byte that stands for each in an `ndarray`: its bits, plus 1 if it is signed, or 2 if it is a float.
_DTYPES = {
    bits + offset: f"{kind}{bits}"
    for offset, kind in enumerate(("uint", "int", "float"))
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


@functools.cache
def decoder(encoding: str) -> Callable[[Cell], Any] | None:
    """None for pickles, and for types that are not known."""
    return functools.partial(_array, encoding) if _is_array(encoding) else _DECODERS.get(encoding)


def array_layout(encoding: str, cell: Cell) -> tuple[int, np.dtype, tuple[int, ...]]:
    """Where the numbers of a scalar or an array start, their type and their shape."""
    kind, *fixed = encoding.split(":")
    if kind != "ndarray":
        return 0, np.dtype("int64" if kind == "int" else kind), ()
    start, dtype = (0, np.dtype(fixed[0])) if fixed else (1, np.dtype(_DTYPES[cell[0]]))
    if fixed[1:]:
        return start, dtype, tuple(map(int, fixed[1].split(",")))
    axes, width = divmod(cell[start], 4)
    sizes = f"<{axes}{'BHIQ'[width]}"
    return start + 1 + struct.calcsize(sizes), dtype, struct.unpack_from(sizes, cell, start + 1)


def stack_arrays(encoding: str, cells: Sequence[Cell]) -> np.ndarray | None:
    """All at once, if they are scalars, or arrays of one type and shape."""
    if not (cells and _is_array(encoding)) or len(set(map(len, cells))) > 1:
        return None
    start, dtype, shape = array_layout(encoding, cells[0])
    if start:
        head = cells[0][:start]
        if any(cell[:start] != head for cell in cells):
            return None
        cells = [cell[start:] for cell in cells]
    return np.frombuffer(bytearray().join(cells), dtype).reshape(len(cells), *shape)


def as_image_file(encoding: str, cell: Cell) -> bytes:
    """`pil` holds bare pixels, which TIFF takes in any mode and without compressing them."""
    if encoding != "pil":
        return bytes(cell)
    _pixels(cell).save(file := io.BytesIO(), "TIFF")
    return file.getvalue()


def _is_array(encoding: str) -> bool:
    kind, *fixed = encoding.split(":")
    return all(name in _DTYPES.values() for name in fixed[:1]) and kind in ("ndarray", "int", *_DTYPES.values())


def _array(encoding: str, cell: Cell) -> Any:
    start, dtype, shape = array_layout(encoding, cell)
    return np.frombuffer(cell, dtype, offset=start).reshape(shape).copy()[()]


def _text(cell: Cell) -> str:
    return str(cell, "utf-8")


def _pixels(cell: Cell) -> Image.Image:
    width, height, length = struct.unpack_from("<3I", cell)
    if width * height > 8 * len(cell):  # Pillow would make room for them first
        raise ValueError("too few pixels")
    return Image.frombytes(_text(cell[12 : 12 + length]), (width, height), cell[12 + length :])


def _image(cell: Cell) -> Image.Image:
    return Picture(bytes(cell), "the image").decode()


def _images(decode: Callable[[Cell], Image.Image], start: int, cell: Cell) -> list[Image.Image]:
    (count,) = struct.unpack_from("<I", cell, start)
    edges = itertools.accumulate(struct.unpack_from(f"<{count}I", cell, start + 4), initial=start + 4 + 4 * count)
    return [decode(cell[left:right]) for left, right in itertools.pairwise(edges)]


_DECODERS: dict[str, Callable[[Cell], Any]] = {
    "bytes": bytes,
    "str": _text,
    "json": lambda cell: json.loads(_text(cell)),
    "str_int": lambda cell: int(_text(cell)),
    "str_float": lambda cell: float(_text(cell)),
    "str_decimal": lambda cell: Decimal(_text(cell)),
    "pil": _pixels,
    **dict.fromkeys(("jpeg", "png"), _image),
    "list[pil]": functools.partial(_images, _pixels, 4),
    **dict.fromkeys(("list[jpeg]", "list[png]"), functools.partial(_images, _image, 4)),
    **dict.fromkeys(("jpeg_array", "jpegarray"), functools.partial(_images, _image, 0)),
}
