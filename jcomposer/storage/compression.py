"""Compressed files. They are read by their content, since suffixes lie, and written at the fastest level."""

import bz2
import gzip
import importlib
import io
import lzma
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import IO, Any, NamedTuple

from ..utils.errors import JComposerError
from .location import Location

__all__ = ["CODECS", "Damaged", "Stream", "decompressed", "is_compressed", "is_tar", "unpacked_head", "writer_for"]

Stream = Any  # The libraries' files share `read` or `write`, but no type.
Opener = Callable[[IO[bytes]], AbstractContextManager[Stream]]

_LARGEST_BLOCK = 5 * 2**20  # of any codec; none gives a byte before it has a whole block
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


class Damaged(Exception):
    """A packed file is garbled or cut short."""


class Codec(NamedTuple):
    magic: bytes  # a regular expression
    reader: Opener
    writer: Opener
    needs: str | None = None  # a module, or the program lzop


def is_tar(start: bytes) -> bool:
    return start[257:262] == b"ustar"


def is_compressed(start: bytes) -> bool:
    """From a file's first 512 bytes."""
    return _codec_of(start) is not None


@contextmanager
def decompressed(file: IO[bytes], name: object) -> Iterator[Stream]:
    """All of `file`, with any compression undone. Reading it may raise `Damaged`. Errors call it `name`."""
    file.seek(0)
    codec = _codec_of(file.read(512))
    file.seek(0)
    if codec is None:
        yield file
    else:
        with _installed(codec, name).reader(file) as stream:
            yield _Reader(stream)


def writer_for(suffix: str, name: object) -> Opener:
    """Compresses as `suffix` says, if it names a codec. It raises at once if that is not installed."""
    return _installed(CODECS[suffix], name).writer if suffix in CODECS else nullcontext


def unpacked_head(file: Location, count: int) -> bytes:
    """Its first bytes, after any compression is undone."""
    start = file.head(count)
    if is_compressed(start):
        with tempfile.TemporaryFile() as copy, suppress(Damaged):
            copy.write(file.head(_LARGEST_BLOCK))
            with decompressed(copy, file.name) as stream:
                start = stream.read(count)
    return start


def _codec_of(start: bytes) -> Codec | None:
    if is_tar(start):  # It begins with a file's name, which could be any magic.
        return None
    return next((codec for codec in CODECS.values() if re.match(codec.magic, start)), None)


def _installed(codec: Codec, name: object) -> Codec:
    if codec.needs == "lzop":
        if not shutil.which("lzop"):
            raise JComposerError(f"{name} needs the program lzop. Install it, as with: apt install lzop")
    elif codec.needs:
        try:
            importlib.import_module(codec.needs)
        except ImportError:
            raise JComposerError(f"{name} needs {codec.needs}. Run: pip install 'jcomposer[archives]'") from None
    return codec


class _Reader:
    """Gives every decompressor the same error, and the forward `seek` that `tarfile` needs."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._position = stream, 0

    def read(self, count: int) -> bytes:
        try:
            data = self._stream.read(count)
        except Exception as error:
            if isinstance(error, OSError) and error.errno:  # The system's errors have a number, a decompressor's none.
                raise
            raise Damaged from error
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while self._position < position and self.read(min(position - self._position, io.DEFAULT_BUFFER_SIZE)):
            pass


def _zstd_writer(file: IO[bytes]) -> Stream:
    zstd = importlib.import_module(_ZSTD)
    return zstd.open(file, "wb", options={zstd.CompressionParameter.checksum_flag: 1})


@contextmanager
def _lzop_reader(file: IO[bytes]) -> Iterator[Stream]:
    os.lseek(file.fileno(), 0, os.SEEK_SET)  # `seek` may have moved only within Python's buffer
    with _lzop("-dc", stdin=file, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        yield process.stdout
    if process.returncode > 0:  # One that was not read to its end gets a signal.
        raise Damaged


@contextmanager
def _lzop_writer(file: IO[bytes]) -> Iterator[Stream]:
    process = _lzop("-c", stdin=subprocess.PIPE, stdout=file, stderr=subprocess.PIPE)
    try:
        with suppress(BrokenPipeError):  # It has failed, and says why.
            yield process.stdin
    finally:
        _, complaint = process.communicate()
    if process.returncode:
        raise OSError(complaint.decode(errors="replace").strip() or "lzop was killed")


def _lzop(flags: str, **pipes: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, since the Ctrl-C that asks for a last save must not end it."""
    return subprocess.Popen(["lzop", flags], start_new_session=True, **pipes)


CODECS = {
    **dict.fromkeys([".gz", ".tgz"], Codec(rb"\x1f\x8b", gzip.open, lambda file: gzip.GzipFile("", "wb", 1, file))),
    ".bz2": Codec(rb"BZh\d(1AY&SY|\x17rE8P)", bz2.open, partial(bz2.open, mode="wb", compresslevel=1)),
    ".xz": Codec(rb"\xfd7zXZ\0", lzma.open, partial(lzma.open, mode="wb", preset=0)),
    ".lzma": Codec(rb"\x5d\0\0", lzma.open, partial(lzma.open, mode="wb", format=lzma.FORMAT_ALONE, preset=0)),
    ".zst": Codec(
        rb"\x28\xb5\x2f\xfd|P\*M\x18",  # pzstd begins with a frame for readers to skip
        lambda file: importlib.import_module(_ZSTD).open(file),
        _zstd_writer,
        needs=_ZSTD,
    ),
    ".lz4": Codec(
        rb"\x04\x22M\x18",
        lambda file: importlib.import_module("lz4.frame").open(file),
        lambda file: importlib.import_module("lz4.frame").open(file, "wb", content_checksum=True),
        needs="lz4.frame",
    ),
    ".lzo": Codec(rb"\x89LZO\0", _lzop_reader, _lzop_writer, needs="lzop"),
}
