"""Tar archives, in one pass and in bounded memory. Left to itself, `tarfile` takes damage for the archive's end."""

import shutil
import tarfile
import time
from collections.abc import Iterator
from typing import IO, Any, Self

from .compression import Damaged, Stream
from .store import CHUNK

__all__ = ["END", "content", "is_plain", "members", "write_member"]

END = bytes(tarfile.RECORDSIZE)  # follows the last member

_EXTENDED_HEADERS = (
    *(tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE),
    *(tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK),
)
_MAX_EXTENDED_HEADER = 2**20  # in bytes


def members(stream: Stream) -> Iterator[tarfile.TarInfo]:
    """All but the folders. Unless `stream` can seek back, read each one's `content` before asking for the next."""
    try:
        with tarfile.TarFile(fileobj=stream, tarinfo=_Header) as tar:
            while member := tar.next():
                if member.size < 0:
                    raise Damaged
                if not member.isdir():
                    yield member
                tar.members, tar.pax_headers = [], {}  # type: ignore[attr-defined]  # which would grow without end
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
        raise Damaged from error
    while padding := stream.read(CHUNK):  # Only at the very end does a decompressor compare its checksum.
        if padding.strip(b"\0"):
            raise Damaged


def is_plain(member: tarfile.TarInfo) -> bool:
    """Whether it is neither a link, a device nor a sparse file."""
    return member.isreg() and not member.issparse()


def content(stream: Stream, member: tarfile.TarInfo) -> Iterator[bytes]:
    """The bytes of a plain member, in pieces."""
    stream.seek(member.offset_data)
    for start in range(0, member.size, CHUNK):
        count = min(member.size - start, CHUNK)
        if len(chunk := stream.read(count)) < count:
            raise Damaged
        yield chunk


def write_member(stream: Stream, name: str, size: int, file: IO[bytes]) -> None:
    """Twice as fast as a `TarFile` on a stream, which copies each piece three times."""
    header = tarfile.TarInfo(name)
    header.size, header.mtime = size, int(time.time())
    stream.write(header.tobuf(tarfile.PAX_FORMAT))
    shutil.copyfileobj(file, stream, CHUNK)
    stream.write(bytes(-size % tarfile.BLOCKSIZE))


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise Damaged from error

    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        """The hook that `tarfile` offers to subclasses. It would load an extended header of any size."""
        if self.type in _EXTENDED_HEADERS and not 0 <= self.size <= _MAX_EXTENDED_HEADER:
            raise Damaged
        return super()._proc_member(tar)  # type: ignore[misc]

    def _proc_gnusparse_10(self, member: tarfile.TarInfo, *rest: object) -> None:
        member.sparse = b""  # It would load a list of holes of any length, for a file that is then refused.
