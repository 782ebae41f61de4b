"""The compressors that checkpoints are packed with. Weights are mostly noise, so every level is a fast one."""

import bz2
import gzip
import importlib
import io
import lzma
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..storage import Location
from ..utils.errors import JComposerError

__all__ = [
    "BY_SUFFIX",
    "TAR",
    "Damaged",
    "Form",
    "Stream",
    "choose_codec",
    "form_of",
    "is_tar",
    "read_stream",
    "unpacked_head",
]

_LARGEST_BLOCK = 5 * 2**20  # of any codec; none gives a byte before it has a whole block

Stream = Any  # The libraries' files share `read` or `write`, but no type.
_Opener = Callable[[IO[bytes]], AbstractContextManager[Stream]]


class Damaged(Exception):
    """A packed file is garbled or cut short."""


class _Codec(NamedTuple):
    reader: _Opener
    writer: _Opener
    package: str | None = None
    program: str | None = None


class Form(NamedTuple):
    magic: tuple[bytes, ...]
    codecs: tuple[_Codec, ...]  # best first


def is_tar(start: bytes) -> bool:
    return start[257:262] == b"ustar"


def form_of(start: bytes) -> Form | None:
    """From a file's first 512 bytes."""
    if is_tar(start):  # First, since a tar begins with a name, which could be any magic.
        return TAR
    return next((form for form in BY_SUFFIX.values() if start.startswith(form.magic)), None)


def read_stream(stream: Stream, count: int, exactly: bool = True) -> bytes:
    data = b""
    try:
        while len(data) < count and (more := stream.read(count - len(data))):
            data += more
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:  # The system's errors have a number, a decompressor's none.
            raise
        raise Damaged from error
    if exactly and len(data) < count:
        raise Damaged
    return data


def unpacked_head(file: Location, count: int) -> bytes:
    """Its first bytes, after any compression is undone."""
    start = file.head(_LARGEST_BLOCK)
    if form := form_of(start[:512]):
        with tempfile.TemporaryFile() as copy, suppress(Damaged):
            copy.write(start)
            copy.seek(0)
            with choose_codec(form, file.name).reader(copy) as stream:
                start = read_stream(stream, count, exactly=False)
    return start[:count]


def choose_codec(form: Form, name: Path | str) -> _Codec:
    for codec in form.codecs:
        with suppress(ImportError):
            if codec.package:
                importlib.import_module(codec.package)
            if not codec.program or shutil.which(codec.program):
                return codec
    program = form.codecs[-1].program
    if form.codecs[0].package:
        raise JComposerError(f"{name} needs {program}. Run: pip install 'jcomposer[archives]'")
    raise JComposerError(f"{name} needs the program {program}. Install it, as with: apt install {program}")


def _piped(program: str) -> _Codec:
    """Each runs in a session of its own, since the Ctrl-C that asks for a last save must not end it."""

    @contextmanager
    def reader(file: IO[bytes]) -> Iterator[Stream]:
        pipes: dict[str, Any] = {"stdin": file, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([program, "-dc"], start_new_session=True, **pipes) as process:
            try:
                yield process.stdout
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            raise Damaged

    @contextmanager
    def writer(file: IO[bytes]) -> Iterator[Stream]:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": file, "stderr": subprocess.PIPE}
        process = subprocess.Popen([program, "-c"], start_new_session=True, **pipes)
        try:
            yield process.stdin
        except BrokenPipeError:
            if not process.wait():
                raise
        finally:
            _, complaint = process.communicate()
        if process.returncode:
            raise OSError(complaint.decode(errors="replace").strip() or f"{program} was killed")

    return _Codec(reader, writer, program=program)


class _ZstdReader(io.RawIOBase):
    """`zstandard` takes a file that ends within its checksum for whole, unless a further frame follows."""

    def __init__(self, file: IO[bytes]) -> None:
        import zstandard

        class Source:
            empty_frame = io.BytesIO(zstandard.compress(b""))

            def read(self, count: int) -> bytes:
                return file.read(count) or self.empty_frame.read(count)

        source: Stream = Source()
        self._stream = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)
        self._error = zstandard.ZstdError

    def read(self, count: int = -1) -> bytes:
        try:
            return self._stream.read(count)
        except self._error as error:
            raise Damaged from error


def _zstd_writer(file: IO[bytes]) -> Stream:
    import zstandard

    return zstandard.ZstdCompressor(write_checksum=True).stream_writer(file, closefd=False)


def _lz4_file(mode: str) -> _Opener:
    return lambda file: importlib.import_module("lz4.frame").open(file, mode, content_checksum=True)


def _lzma_codec(container: int) -> _Codec:
    return _Codec(lzma.LZMAFile, lambda file: lzma.LZMAFile(file, "wb", format=container, preset=0))


TAR = Form((), (_Codec(nullcontext, nullcontext),))
_GZIP = Form((b"\x1f\x8b",), (_Codec(gzip.open, lambda file: gzip.GzipFile("", "wb", 1, file)),))
BY_SUFFIX = {
    ".tar": TAR,
    ".tgz": _GZIP,
    ".gz": _GZIP,
    ".bz2": Form((b"BZh",), (_Codec(bz2.BZ2File, lambda file: bz2.BZ2File(file, "wb", compresslevel=1)),)),
    ".xz": Form((b"\xfd7zXZ\0",), (_lzma_codec(lzma.FORMAT_XZ),)),
    ".lzma": Form((b"\x5d\0\0",), (_lzma_codec(lzma.FORMAT_ALONE),)),
    # pzstd begins with a frame for readers to skip.
    ".zst": Form((b"\x28\xb5\x2f\xfd", b"P*M\x18"), (_Codec(_ZstdReader, _zstd_writer, "zstandard"), _piped("zstd"))),
    ".lz4": Form((b'\x04"M\x18',), (_Codec(_lz4_file("rb"), _lz4_file("wb"), "lz4.frame"), _piped("lz4"))),
    ".lzo": Form((b"\x89LZO\0",), (_piped("lzop"),)),
}
