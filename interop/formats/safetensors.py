"""Safetensors: the length of a JSON header, the header, and then the arrays with no gap between them."""

import json
import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from jcomposer.storage.disk import replacing
from jcomposer.utils.errors import JComposerError

from .spans import CHUNK, Span, damaged, parsing, refusal
from .tensor import DTYPES, Tensor, counts, stored_tensor

__all__ = ["is_safetensors", "read_metadata", "read_safetensors", "write_safetensors"]

_METADATA = "__metadata__"
_MAX_HEADER = 100_000_000  # the format's own limit, in bytes
_ENTRY_ROOM = 256  # bytes that hold any array's type, shape and offsets
_ALIGNMENT = 8
_NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _NAMES.items()}


def is_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def read_safetensors(file: Span) -> dict[str, Tensor]:
    length = int.from_bytes(file.read(0, 8), "little")
    if length > _MAX_HEADER:
        raise damaged(file.name)
    data = file.part(8 + length, file.size - 8 - length)
    with parsing(file.name):
        header = json.loads(file.read(8, length))
        header.pop(_METADATA, None)
        ranges = sorted(counts(entry["data_offsets"]) for entry in header.values())
        if [0, *(end for _, end in ranges)] != [*(start for start, _ in ranges), data.size]:
            raise damaged(file.name)
        return {name: _tensor(data, name, entry) for name, entry in header.items()}


def read_metadata(path: Path) -> dict[str, str]:
    """Empty for a file of another format."""
    with path.open("rb") as file, parsing(path):
        length = int.from_bytes((start := file.read(9))[:8], "little")
        if not is_safetensors(start) or length > _MAX_HEADER:
            return {}
        return dict(json.loads(start[8:] + file.read(length - 1)).get(_METADATA) or {})


def _tensor(data: Span, name: str, entry: dict[str, Any]) -> Tensor:
    if entry["dtype"] not in _NAMES:
        raise refusal(data.name, f"holds {name[:200]} as {entry['dtype'][:20]}, which NumPy lacks. Save it as floats.")
    dtype, shape, (start, end) = DTYPES[_NAMES[entry["dtype"]]], counts(entry["shape"]), entry["data_offsets"]
    if math.prod(shape) * dtype.itemsize != end - start:
        raise damaged(data.name, f"the data of {name} does not fit its shape")
    return stored_tensor(data.part(start, end - start), dtype, shape)


def write_safetensors(
    path: Path, names: Sequence[str], arrays: Iterable[np.ndarray], metadata: Mapping[str, str]
) -> None:
    """Writes each array before it asks for the next. The file appears whole or not at all."""
    if len({*names, _METADATA}) <= len(names):
        raise JComposerError(f"Cannot write {path}: each array needs a name of its own, other than {_METADATA}.")
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise JComposerError(f"Cannot write {path}: its metadata may hold only strings.")
    header = {_METADATA: dict(metadata)} if metadata else {}
    room = len(_encode(header | {name: {} for name in names})) + _ENTRY_ROOM * len(names)
    room += -room % _ALIGNMENT
    try:
        with replacing(path) as file, tempfile.TemporaryFile(dir=path.parent) as aside:
            file.seek(8 + room)
            entries = _write_arrays(file, aside, names, arrays)
            file.seek(0)
            file.write(room.to_bytes(8, "little") + _encode(header | entries).ljust(room))
    except OSError as error:
        raise JComposerError(f"Cannot write {path}: {error.strerror or error}.") from error


def _encode(header: Mapping[str, Any]) -> bytes:
    return json.dumps(header, separators=(",", ":")).encode()


def _write_arrays(
    file: IO[bytes], aside: IO[bytes], names: Sequence[str], arrays: Iterable[np.ndarray]
) -> dict[str, Any]:
    """Padding is forbidden, so arrays that would misalign the next wait `aside`, and come last, widest first."""
    origin, remaining = file.tell(), iter(arrays)
    entries: dict[str, Any] = {}
    waiting = []
    for name in names:  # not `zip`, which would hold one array while the next is made
        if (array := next(remaining, None)) is None:
            raise ValueError(f"No array came for {name}.")
        array = np.asarray(array)
        if array.dtype.name not in _CODES:
            raise JComposerError(f"{name} is of type {array.dtype}, which safetensors lacks. Choose another dtype.")
        start, size = file.tell() - origin, array.nbytes
        entries[name] = {"dtype": _CODES[array.dtype.name], "shape": array.shape, "data_offsets": [start, start + size]}
        if size % _ALIGNMENT:
            waiting.append((array.itemsize, name, aside.tell(), size))
        _write_array(aside if size % _ALIGNMENT else file, array)
        del array
    if next(remaining, None) is not None:
        raise ValueError("There are more arrays than names.")
    for _, name, position, size in sorted(waiting, reverse=True):
        start = file.tell() - origin
        entries[name]["data_offsets"] = [start, start + size]
        aside.seek(position)
        file.writelines(aside.read(min(CHUNK, size - done)) for done in range(0, size, CHUNK))
    return entries


def _write_array(file: IO[bytes], array: np.ndarray) -> None:
    """In pieces, so that a transposed array is never copied whole."""
    if array.nbytes <= CHUNK:
        file.write(np.ascontiguousarray(array, DTYPES[array.dtype.name]).tobytes())
    else:
        for half in np.array_split(array, 2, next(axis for axis, size in enumerate(array.shape) if size > 1)):
            _write_array(file, half)
