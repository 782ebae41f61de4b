"""Reading users' files and folders, with a short error for whatever is wrong with one."""

import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ...storage.compression import Damaged
from ...utils.errors import JComposerError
from .limits import check_size, check_unpacking

__all__ = ["REPLACE_IT", "File", "gunzip", "is_stray", "list_folder", "read_file", "reading"]

REPLACE_IT = "Copy or download it again."

_LITTER = {
    *("__macosx", "icon\r", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "lost+found"),
    *("@eadir", "__pycache__", "_success", "_metadata", "_common_metadata"),  # of Synology, Python and Spark
}
_USUAL_SIZE = 2**28
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, Damaged, zipfile.BadZipFile)


class File(NamedTuple):
    """A file's bytes, out of any gzip wrapper. For a member, `path` runs through its archive."""

    path: Path
    content: bytes


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Words any failure to read or decompress `path` as a `JComposerError`."""
    try:
        yield
    except (OSError, *_DAMAGE) as error:
        # Decompressors raise OSError too, but without the system's `strerror`.
        if isinstance(error, OSError) and error.strerror:
            problem = f"Cannot read {error.filename or path}: {error.strerror}."
            raise JComposerError(f"{problem} Check the path and its permissions.") from error
        raise JComposerError(f"{path} is damaged or cut short. {REPLACE_IT}") from error


def gunzip(raw: bytes, name: str) -> bytes:
    """Decompresses `raw` if it is gzip data. Suffixes lie: browsers unpack files and keep the `.gz`."""
    if not raw.startswith(b"\x1f\x8b"):
        return raw
    with reading(name), gzip.open(io.BytesIO(raw)) as stream:
        if len(content := stream.read(_USUAL_SIZE)) < _USUAL_SIZE:
            return content
        del content
        while stream.read(2**20):  # only to measure it
            check_size(stream.tell(), f"Unpacked, {name}")
            check_unpacking(stream.tell(), len(raw), name)
        stream.seek(0)
        return stream.read()


def read_file(path: Path) -> File:
    """The file at `path`, decompressed if it is gzipped."""
    with reading(path):
        check_size(path.stat().st_size, path)
        return File(path, gunzip(path.read_bytes(), str(path)))


def is_stray(name: str) -> bool:
    """Whether an operating system or an editor, rather than the user, made the file of this name."""
    return name.startswith((".", "~$")) or name.endswith(("~", ":Zone.Identifier")) or name.lower() in _LITTER


def list_folder(folder: Path) -> list[Path]:
    """The folder's entries, sorted, without the stray ones."""
    with reading(folder):
        return sorted(path for path in folder.iterdir() if not is_stray(path.name))
