"""Reads text files to the same text, whichever system or editor saved them, in bounded memory."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...storage.compression import decompressed
from ...utils.errors import JComposerError
from ...utils.text import decode
from .files import gunzip, reading
from .limits import MOST_COMPRESSION, check_size, check_unpacking

__all__ = ["TextFile", "decode_text", "read_text"]


class TextFile(NamedTuple):
    """A file on this machine, which errors call `name`. `advance` is told of the bytes that are read from it."""

    path: Path
    name: str
    advance: Callable[[int], None] = lambda count: None

    @contextlib.contextmanager
    def open(self) -> Iterator[Callable[[int], bytes]]:
        """Yields a function that reads it, decompressed. Its first bytes tell how, since suffixes lie."""
        done, given, is_measured = 0, 0, False

        def read(count: int) -> bytes:
            nonlocal done, given, is_measured
            data, before, done = stream.read(count), done, file.tell()
            self.advance(done - before)
            if (given := given + len(data)) > MOST_COMPRESSION * done and not is_measured:
                is_measured = self._measure()  # at once, since tokenising up to the limit would take minutes
            return data

        with self._unpacked() as (file, stream):
            yield read

    def _measure(self) -> bool:
        size = 0
        with self._unpacked() as (file, stream):
            while data := stream.read(1 << 20):
                check_unpacking(size := size + len(data), file.tell(), self.name)
        return True

    @contextlib.contextmanager
    def _unpacked(self) -> Iterator[tuple[Any, Any]]:
        with reading(self.name), self.path.open("rb") as file:
            if file.peek(4).startswith(b"PK\3\4"):
                raise JComposerError(f"{self.name} is a zip archive. Unpack it, or save it as text or CSV.")
            with decompressed(file, self.name) as stream:
                yield file, stream

    def pieces(self) -> Iterator[str]:
        """Its text, with plain newlines and no byte-order mark."""
        with self.open() as read:
            yield from decode(read, self.name)

    def lines(self) -> Iterator[str]:
        """Each with its newline."""
        begun: list[str] = []
        number = 1
        for piece in self.pieces():
            *whole, rest = piece.split("\n")
            for line in whole:
                yield "".join([*begun, line, "\n"])
                begun.clear()
            begun.append(rest)
            number += len(whole)
            check_size(sum(map(len, begun)), f"Line {number} of {self.name}")
        if last := "".join(begun):
            yield last


def read_text(files: Sequence[TextFile]) -> Iterator[str]:
    """The text of each file in turn, in pieces. Every file starts on a new line."""
    last = "\n"
    for file in files:
        if not last.endswith("\n"):
            yield "\n"
        last = ""
        for last in file.pieces():
            yield last
        if not last:
            raise JComposerError(f"{file.name} is empty. Put text in it, or leave it out.")


def decode_text(raw: bytes, name: str) -> str:
    """The text in `raw`, which may be gzipped, with plain newlines and no byte-order mark.

    Errors call the file `name`.
    """
    return "".join(decode(io.BytesIO(gunzip(raw, name)).read, name))
