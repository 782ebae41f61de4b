"""Token ids in `.npy` and `.bin` files, which are mapped into memory."""

import functools
import hashlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...utils.errors import JComposerError, require
from ..io.files import REPLACE_IT, reading
from ..io.rows import Record
from ..io.text import TextFile
from .stored import Stored, TokenType, guess_type

__all__ = ["TokenFiles", "is_token_file"]

_PIECE = 2**16  # bytes
_MOST_HASHED = 2**26  # of larger files, evenly spaced pieces stand for the rest
_PROBES, _PROBED_BYTES = 16, 2**12
_MOST_MAPS = 128  # each holds a file open
_LLM_C = {20240520: "<u2", 20240801: "<u4"}  # by the first number of its header of 256


class _Layout(NamedTuple):
    file: TextFile
    dtype: np.dtype
    offset: int
    size: int
    width: int = 0
    is_guessed: bool = False


class TokenFiles(Stored):
    def __init__(self, files: Sequence[TextFile], dtype: TokenType | None) -> None:
        self._layouts = [(_npy if _is_npy(file.name) else _bin)(file, dtype) for file in files]
        if empty := next((each.file.name for each in self._layouts if not each.size), None):
            raise JComposerError(f"{empty} holds no tokens. Put some in it, or leave it out.")
        self._edges = np.cumsum([0, *(each.size for each in self._layouts)])
        self._ids = functools.lru_cache(_MOST_MAPS)(self._map)
        self.names = [file.name for file in files]
        self.name = f"{files[0].name} and {len(files) - 1} more" if files[1:] else files[0].name
        self.origins = {str(file.path.resolve()): file.name for file in files}
        self.size = int(self._edges[-1])
        self.width = widths.pop() if len(widths := {each.width for each in self._layouts}) == 1 else 0
        self.guessed = next((each.dtype.name for each in self._layouts if each.is_guessed), None)

    @functools.cached_property
    def digest(self) -> str:  # type: ignore[override]
        """Of the ids and not their bytes, so that the files may be converted."""
        digest, count = hashlib.sha256(str(self.size).encode()), _PIECE // 4
        for start in range(0, self.size, count * math.ceil(4 * self.size / _MOST_HASHED)):
            digest.update(self._read(np.array([start]), min(count, self.size - start)).astype("<i4").data)
        return digest.hexdigest()

    def content(self) -> list[Any]:
        """What changes whenever a file does."""
        statuses = [(each, each.file.path.stat()) for each in self._layouts]
        return [(str(each.file.path), each.dtype.name, at.st_size, at.st_mtime_ns) for each, at in statuses]

    def stored(self, columns: Mapping[str, str] | None) -> Stored:
        require(not columns, "columns", f"is for tables, but {self.name} holds bare ids.")
        return self

    def records(self, advance: Callable[[int], None], columns: Mapping[str, str] | None) -> Iterator[Record]:
        for number, layout in enumerate(self._layouts):
            ids, width = self._ids(number), layout.width or _PIECE
            for start in range(0, len(ids), width):
                yield f"{layout.file.name}, row {start // width}", {"input_ids": ids[start : start + width]}
                advance(width)

    def _read(self, starts: np.ndarray, length: int) -> np.ndarray:
        pieces = [np.empty(0, np.uint8)]
        for start, number in zip(starts.tolist(), self._files_of(starts).tolist(), strict=True):
            start, missing = start - self._edges[number], length
            while missing:
                pieces.append(piece := self._ids(number)[start : start + missing])
                start, number, missing = 0, number + 1, missing - len(piece)
        return np.concatenate(pieces)

    def _place(self, token: int) -> str:
        number = self._files_of(token)
        return f"{self.names[number]}, token {token - self._edges[number]:,}"

    def _files_of(self, tokens: Any) -> Any:
        return self._edges.searchsorted(tokens, "right") - 1

    def _map(self, number: int) -> np.ndarray:
        file, dtype, offset, size, *_ = self._layouts[number]
        with reading(file.name):
            return np.asarray(np.memmap(file.path, dtype, "r", offset, size))


def is_token_file(name: str) -> bool:
    return bool(re.search(r"(?i)\.(npy|bin)$", name))


def _is_npy(name: str) -> bool:
    return name.lower().endswith(".npy")


def _npy(file: TextFile, dtype: TokenType | None) -> _Layout:
    """OLMo's are bare ids, despite their name. With a `dtype` they are read as a `.bin` is."""
    with reading(file.name), file.path.open("rb") as stream:
        if dtype and stream.read(6) != np.lib.format.MAGIC_PREFIX:
            return _bin(file, dtype)
        try:
            array = np.lib.format.open_memmap(file.path, "r")
        except (ValueError, OverflowError):
            fix = f"{REPLACE_IT} If it holds bare ids, set token_dtype."
            raise JComposerError(f"{file.name} is not a complete .npy array of numbers. {fix}") from None
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
        problem = f"{file.name} holds {array.dtype}{[*array.shape]}{'' if array.flags.c_contiguous else ' by column'}."
        raise JComposerError(f"{problem} Save whole numbers in C order, as one sequence or as rows.")
    return _Layout(file, array.dtype, array.offset, array.size, array.shape[1] if array.ndim == 2 else 0)


def _bin(file: TextFile, dtype: TokenType | None) -> _Layout:
    with reading(file.name), file.path.open("rb") as stream:
        total, pieces = file.path.stat().st_size, []
        for start in np.linspace(0, max(total - _PROBED_BYTES, 0) // 8, _PROBES, dtype=np.int64).tolist():
            stream.seek(8 * start)
            pieces.append(stream.read(_PROBED_BYTES))
    if pieces[0].startswith(np.lib.format.MAGIC_PREFIX):
        return _npy(file, None)
    magic, _, count = np.frombuffer(pieces[0][:12].ljust(12), "<u4").tolist()
    if magic in _LLM_C:
        layout = _Layout(file, np.dtype(_LLM_C[magic]), 1024, count)
    else:
        kind = np.dtype(dtype or guess_type(pieces))
        layout = _Layout(file, kind, 0, total // kind.itemsize, is_guessed=not dtype)
    if layout.offset + layout.size * layout.dtype.itemsize != total:
        problem = f"{file.name} is cut short, or does not hold ids of the type {layout.dtype.name}."
        raise JComposerError(f"{problem} Copy it again, or set token_dtype.")
    return layout
