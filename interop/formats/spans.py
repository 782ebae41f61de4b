"""Stretches of open files. They are read rather than mapped, since mapped pages count as the process's memory."""

import contextlib
import io
import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from jcomposer.storage import Location
from jcomposer.storage.progress import showing_progress
from jcomposer.utils.errors import JComposerError, printable

__all__ = ["CHUNK", "Span", "damaged", "open_span", "parsing", "refusal", "spool"]

CHUNK = 1 << 22  # bytes that move at once


def refusal(name: object, problem: str) -> JComposerError:
    return JComposerError(printable(f"{name} {problem}"))


def damaged(name: object, detail: str = "") -> JComposerError:
    return refusal(name, f"is damaged or cut short{detail and ': '}{detail[:200]}. Copy or download it again.")


@contextlib.contextmanager
def parsing(name: object) -> Iterator[None]:
    """Blames the file for whatever goes wrong inside, since a parser that is fed garbage can raise nearly anything."""
    try:
        yield
    except JComposerError:
        raise
    except Exception as error:
        raise damaged(name) from error


class _File:
    """Stays open while a span needs it, and so outlives its name: a temporary file never has one to leave behind."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self.name, self.descriptor = name, os.dup(stream.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        self.version = self._version()

    def read_into(self, buffer: memoryview, position: int) -> None:
        try:
            while len(buffer) and (count := os.preadv(self.descriptor, [buffer[: 1 << 30]], position)):
                buffer, position = buffer[count:], position + count
            if len(buffer) or self._version() != self.version:
                raise refusal(self.name, "has changed since it was opened. Wait until it is written, and try again.")
        except OSError as error:
            raise refusal(self.name, f"cannot be read: {error.strerror}.") from error

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


class Span:
    """Bytes of a file. Any thread may read them.

    Attributes:
        name: What the user knows the file as.
    """

    def __init__(self, file: _File, start: int, size: int, checksum: int | None = None) -> None:
        self._file, self._start, self._checksum = file, start, checksum
        self.name, self.size = file.name, size

    @classmethod
    def of(cls, stream: IO[bytes], name: str) -> "Span":
        """All of `stream`, which the caller may then close."""
        file = _File(stream, name)
        return cls(file, 0, file.version[0])

    def part(self, start: int, size: int, checksum: int | None = None) -> "Span":
        """With `checksum`, a CRC-32, the first read checks the whole part."""
        if not 0 <= start <= start + size <= self.size:
            raise damaged(self.name)
        return Span(self._file, self._start + start, size, checksum)

    def read_into(self, buffer: Any, start: int = 0) -> None:
        view = memoryview(buffer)
        self._file.read_into(view, self.part(start, len(view))._start)
        if (expected := self._checksum) is not None:
            found = 0
            for chunk in [view] if len(view) == self.size else self.part(0, self.size).chunks():
                found = zlib.crc32(chunk, found)
            if found != expected:
                raise damaged(self.name, "part of it does not match its checksum")
            self._checksum = None

    def read(self, start: int, count: int) -> bytes:
        """Fewer than `count` bytes where the span ends."""
        self.read_into(buffer := bytearray(max(0, min(count, self.size - start))), min(start, self.size))
        return bytes(buffer)

    def chunks(self) -> Iterator[bytes]:
        return (self.read(start, CHUNK) for start in range(0, self.size, CHUNK))

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Cursor(self), 1024)

    def open_whole_file(self) -> IO[bytes]:
        """With a descriptor, as a program needs for its input."""
        return open(self._file.descriptor, "rb", closefd=False)


class _Cursor(io.RawIOBase):
    def __init__(self, span: Span) -> None:
        self._span, self._position = span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._span.size)[whence]) < 0:
            raise OSError("a position before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._span.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_span(place: Location) -> Span:
    """All of a file, which is downloaded first if it lies elsewhere."""
    try:
        size = place.size()
        if place.local:
            with place.local.open("rb") as stream:
                return Span.of(stream, str(place))
        with tempfile.TemporaryDirectory(prefix="jcomposer-") as scratch:
            with showing_progress(f"Loading {place}", size) as progress:
                place.download(Path(scratch, "download"), progress)
            with Path(scratch, "download").open("rb") as stream:
                return Span.of(stream, str(place))
    except FileNotFoundError:
        raise refusal(place, "does not exist.") from None
    except OSError as error:
        raise refusal(place, f"cannot be read: {error.strerror}.") from error


def spool(chunks: Iterable[bytes], name: str) -> Span:
    """What the file `name` unpacks to, kept in a temporary file."""
    folder = tempfile.gettempdir()
    fix = "Make room there, or point TMPDIR at a larger disk."
    try:
        with tempfile.TemporaryFile() as stream:
            for chunk in chunks:
                if shutil.disk_usage(folder).free < len(chunk) + 16 * CHUNK:
                    raise refusal(name, f"unpacks to more than {folder} has room for. {fix}")
                stream.write(chunk)
            stream.flush()
            return Span.of(stream, name)
    except OSError as error:
        if not error.errno:  # The system's errors have a number, a decompressor's none.
            raise damaged(name) from error
        raise refusal(name, f"cannot be unpacked into {folder}: {error.strerror}. {fix}") from error
