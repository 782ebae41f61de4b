"""Finds a data set's files in a folder or an archive, and reads them without unpacking to disk."""

import re
import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple

from ...utils.errors import JComposerError
from .files import File, gunzip, is_stray, list_folder, read_file, reading, reading_archive, tar_members
from .limits import check_size

__all__ = ["Search", "SplitFiles"]

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")


class SplitFiles(NamedTuple):
    """The names of each split's files in one format of a data set."""

    train: tuple[str, ...]
    test: tuple[str, ...]

    def names(self, train: bool) -> tuple[str, ...]:
        return self.train if train else self.test

    def holds(self, path: PurePath) -> bool:
        return _spelling(path) in map(_spelling, self.train + self.test)


@dataclass(frozen=True)
class Search:
    """Where a data set may lie: its `layouts`, best first, in folders or archives `named` for it."""

    layouts: tuple[SplitFiles, ...]
    named: re.Pattern[str]

    def read(self, datadir: Path, train: bool) -> list[File] | None:
        """One split's files, all from one folder, or None if `datadir` has no trace of the data set."""
        with reading(datadir):
            if not datadir.exists():
                return None
            if not datadir.is_dir():
                return self._read_archive(datadir, train)
            paths = list(self._walk(datadir, depth=3))
        if chosen := self._choose(datadir, paths, train):
            return [read_file(path) for path in chosen]
        archives = [path for path in paths if self._is_own_archive(path)]
        archives.sort(key=lambda path: "bin" not in path.name.lower())  # Binary before pickle.
        return next(filter(None, (self._read_archive(path, train) for path in archives)), None)

    def _is_own_archive(self, path: Path) -> bool:
        return bool(self.named.match(path.name)) and path.name.lower().endswith(_ARCHIVE_SUFFIXES)

    def _walk(self, folder: Path, depth: int) -> Iterator[Path]:
        # Only likely names are looked at, since `folder` may be a whole home directory.
        for path in list_folder(folder):
            likely = self.named.match(path.name) or path.name.lower() == "raw"
            if not (likely or any(layout.holds(path) for layout in self.layouts)):
                continue
            if not path.is_dir():
                yield path
            elif depth:
                yield from self._walk(path, depth - 1)

    def _read_archive(self, archive: Path, train: bool) -> list[File] | None:
        wanted = {_spelling(name) for layout in self.layouts for name in layout.names(train)}
        paths, files = [], {}
        with reading_archive(archive):
            for name, read in _members(archive):
                member = PurePath(name.replace("\\", "/").lstrip("/"))
                if not any(map(is_stray, member.parts)):
                    paths.append(path := archive / member)
                    if _spelling(path) in wanted:
                        files[path] = read()
        chosen = self._choose(archive, paths, train)
        return [File(path, gunzip(files[path], str(path))) for path in chosen] or None

    def _choose(self, root: Path, paths: Collection[Path], train: bool) -> list[Path]:
        # Either split's files claim a folder, so that the two splits never come from different ones.
        found = [(layout, path.parent) for layout in self.layouts for path in paths if layout.holds(path)]
        if not found:
            return []
        detours = {folder: self._detour(folder.relative_to(root)) for _, folder in found}
        shortest = min(detours.values(), key=len)
        for folder, detour in detours.items():
            if len(detour) == len(shortest) and detour != shortest:
                raise JComposerError(
                    f"{root} holds more than one data set, such as {folder}. Point datadir at the folder of just one."
                )
        layout, folder = min(
            ((layout, folder) for layout, folder in found if detours[folder] == shortest),
            key=lambda place: (self.layouts.index(place[0]), len(place[1].parts), place[1]),
        )
        return _pick(layout.names(train), folder, paths)

    def _detour(self, folder: Path) -> list[str]:
        """The parts of `folder` that are not named for this data set, and so may mean another."""
        parts = folder.parts[:-1] if folder.name.lower() == "raw" and folder.parent.name else folder.parts
        return [part for part in parts if not self.named.match(part)]


def _spelling(path: PurePath | str) -> str:
    """The same for every spelling of a file's name, such as `A.idx` and `a-idx.gz`."""
    return PurePath(path).name.lower().removesuffix(".gz").replace(".", "-")


def _pick(names: Collection[str], folder: Path, paths: Iterable[Path]) -> list[Path]:
    # In reverse, so that a plain file overwrites its gzipped twin.
    present = {_spelling(path): path for path in sorted(paths, reverse=True) if path.parent == folder}
    if missing := [name for name in names if _spelling(name) not in present]:
        raise JComposerError(
            f"{folder} lacks {', '.join(missing)}. Add what is missing, or download into an empty datadir."
        )
    return [present[_spelling(name)] for name in names]


def _members(archive: Path) -> Iterator[tuple[str, Callable[[], bytes]]]:
    """Each file's name and a function that reads it, in the order they are stored."""
    with archive.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"
    return _zip_members(archive) if is_zip else _tar_members(archive)


def _zip_members(archive: Path) -> Iterator[tuple[str, Callable[[], bytes]]]:
    def read(member: zipfile.ZipInfo) -> bytes:
        check_size(member.file_size, archive / member.filename)
        try:
            return zipped.read(member)
        except RuntimeError as error:
            raise JComposerError(
                f"{archive} is encrypted, or compressed in a way that Python cannot read. Unpack it first."
            ) from error

    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            if not member.is_dir():
                yield member.filename, partial(read, member)


def _tar_members(archive: Path) -> Iterator[tuple[str, Callable[[], bytes]]]:
    def read(member: tarfile.TarInfo) -> bytes:
        check_size(member.size, archive / member.name)
        return stream.read() if (stream := tar.extractfile(member)) else b""

    if not tarfile.is_tarfile(archive):
        raise JComposerError(
            f"{archive} is not a whole tar or zip archive. Point datadir at one, or at the data's folder."
        )
    with tarfile.open(archive) as tar:
        yield from ((member.name, partial(read, member)) for member in tar_members(tar) if member.isfile())
        # The checksum comes after the last member, and is only checked on reaching it.
        while tar.fileobj and tar.fileobj.read(1 << 20):
            pass
