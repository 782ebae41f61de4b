"""Finds a data set's files in a folder or an archive, and reads them without unpacking to disk."""

import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from ...storage import tars
from ...storage.compression import decompressed, is_compressed, is_tar
from ...utils.errors import JComposerError
from .files import File, gunzip, is_stray, list_folder, read_file, reading
from .limits import check_size

__all__ = ["Search"]

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")


@dataclass(frozen=True)
class Search:
    """Looks for one split of a data set, in the folders and archives that are `named` for it.

    Attributes:
        layouts: For each format, best first, the names of the split's files and those of the other split's.
    """

    layouts: Sequence[tuple[Sequence[str], Sequence[str]]]
    named: re.Pattern[str]

    def read(self, datadir: Path) -> list[File] | None:
        """The split's files, all from one folder, or None if `datadir` has no trace of the data set."""
        with reading(datadir):
            if not datadir.is_dir():
                return self._read_archive(datadir) if datadir.exists() else None
            paths = list(self._walk(datadir, depth=3))
        if chosen := self._choose(datadir, paths):
            return [read_file(path) for path in chosen]
        archives = [path for path in paths if path.name.lower().endswith(_ARCHIVE_SUFFIXES)]
        archives.sort(key=lambda path: "bin" not in path.name.lower())  # CIFAR's binary before its pickles
        return next(filter(None, map(self._read_archive, archives)), None)

    def _walk(self, folder: Path, depth: int) -> Iterator[Path]:
        """Only likely names are looked at, since `folder` may be a whole home directory."""
        for path in list_folder(folder):
            if self.named.match(path.name) or path.name.lower() == "raw" or self._layout_of(path) is not None:
                if not path.is_dir():
                    yield path
                elif depth:
                    yield from self._walk(path, depth - 1)

    def _read_archive(self, archive: Path) -> list[File] | None:
        wanted, contents = {_spelling(name) for names, _ in self.layouts for name in names}, {}
        with reading(archive):
            for name, size, chunks in _members(archive):
                member = PurePath(name.replace("\\", "/").lstrip("/"))
                if any(map(is_stray, member.parts)):
                    continue
                contents[path := archive / member] = b""
                if _spelling(path) in wanted:
                    check_size(size, path)
                    contents[path] = b"".join(chunks)
        return [File(path, gunzip(contents[path], str(path))) for path in self._choose(archive, contents)] or None

    def _choose(self, root: Path, paths: Collection[Path]) -> list[Path]:
        # Either split's files claim a folder, so that the two splits never come from different ones.
        found = {(layout, path.parent) for path in paths if (layout := self._layout_of(path)) is not None}
        if not found:
            return []
        detours = {folder: self._detour(folder.relative_to(root)) for _, folder in sorted(found)}
        layout, folder = min(found, key=lambda at: (len(detours[at[1]]), at[0], len(at[1].parts), at[1]))
        for other, detour in detours.items():
            if len(detour) == len(detours[folder]) and detour != detours[folder]:
                fix = "Point datadir at the folder of just one."
                raise JComposerError(f"{root} holds more than one data set, such as {other}. {fix}")
        # In reverse, so that a plain file overwrites its gzipped twin.
        present = {_spelling(path): path for path in sorted(paths, reverse=True) if path.parent == folder}
        names, _ = self.layouts[layout]
        if missing := [name for name in names if _spelling(name) not in present]:
            fix = "Add what is missing, or download into an empty datadir."
            raise JComposerError(f"{folder} lacks {', '.join(missing)}. {fix}")
        return [present[_spelling(name)] for name in names]

    def _layout_of(self, path: Path) -> int | None:
        holds = [_spelling(path) in map(_spelling, [*names, *others]) for names, others in self.layouts]
        return holds.index(True) if any(holds) else None

    def _detour(self, folder: Path) -> list[str]:
        """The parts of `folder` that are not named for this data set, and so may mean another."""
        parts = folder.parts[:-1] if folder.name.lower() == "raw" and folder.parent.name else folder.parts
        return [part for part in parts if not self.named.match(part)]


def _spelling(path: PurePath | str) -> str:
    """The same for every spelling of a file's name, such as `A.idx` and `a-idx.gz`."""
    return PurePath(path).name.lower().removesuffix(".gz").replace(".", "-")


def _members(archive: Path) -> Iterator[tuple[str, int, Iterator[bytes]]]:
    """Each file's name, size and content, which is read only if it is asked for."""
    with archive.open("rb") as file:
        if (start := file.read(512)).startswith(b"PK"):
            yield from _zip_members(archive)
        elif is_tar(start) or is_compressed(start):
            with decompressed(file, archive) as stream:
                plain = filter(tars.is_plain, tars.members(stream))
                yield from ((member.name, member.size, tars.content(stream, member)) for member in plain)
        else:
            fix = "Point datadir at one, or at the data's folder."
            raise JComposerError(f"{archive} is not a whole tar or zip archive. {fix}")


def _zip_members(archive: Path) -> Iterator[tuple[str, int, Iterator[bytes]]]:
    def content(member: zipfile.ZipInfo) -> Iterator[bytes]:
        try:
            yield zipped.read(member)
        except RuntimeError as error:
            problem = "is encrypted, or compressed in a way that Python cannot read"
            raise JComposerError(f"{archive} {problem}. Unpack it first.") from error
        except (ValueError, OverflowError) as error:  # `zipfile` trusts the numbers in a header
            raise zipfile.BadZipFile from error

    try:
        zipped = zipfile.ZipFile(archive)
    except (ValueError, OverflowError, MemoryError, NotImplementedError) as error:
        raise zipfile.BadZipFile from error
    with zipped:
        yield from ((each.filename, each.file_size, content(each)) for each in zipped.infolist() if not each.is_dir())
