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

from ..storage.disk import sync
from ..utils.errors import JComposerError
from .compression import BY_SUFFIX, TAR, Damaged, Form, Stream, choose_codec, form_of
from .manifest import DamageError
from .tars import Member, Refused, read_content, read_members, relative_path, write_member

__all__ = ["DECLARATION", "check_packable", "is_archive", "pack", "unpack"]

DECLARATION = "jcomposer-archive.json"
_FORMAT_VERSION = 1
_MAX_DECLARATION = 1 << 24  # in bytes


def is_archive(name: str) -> bool:
    """Whether `name` ends like an archive."""
    return _suffix(name) in BY_SUFFIX


def check_packable(name: str) -> None:
    """Raises now if `pack` would later lack the compressor for `name`."""
    choose_codec(BY_SUFFIX.get(_suffix(name), TAR), name)


def pack(files: Iterable[tuple[str, Path]], sizes: Mapping[str, int], archive: Path) -> None:
    """Writes `files` to `archive`, which appears whole or not at all. Each is read before the next is asked for."""
    codec = choose_codec(BY_SUFFIX.get(_suffix(archive.name), TAR), archive)
    partial = archive.with_name(f".{archive.name}.partial")  # one name, so that kills do not pile up drafts
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            with codec.writer(file) as stream:
                _write_tar(stream, files, sizes)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(archive)
        sync(archive.parent)
    except Refused as error:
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
            raise Refused("it is not a tar archive, plain or compressed")
        codec = choose_codec(form, archive)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=folder) as staging:
            with archive.open("rb") as file, codec.reader(file) as stream:
                top = _extract(stream, folder / Path(staging).name)  # as given: Python 3.12 makes it absolute
            entries = list(top.iterdir())
            if taken := [entry.name for entry in entries if os.path.lexists(folder / entry.name)]:
                raise Refused(f"{folder} already holds {taken[0]!r}. Choose an empty folder")
            for entry in entries:
                entry.rename(folder / entry.name)
    except Refused as error:
        raise JComposerError(f"Cannot unpack {archive}: {error}.") from None
    except Damaged as error:
        raise DamageError(archive, "it is garbled or cut short") from error
    except OSError as error:
        raise JComposerError(f"Cannot unpack {archive} into {folder}: {_cause(error)}.") from error


def _cause(error: OSError) -> str:
    return f"{error.strerror} ({error.filename})" if error.filename else error.strerror or str(error)


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def _sniff(file: Path) -> Form | None:
    with file.open("rb") as stream:
        return form_of(stream.read(tarfile.BLOCKSIZE))


# Writing.


def _write_tar(stream: Stream, files: Iterable[tuple[str, Path]], sizes: Mapping[str, int]) -> None:
    for name in sizes:
        relative_path(name)
    declaration = json.dumps({"format_version": _FORMAT_VERSION, "sizes": dict(sizes)}).encode()
    write_member(stream, DECLARATION, len(declaration), io.BytesIO(declaration))
    awaited = dict(sizes)
    for name, path in files:
        if name not in awaited:
            raise Refused(f"{name!r} came twice, or was not declared")
        with path.open("rb") as file:
            write_member(stream, name, awaited.pop(name), file)
    if awaited:
        raise Refused(f"{min(awaited)!r} was declared, but never came")
    stream.write(bytes(tarfile.RECORDSIZE))


# Reading.


def _extract(stream: Stream, root: Path) -> Path:
    """Writes the files under `root`, and returns the folder there that holds the checkpoint."""
    awaited = None  # stays so for an archive that was made by hand
    for index, member in enumerate(read_members(stream)):
        if index == 0 and str(member.path) == DECLARATION:
            awaited = _read_declaration(stream, member.size)
            _require_room(root, sum(awaited.values()))
        elif awaited is not None:
            if awaited.pop(member.path, None) != member.size:
                raise Refused(f"it does not declare a further {str(member.path)!r} of {member.size:,} bytes")
            _write_file(stream, member, root)
        elif member.path.name == "composer_states.pt":
            raise Refused("it holds composer_states.pt, so it is a checkpoint of Composer's, not of jcomposer's")
        else:
            _require_room(root, member.size)
            if _is_litter(member.path):
                for _ in read_content(stream, member.size):
                    pass
            else:
                _write_file(stream, member, root)
    if awaited:
        raise Damaged
    while awaited is None and len(entries := list(root.iterdir())) == 1 and entries[0].is_dir():
        root = entries[0]
    return root


def _is_litter(path: PurePosixPath) -> bool:
    return path.name.startswith("._") or path.name in (".DS_Store", DECLARATION) or "__MACOSX" in path.parts


def _read_declaration(stream: Stream, size: int) -> dict[PurePosixPath, int]:
    if size > _MAX_DECLARATION:
        raise Refused(f"its list of contents takes {size:,} bytes, which no checkpoint's does")
    try:
        declaration = json.loads(b"".join(read_content(stream, size)))
        if declaration["format_version"] > _FORMAT_VERSION:
            raise Refused("it has a newer format. Upgrade jcomposer")
        sizes = {relative_path(name): length for name, length in declaration["sizes"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged from error
    if not all(type(length) is int and 0 <= length < 2**63 for length in sizes.values()):
        raise Damaged
    return sizes


def _require_room(root: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(root).free):
        raise Refused(f"it needs {size:,} bytes, and {root.parent} has {free:,} free. Make room there")


def _write_file(stream: Stream, member: Member, root: Path) -> None:
    path = root / member.path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.writelines(read_content(stream, member.size))
    except (FileExistsError, NotADirectoryError):
        raise Refused(f"{str(member.path)!r} collides with an earlier member") from None
