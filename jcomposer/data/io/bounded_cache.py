"""A folder of bounded size that processes share. A file that one of them has mapped is locked, and so stays."""

import contextlib
import hashlib
import json
import mmap
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ...utils.errors import JComposerError, at, require
from ...utils.validation import validate

__all__ = ["BoundedCache", "mapped", "parse_limit"]

_SUBFOLDER = "jcomposer-shards"
_OWN_NAME = re.compile(r"[0-9a-f]{32}\.(shard|draft)")
_LEAST_MAPPED = 2**20  # a map holds a file open, and a batch may need thousands of small ones


@dataclass(frozen=True)
class BoundedCache:
    """It keeps to a subfolder of `parent`, and there deletes only files with its own kind of name.

    Attributes:
        limit: In bytes. By default, half of what it could have on its disk.
    """

    parent: Path
    limit: int | None = None

    @property
    def folder(self) -> Path:
        return self.parent / _SUBFOLDER

    @contextlib.contextmanager
    def entry(self, key: list[Any]) -> Iterator["_Entry"]:
        """Other threads and processes that ask for the same one wait, so that only one of them fetches it."""
        name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
        with self.locked(name[:2]):  # a lock's file can never be deleted, so entries share a few
            yield _Entry(self, self.folder / f"{name}.shard")

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        with self.writing():
            (locks := self.folder / "locks").mkdir(parents=True, exist_ok=True)
            file = (locks / name).open("ab")
        with file:
            _lock(file, "LOCK_EX")
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"Cannot write to the cache in {self.parent}: {error.strerror}."
            raise JComposerError(f"{problem} Choose a writable folder with room, or lower cache_limit.") from None

    def make_room(self, size: int) -> bool:
        """Deletes the files that were opened longest ago. It needs the lock `room`."""
        files = {path: path.stat() for path in self.folder.iterdir() if _OWN_NAME.fullmatch(path.name)}
        used = sum(status.st_size for status in files.values())
        limit = (used + shutil.disk_usage(self.folder).free) // 2 if self.limit is None else self.limit
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if used + size <= limit:
                break
            with contextlib.suppress(BlockingIOError, PermissionError), path.open("r+b") as file:
                _lock(file, "LOCK_EX", "LOCK_NB")
                path.unlink()
                used -= files[path].st_size
        return used + size <= limit


@dataclass(frozen=True)
class _Entry:
    cache: BoundedCache
    path: Path

    def read(self) -> memoryview | None:
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            _lock(file, "LOCK_SH")
            with contextlib.suppress(PermissionError):  # another user's
                os.utime(self.path)
            return _content(file)
        return None

    def write(self, content: memoryview) -> memoryview:
        """The copy on the disk, or `content` itself if files that are in use leave no room."""
        draft = self.path.with_suffix(".draft")
        with self.cache.writing(), contextlib.ExitStack() as stack:
            with self.cache.locked("room"):
                for left_over in (draft, self.path):
                    left_over.unlink(missing_ok=True)
                if not self.cache.make_room(len(content)):
                    return content
                file = stack.enter_context(draft.open("x+b"))
                _lock(file, "LOCK_SH")
                file.truncate(len(content))  # so that it counts from now on
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            with self.cache.locked("room"):
                draft.rename(self.path)
            return _content(file)


def mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return _content(file)


def parse_limit(limit: int | str | None) -> int | None:
    """The bytes of the setting `cache_limit`, such as `50GB`."""
    if limit is None:
        return None
    from pydantic import ByteSize

    require(not str(limit).startswith("-"), "cache_limit", "must be a size, such as 50GB.")
    with at("cache_limit"):
        return int(validate(ByteSize, limit))


def _content(file: BinaryIO) -> memoryview:
    """A map keeps the file's lock for as long as it lives."""
    if os.fstat(file.fileno()).st_size >= _LEAST_MAPPED:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    file.seek(0)
    return memoryview(file.read())


def _lock(file: BinaryIO, *flags: str) -> None:
    import fcntl  # which Windows lacks

    fcntl.flock(file, sum(getattr(fcntl, flag) for flag in flags))
