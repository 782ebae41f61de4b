"""A checkpoint as one file: a tar, perhaps compressed, whose first member declares the others.

Members are read here header by header, since `tarfile` loads extended headers of any size into memory.
"""

import bz2
import gzip
import importlib
import io
import json
import lzma
import os
import shutil
import subprocess
import tarfile
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from ..core.errors import JComposerError

__all__ = ["check_packable", "is_archive", "looks_packed", "pack", "unpack"]

_DECLARATION = "jcomposer-archive.json"
_FORMAT_VERSION = 1
_BLOCK, _CHUNK = tarfile.BLOCKSIZE, 1 << 20
_MAX_DECLARATION, _MAX_EXTENDED_HEADERS, _MAX_PADDING = 1 << 24, 1 << 16, 1 << 20  # in bytes
_MAX_MEMBERS, _MAX_DEPTH = 200_000, 32
_EXTENDED_HEADERS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME)

_Stream = Any  # The libraries' files share `read` or `write`, but no type.
_Opener = Callable[[IO[bytes]], AbstractContextManager[_Stream]]


def is_archive(name: str) -> bool:
    """Whether `name` ends like an archive."""
    return _suffix(name) in _BY_SUFFIX


def looks_packed(file: Path) -> bool:
    """Whether `file` begins like an archive."""
    try:
        return _sniff(file) is not None
    except OSError:
        return False


def check_packable(name: str) -> None:
    """Raises now if `pack` would later lack the compressor for `name`."""
    _choose_codec(_BY_SUFFIX.get(_suffix(name), _TAR), name)


def pack(files: Iterable[tuple[str, Path]], sizes: Mapping[str, int], archive: Path) -> None:
    """Writes `files` to `archive`, which appears whole or not at all. Each is read before the next is asked for."""
    codec = _choose_codec(_BY_SUFFIX.get(_suffix(archive.name), _TAR), archive)
    partial = archive.with_name(f".{archive.name}.partial")
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            with codec.writer(file) as stream:
                _write_tar(stream, files, sizes)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(archive)
        _sync_folder(archive.parent)
    except _Refused as error:
        raise JComposerError(f"Cannot pack {archive}: {error}.") from None
    except OSError as error:
        raise JComposerError(f"Cannot pack {archive}: {_cause(error)}. Check the space and permissions.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def unpack(archive: Path, folder: Path) -> None:
    """Writes the files of `archive` into `folder`, which gains nothing unless all of them are sound."""
    try:
        if (form := _sniff(archive)) is None:
            raise _Refused("it is not a tar archive, plain or compressed")
        codec = _choose_codec(form, archive)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=folder) as staging:
            with archive.open("rb") as file, codec.reader(file) as stream:
                top = _extract(stream, Path(staging))
            entries = list(top.iterdir())
            if taken := [entry.name for entry in entries if os.path.lexists(folder / entry.name)]:
                raise _Refused(f"{folder} already holds {taken[0]!r}. Choose an empty folder")
            for entry in entries:
                entry.rename(folder / entry.name)
    except _Refused as error:
        raise JComposerError(f"Cannot unpack {archive}: {error}.") from None
    except _Damaged as error:
        raise JComposerError(f"{archive} is damaged or cut short. Copy or download it again.") from error
    except OSError as error:
        raise JComposerError(f"Cannot unpack {archive} into {folder}: {_cause(error)}.") from error


class _Refused(Exception):
    """A reason, worded to follow the archive's name."""


class _Damaged(Exception):
    pass


def _cause(error: OSError) -> str:
    return f"{error.strerror} ({error.filename})" if error.filename else error.strerror or str(error)


def _relative(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\\" in name or "\0" in name or len(path.parts) > _MAX_DEPTH:
        raise _Refused(f"{name[:200]!r} is not a plain path inside its folder")
    return path


# Writing.


def _write_tar(stream: _Stream, files: Iterable[tuple[str, Path]], sizes: Mapping[str, int]) -> None:
    for name in sizes:
        _relative(name)
    declaration = json.dumps({"format_version": _FORMAT_VERSION, "sizes": dict(sizes)}).encode()
    _write_member(stream, _DECLARATION, len(declaration), io.BytesIO(declaration))
    awaited = dict(sizes)
    for name, path in files:
        if name not in awaited:
            raise _Refused(f"{name!r} came twice, or was not declared")
        with path.open("rb") as file:
            _write_member(stream, name, awaited.pop(name), file)
    if awaited:
        raise _Refused(f"{min(awaited)!r} was declared, but never came")
    stream.write(bytes(tarfile.RECORDSIZE))


def _write_member(stream: _Stream, name: str, size: int, file: IO[bytes]) -> None:
    header = tarfile.TarInfo(name)
    header.size, header.mtime = size, int(time.time())
    stream.write(header.tobuf(tarfile.PAX_FORMAT))
    left = size
    while chunk := file.read(min(left, _CHUNK)):
        stream.write(chunk)
        left -= len(chunk)
    if left or file.read(1):
        raise _Refused(f"{name!r} does not have the declared {size:,} bytes")
    stream.write(bytes(-size % _BLOCK))


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


# Reading.


class _Member(NamedTuple):
    path: PurePosixPath
    size: int


def _extract(stream: _Stream, root: Path) -> Path:
    """Writes the files under `root`, and returns the folder there that holds the checkpoint."""
    awaited = None  # stays so for an archive that was made by hand
    for index, member in enumerate(_members(stream)):
        if index == 0 and str(member.path) == _DECLARATION:
            awaited = _read_declaration(stream, member.size)
            _require_room(root, sum(awaited.values()))
        elif awaited is not None:
            if awaited.pop(member.path, None) != member.size:
                raise _Refused(f"it does not declare a further {str(member.path)!r} of {member.size:,} bytes")
            _write_file(stream, member, root)
        elif member.path.name == "composer_states.pt":
            raise _Refused("it holds composer_states.pt, so it is a checkpoint of Composer's, not of jcomposer's")
        else:
            _require_room(root, member.size)
            if _is_litter(member.path):
                for _ in _content(stream, member.size):
                    pass
            else:
                _write_file(stream, member, root)
    if awaited:
        raise _Damaged
    while awaited is None and len(entries := list(root.iterdir())) == 1 and entries[0].is_dir():
        root = entries[0]
    return root


def _is_litter(path: PurePosixPath) -> bool:
    return path.name.startswith("._") or path.name in (".DS_Store", _DECLARATION) or "__MACOSX" in path.parts


def _read_declaration(stream: _Stream, size: int) -> dict[PurePosixPath, int]:
    if size > _MAX_DECLARATION:
        raise _Refused(f"its list of contents takes {size:,} bytes, which no checkpoint's does")
    try:
        declaration = json.loads(b"".join(_content(stream, size)))
        if declaration["format_version"] > _FORMAT_VERSION:
            raise _Refused("it has a newer format. Upgrade jcomposer")
        sizes = {_relative(name): length for name, length in declaration["sizes"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _Damaged from error
    if not all(type(length) is int and 0 <= length < 2**63 for length in sizes.values()):
        raise _Damaged
    return sizes


def _require_room(root: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(root).free):
        raise _Refused(f"it needs {size:,} bytes, and {root.parent} has {free:,} free. Make room there")


def _write_file(stream: _Stream, member: _Member, root: Path) -> None:
    path = root / member.path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.writelines(_content(stream, member.size))
    except (FileExistsError, NotADirectoryError):
        raise _Refused(f"{str(member.path)!r} collides with an earlier member") from None


def _members(stream: _Stream) -> Iterator[_Member]:
    """The regular files. The caller reads each one's `_content` before it asks for the next."""
    block = _read(stream, _BLOCK, exactly=False)
    if block.startswith(b"PK"):
        raise _Refused("it holds a zip file, as Composer's and PyTorch's checkpoints do, not a jcomposer checkpoint")
    for _ in range(_MAX_MEMBERS):
        name, size, kind = _read_header(stream, block)
        if kind in (tarfile.REGTYPE, tarfile.AREGTYPE):
            yield _Member(_relative(name), size)
        elif kind != tarfile.DIRTYPE:  # Folders are made when a file needs them.
            raise _Refused(f"{name[:200]!r} is a link, a device or a sparse file. Pack plain files only")
        if not any(block := _read(stream, _BLOCK)):
            # Reading to the end also has the decompressor compare its checksum.
            rest = _read(stream, _MAX_PADDING + 1, exactly=False)
            if any(rest) or len(rest) > _MAX_PADDING:
                raise _Refused("it goes on past the end of its last member")
            return
    raise _Refused(f"it has over {_MAX_MEMBERS:,} members, which no checkpoint has")


def _read_header(stream: _Stream, block: bytes) -> tuple[str, int, bytes]:
    """A member's name, size and kind, with any extended headers that begin at `block` applied."""
    fields: dict[bytes, bytes] = {}
    allowance = _MAX_EXTENDED_HEADERS
    try:
        while (header := _parse_header(block)).type in _EXTENDED_HEADERS:
            allowance -= _BLOCK + header.size
            if allowance < 0 or header.size < 0:
                raise _Refused("it has a header far larger than any file needs")
            data = b"".join(_content(stream, header.size))
            is_name = header.type == tarfile.GNUTYPE_LONGNAME
            fields |= {b"path": data.rstrip(b"\0")} if is_name else dict(_pax_records(data))
            block = _read(stream, _BLOCK)
        size = int(fields.get(b"size", header.size))
    except (tarfile.HeaderError, ValueError) as error:
        raise _Damaged from error
    if size < 0:
        raise _Damaged
    is_sparse = any(key.startswith(b"GNU.sparse.") for key in fields)
    return os.fsdecode(fields.get(b"path", header.name)), size, tarfile.GNUTYPE_SPARSE if is_sparse else header.type


def _parse_header(block: bytes) -> tarfile.TarInfo:
    return tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")


def _pax_records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each is `<length> <key>=<value>\\n`, where the length counts itself."""
    while data:
        length = int(data[:20].partition(b" ")[0])
        if not 0 < length <= len(data):
            raise _Damaged
        key, _, value = data[: length - 1].partition(b" ")[2].partition(b"=")
        yield key, value
        data = data[length:]


def _content(stream: _Stream, size: int) -> Iterator[bytes]:
    for start in range(0, size, _CHUNK):
        yield _read(stream, min(size - start, _CHUNK))
    _read(stream, -size % _BLOCK)


def _read(stream: _Stream, count: int, exactly: bool = True) -> bytes:
    data = b""
    try:
        while len(data) < count and (more := stream.read(count - len(data))):
            data += more
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:  # The system's errors have a number, a decompressor's none.
            raise
        raise _Damaged from error
    if exactly and len(data) < count:
        raise _Damaged
    return data


# Compression. Weights are mostly noise, so every level is a fast one.


class _Codec(NamedTuple):
    reader: _Opener
    writer: _Opener
    package: str | None = None
    program: str | None = None


class _Form(NamedTuple):
    magic: tuple[bytes, ...]
    codecs: tuple[_Codec, ...]  # best first


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def _sniff(file: Path) -> _Form | None:
    with file.open("rb") as stream:
        start = stream.read(_BLOCK)
    if start[257:262] == b"ustar":  # First, since a tar begins with a name, which could be any magic.
        return _TAR
    return next((form for form in _BY_SUFFIX.values() if start.startswith(form.magic)), None)


def _choose_codec(form: _Form, name: Path | str) -> _Codec:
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
    def reader(file: IO[bytes]) -> Iterator[_Stream]:
        pipes: dict[str, Any] = {"stdin": file, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([program, "-dc"], start_new_session=True, **pipes) as process:
            try:
                yield process.stdout
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            raise _Damaged

    @contextmanager
    def writer(file: IO[bytes]) -> Iterator[_Stream]:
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

        source: _Stream = Source()
        self._stream = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)
        self._error = zstandard.ZstdError

    def read(self, count: int = -1) -> bytes:
        try:
            return self._stream.read(count)
        except self._error as error:
            raise _Damaged from error


def _zstd_writer(file: IO[bytes]) -> _Stream:
    import zstandard

    return zstandard.ZstdCompressor(write_checksum=True).stream_writer(file, closefd=False)


def _lz4_file(mode: str) -> _Opener:
    return lambda file: importlib.import_module("lz4.frame").open(file, mode, content_checksum=True)


def _lzma_codec(container: int) -> _Codec:
    return _Codec(lzma.LZMAFile, lambda file: lzma.LZMAFile(file, "wb", format=container, preset=0))


_TAR = _Form((), (_Codec(nullcontext, nullcontext),))
_GZIP = _Form((b"\x1f\x8b",), (_Codec(gzip.open, lambda file: gzip.GzipFile("", "wb", 1, file)),))
_BY_SUFFIX = {
    ".tar": _TAR,
    ".tgz": _GZIP,
    ".gz": _GZIP,
    ".bz2": _Form((b"BZh",), (_Codec(bz2.BZ2File, lambda file: bz2.BZ2File(file, "wb", compresslevel=1)),)),
    ".xz": _Form((b"\xfd7zXZ\0",), (_lzma_codec(lzma.FORMAT_XZ),)),
    ".lzma": _Form((b"\x5d\0\0",), (_lzma_codec(lzma.FORMAT_ALONE),)),
    # pzstd begins with a frame for readers to skip.
    ".zst": _Form((b"\x28\xb5\x2f\xfd", b"P*M\x18"), (_Codec(_ZstdReader, _zstd_writer, "zstandard"), _piped("zstd"))),
    ".lz4": _Form((b'\x04"M\x18',), (_Codec(_lz4_file("rb"), _lz4_file("wb"), "lz4.frame"), _piped("lz4"))),
    ".lzo": _Form((b"\x89LZO\0",), (_piped("lzop"),)),
}
