"""A checkpoint as one file: a tar, perhaps compressed, whose first member declares the others."""

import io
import json
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ..storage import tars
from ..storage.compression import CODECS, Damaged, Stream, decompressed, is_compressed, is_tar, writer_for
from ..storage.disk import sync
from ..utils.errors import JComposerError
from .manifest import DamageError

__all__ = ["DECLARATION", "check_packable", "is_archive", "pack", "unpack"]

DECLARATION = "jcomposer-archive.json"
_FORMAT_VERSION = 1
_MAX_DECLARATION = 1 << 24  # in bytes
_MAX_MEMBERS, _MAX_DEPTH = 200_000, 32


class _Refused(Exception):
    """A reason, worded to follow the archive's name."""


def is_archive(name: str) -> bool:
    """Whether `name` ends like an archive."""
    return _suffix(name) in (".tar", *CODECS)


def check_packable(name: str) -> None:
    """Raises now if `pack` would later lack the compressor for `name`."""
    writer_for(_suffix(name), name)


def pack(files: Iterable[tuple[str, Path]], sizes: Mapping[str, int], archive: Path) -> None:
    """Writes `files` to `archive`, which appears whole or not at all. Each is read before the next is asked for."""
    compress = writer_for(_suffix(archive.name), archive)
    partial = archive.with_name(f".{archive.name}.partial")  # one name, so that kills do not pile up drafts
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            with compress(file) as stream:
                _write_tar(stream, files, sizes)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(archive)
        sync(archive.parent)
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
        _check_kind(archive)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=folder) as staging:
            with archive.open("rb") as file, decompressed(file, archive) as stream:
                top = _extract(stream, folder / Path(staging).name)  # as given: Python 3.12 makes it absolute
            entries = list(top.iterdir())
            if taken := [entry.name for entry in entries if os.path.lexists(folder / entry.name)]:
                raise _Refused(f"{folder} already holds {taken[0]!r}. Choose an empty folder")
            for entry in entries:
                entry.rename(folder / entry.name)
    except _Refused as error:
        raise JComposerError(f"Cannot unpack {archive}: {error}.") from None
    except Damaged as error:
        raise DamageError(archive, "it is garbled or cut short") from error
    except OSError as error:
        raise JComposerError(f"Cannot unpack {archive} into {folder}: {_cause(error)}.") from error


def _cause(error: OSError) -> str:
    return f"{error.strerror} ({error.filename})" if error.filename else error.strerror or str(error)


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def _relative_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\\" in name or "\0" in name or len(path.parts) > _MAX_DEPTH:
        raise _Refused(f"{name[:200]!r} is not a plain path inside its folder")
    return path


# Writing.


def _write_tar(stream: Stream, files: Iterable[tuple[str, Path]], sizes: Mapping[str, int]) -> None:
    for name in sizes:
        _relative_path(name)
    declaration = json.dumps({"format_version": _FORMAT_VERSION, "sizes": dict(sizes)}).encode()
    tars.write_member(stream, DECLARATION, len(declaration), io.BytesIO(declaration))
    awaited = dict(sizes)
    for name, path in files:
        if name not in awaited:
            raise _Refused(f"{name!r} appears twice, or is not in its list of contents")
        with path.open("rb") as file:
            tars.write_member(stream, name, awaited.pop(name), file)
            if file.tell() != sizes[name]:
                raise _Refused(f"{name!r} does not have the declared {sizes[name]:,} bytes")
    if awaited:
        raise _Refused(f"{min(awaited)!r} is in its list of contents, but is missing")
    stream.write(tars.END)


# Reading.


def _check_kind(archive: Path) -> None:
    with archive.open("rb") as file:
        if not (is_tar(start := file.read(tarfile.BLOCKSIZE)) or is_compressed(start)):
            raise _Refused("it is not a tar archive, plain or compressed")
        with decompressed(file, archive) as stream:
            if stream.read(4) == b"PK\3\4":
                raise _Refused("it holds a zip file, so it is a checkpoint of Composer's or PyTorch's")


def _extract(stream: Stream, root: Path) -> Path:
    """Writes the files under `root`, and returns the folder there that holds the checkpoint."""
    awaited = None  # stays so for an archive that was made by hand
    for index, member in enumerate(tars.members(stream)):
        if not tars.is_plain(member):
            raise _Refused(f"{member.name[:200]!r} is a link, a device or a sparse file. Pack plain files only")
        if index == _MAX_MEMBERS:
            raise _Refused(f"it has over {_MAX_MEMBERS:,} members, which no checkpoint has")
        path = _relative_path(member.name)
        if index == 0 and str(path) == DECLARATION:
            awaited = _read_declaration(stream, member)
            _require_room(root, sum(awaited.values()))
        elif awaited is not None:
            if awaited.pop(path, None) != member.size:
                raise _Refused(f"it does not declare a further {str(path)!r} of {member.size:,} bytes")
            _write_file(stream, member, root / path)
        elif path.name == "composer_states.pt":
            raise _Refused("it holds composer_states.pt, so it is a checkpoint of Composer's, not of jcomposer's")
        else:
            _require_room(root, member.size)
            if not _is_litter(path):
                _write_file(stream, member, root / path)
    if awaited:
        raise Damaged
    while awaited is None and len(entries := list(root.iterdir())) == 1 and entries[0].is_dir():
        root = entries[0]
    return root


def _is_litter(path: PurePosixPath) -> bool:
    return path.name.startswith("._") or path.name in (".DS_Store", DECLARATION) or "__MACOSX" in path.parts


def _read_declaration(stream: Stream, member: tarfile.TarInfo) -> dict[PurePosixPath, int]:
    if member.size > _MAX_DECLARATION:
        raise _Refused(f"its list of contents takes {member.size:,} bytes, which no checkpoint's does")
    try:
        declaration = json.loads(b"".join(tars.content(stream, member)))
        if declaration["format_version"] > _FORMAT_VERSION:
            raise _Refused("it has a newer format. Upgrade jcomposer")
        sizes = {_relative_path(name): length for name, length in declaration["sizes"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged from error
    if not all(type(length) is int and 0 <= length < 2**63 for length in sizes.values()):
        raise Damaged
    return sizes


def _require_room(root: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(root).free):
        raise _Refused(f"it needs {size:,} bytes, and {root.parent} has {free:,} free. Make room there")


def _write_file(stream: Stream, member: tarfile.TarInfo, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.writelines(tars.content(stream, member))
    except (FileExistsError, NotADirectoryError):
        raise _Refused(f"{member.name!r} collides with an earlier member") from None
