"""The local file system, with writes that survive a power cut."""

import contextlib
import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .store import CHUNK, Sink, Store

__all__ = ["Disk", "cache_folder", "replacing", "sync"]

_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM)  # as FUSE, SMB and FAT mounts answer


@dataclass(frozen=True)
class Disk(Store):
    anchor: str = "/"

    def show(self, path: str) -> str:
        return str(self._file(path))

    def size(self, path: str) -> int:
        with contextlib.suppress(NotADirectoryError):
            if stat.S_ISREG((found := self._file(path).stat()).st_mode):
                return found.st_size
        raise FileNotFoundError(path)

    def version(self, path: str) -> str:
        return f"{self.size(path)} bytes, changed at {self._file(path).stat().st_mtime_ns}"

    def children(self, path: str) -> dict[str, int | None]:
        try:
            names = [child.name for child in self._file(path).iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return {}
        sizes: dict[str, int | None] = dict.fromkeys(names)
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                sizes[name] = self.size(str(Path(path, name)))
        return sizes

    def files(self, path: str) -> dict[str, int]:
        found = {}
        for name, size in self.children(path).items():
            if size is not None:
                found[name] = size
            elif not (folder := self._file(path) / name).is_symlink():  # a link may loop, or lead to others' files
                found |= {f"{name}/{below}": size for below, size in self.files(str(folder)).items()}
        return found

    def fetch(self, path: str, sink: Sink) -> None:
        self.size(path)  # opening a pipe would block
        with self._file(path).open("rb") as source:
            while chunk := source.read(CHUNK):
                sink(chunk)

    def write(self, path: str, data: bytes, exclusive: bool) -> None:
        with replacing(self._file(path), exclusive=exclusive) as out:
            out.write(data)

    def upload(self, path: str, file: Path) -> None:
        with file.open("rb") as source, replacing(self._file(path)) as out:
            shutil.copyfileobj(source, out, CHUNK)

    def delete(self, path: str) -> None:
        file = self._file(path)
        try:
            (file.rmdir if stat.S_ISDIR(file.lstat().st_mode) else file.unlink)()
            sync(file.parent)  # so that a marker is gone for good before the files that it vouches for
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY, errno.EEXIST):
                raise

    def _file(self, path: str) -> Path:
        return Path(self.anchor, path)


@contextlib.contextmanager
def replacing(file: Path, *, exclusive: bool = False) -> Iterator[BinaryIO]:
    """A stream that becomes `file` once it is complete and on the disk."""
    _make_folder(file.parent)
    draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        (_claim if exclusive else Path.replace)(draft, file)
    finally:
        draft.unlink(missing_ok=True)
    sync(file.parent)


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jcomposer", name).expanduser()


def _claim(draft: Path, file: Path) -> None:
    try:
        file.hardlink_to(draft)  # unlike a rename, it refuses to replace, also on NFS
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        file.touch(exist_ok=False)  # as exclusive, but empty for a moment
        draft.replace(file)


def _make_folder(folder: Path) -> None:
    if folder.is_dir():
        return
    _make_folder(folder.parent)
    try:
        folder.mkdir(exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(f"{folder} is not a folder") from None
    sync(folder.parent)


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk, wherever the file system can."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # one may write to a folder that one cannot read
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
