"""The members of a tar, header by header, since `tarfile` loads extended headers of any size into memory."""

import os
import tarfile
import time
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, NamedTuple

from .compression import Damaged, Stream, read_stream

__all__ = ["Member", "Refused", "read_content", "read_members", "relative_path", "write_member"]

_BLOCK, _CHUNK = tarfile.BLOCKSIZE, 1 << 20
_MAX_EXTENDED_HEADERS, _MAX_PADDING = 1 << 16, 1 << 20  # in bytes
_MAX_MEMBERS, _MAX_DEPTH = 200_000, 32
_EXTENDED_HEADERS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME)


class Refused(Exception):
    """A reason, worded to follow the archive's name."""


class Member(NamedTuple):
    path: PurePosixPath
    size: int


def relative_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\\" in name or "\0" in name or len(path.parts) > _MAX_DEPTH:
        raise Refused(f"{name[:200]!r} is not a plain path inside its folder")
    return path


def write_member(stream: Stream, name: str, size: int, file: IO[bytes]) -> None:
    header = tarfile.TarInfo(name)
    header.size, header.mtime = size, int(time.time())
    stream.write(header.tobuf(tarfile.PAX_FORMAT))
    left = size
    while chunk := file.read(min(left, _CHUNK)):
        stream.write(chunk)
        left -= len(chunk)
    if left or file.read(1):
        raise Refused(f"{name!r} does not have the declared {size:,} bytes")
    stream.write(bytes(-size % _BLOCK))


def read_members(stream: Stream) -> Iterator[Member]:
    """The regular files. The caller reads each one's `read_content` before it asks for the next."""
    block = read_stream(stream, _BLOCK, exactly=False)
    if block.startswith(b"PK"):
        raise Refused("it holds a zip file, as Composer's and PyTorch's checkpoints do, not a jcomposer checkpoint")
    for _ in range(_MAX_MEMBERS):
        name, size, kind = _read_header(stream, block)
        if kind in (tarfile.REGTYPE, tarfile.AREGTYPE):
            yield Member(relative_path(name), size)
        elif kind != tarfile.DIRTYPE:  # Folders are made when a file needs them.
            raise Refused(f"{name[:200]!r} is a link, a device or a sparse file. Pack plain files only")
        if not any(block := read_stream(stream, _BLOCK)):
            # Reading to the end also has the decompressor compare its checksum.
            rest = read_stream(stream, _MAX_PADDING + 1, exactly=False)
            if any(rest) or len(rest) > _MAX_PADDING:
                raise Refused("it goes on past the end of its last member")
            return
    raise Refused(f"it has over {_MAX_MEMBERS:,} members, which no checkpoint has")


def _read_header(stream: Stream, block: bytes) -> tuple[str, int, bytes]:
    """A member's name, size and kind, with any extended headers that begin at `block` applied."""
    fields: dict[bytes, bytes] = {}
    allowance = _MAX_EXTENDED_HEADERS
    try:
        while (header := _parse_header(block)).type in _EXTENDED_HEADERS:
            allowance -= _BLOCK + header.size
            if allowance < 0 or header.size < 0:
                raise Refused("it has a header far larger than any file needs")
            data = b"".join(read_content(stream, header.size))
            is_name = header.type == tarfile.GNUTYPE_LONGNAME
            fields |= {b"path": data.rstrip(b"\0")} if is_name else dict(_pax_records(data))
            block = read_stream(stream, _BLOCK)
        size = int(fields.get(b"size", header.size))
    except (tarfile.HeaderError, ValueError) as error:
        raise Damaged from error
    if size < 0:
        raise Damaged
    is_sparse = any(key.startswith(b"GNU.sparse.") for key in fields)
    return os.fsdecode(fields.get(b"path", header.name)), size, tarfile.GNUTYPE_SPARSE if is_sparse else header.type


def _parse_header(block: bytes) -> tarfile.TarInfo:
    return tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")


def _pax_records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each is `<length> <key>=<value>\\n`, where the length counts itself."""
    while data:
        length = int(data[:20].partition(b" ")[0])
        if not 0 < length <= len(data):
            raise Damaged
        key, _, value = data[: length - 1].partition(b" ")[2].partition(b"=")
        yield key, value
        data = data[length:]


def read_content(stream: Stream, size: int) -> Iterator[bytes]:
    for start in range(0, size, _CHUNK):
        yield read_stream(stream, min(size - start, _CHUNK))
    read_stream(stream, -size % _BLOCK)
