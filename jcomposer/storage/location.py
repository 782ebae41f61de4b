"""A file or a folder, wherever it is kept."""

import contextlib
import errno
import functools
import hashlib
import io
import os
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ..utils.errors import JComposerError, printable
from .disk import Disk, replacing
from .retries import StorageError, retrying
from .store import Store

__all__ = ["Location"]

T = TypeVar("T")


@functools.total_ordering
@dataclass(frozen=True, repr=False)
class Location:
    """Made by `locate`, with no I/O. Any thread may use it.

    A file that is known to be absent is a `FileNotFoundError`. Any other failure is retried if it may pass, and is
    then a `StorageError`, so a store that is down or forbidden never looks empty.
    """

    _store: Store
    _path: str

    @property
    def local(self) -> Path | None:
        """The absolute path, if this is on a file system."""
        return Path(str(self)) if isinstance(self._store, Disk) else None

    @property
    def name(self) -> str:
        return self._store.unquote(posixpath.basename(self._path))

    @property
    def parent(self) -> "Location":
        """The root of a disk, bucket or host is its own parent."""
        return Location(self._store, posixpath.dirname(self._path))

    @property
    def digest(self) -> str:
        """The same for one file under a renewed signature, and another for a URL that differs only in its query."""
        return hashlib.sha256(self._store.identify(self._path).encode(errors="surrogateescape")).hexdigest()

    def __truediv__(self, name: str) -> "Location":
        """Always lies below this one, so that a name from a downloaded file cannot lead elsewhere."""
        names = [part for part in f"{self._path}/{self._store.quote(name)}".split("/") if part not in ("", ".")]
        if ".." in names:
            raise StorageError(printable(f"'{name}' leads out of {self}. Use a name without '..'."))
        return Location(self._store, "/".join(names))

    def __str__(self) -> str:
        return self._store.show(self._path)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __lt__(self, other: "Location") -> bool:
        return str(self) < str(other)

    def exists(self) -> bool:
        """Whether this is a file."""
        try:
            self.size()
        except FileNotFoundError:
            return False
        return True

    def names(self) -> list[str]:
        """The files and folders directly in it, sorted, and never from a cache."""
        return sorted(retrying(lambda: self._store.children(self._path), f"list {self}"))

    def files(self) -> dict[str, int]:
        """The sizes of all files below it, by relative path. Links to folders are not followed."""
        return dict(sorted(retrying(lambda: self._store.files(self._path), f"list {self}").items()))

    def size(self) -> int:
        return self._reading(lambda: self._store.size(self._path), f"look up {self}")

    def version(self) -> str | None:
        """What changes whenever the file does, such as an ETag. None where the store cannot tell."""
        return self._reading(lambda: self._store.version(self._path), f"look up {self}")

    def read(self) -> bytes:
        def attempt() -> bytes:
            buffer = io.BytesIO()
            self._store.fetch(self._path, buffer.write)
            return buffer.getvalue()

        return self._reading(attempt, f"read {self}")

    def head(self, count: int) -> bytes:
        """Its first `count` bytes. The transfer ends there, though a bucket has parts under way, and MLflow all."""

        def attempt() -> bytes:
            start = bytearray()

            def sink(chunk: bytes) -> None:
                start.extend(chunk)
                if len(start) >= count:
                    raise _Enough

            with contextlib.suppress(_Enough):
                self._store.fetch(self._path, sink)
            return bytes(start[:count])

        return self._reading(attempt, f"read {self}")

    def download(self, file: Path, progress: Callable[[int], None] | None = None) -> None:
        """Streams it to `file`, which appears only when whole.

        Args:
            progress: Gets the number of new bytes. They add up to the size, also when a transfer starts over.
        """
        reported = 0

        def attempt() -> None:
            def sink(chunk: bytes) -> None:
                nonlocal reported
                out.write(chunk)
                if progress and (new := out.tell() - reported) > 0:
                    reported += new
                    progress(new)

            with replacing(file) as out:
                self._store.fetch(self._path, sink)

        self._reading(attempt, f"download {self} to {file}")

    def write(self, data: bytes, *, exclusive: bool = False) -> None:
        """Whole or not at all, and durably.

        Args:
            exclusive: Raise `FileExistsError` rather than replace a file. Of several writers at once only one wins on
                a disk, S3, GCS, Azure, OCI and Databricks volumes. The others look first and then write.
        """
        repeated = False

        def attempt() -> None:
            nonlocal repeated
            may_be_ours, repeated = repeated, True  # a write can land although its answer is lost
            try:
                self._store.write(self._path, data, exclusive)
            except FileExistsError:
                if not exclusive:
                    raise NotADirectoryError("one of its folders is a file") from None
                if not (may_be_ours and self.read() == data):
                    raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(self)) from None

        self._writing(attempt, f"write {self}")

    def upload(self, file: Path) -> None:
        """Copies `file` here, whole or not at all, in bounded memory. It must not change meanwhile."""
        file.stat()  # the only thing that can be missing
        self._writing(lambda: self._store.upload(self._path, file), f"upload {file.name} to {self}")

    def delete(self) -> None:
        """Removes a file, or an empty folder on a disk. Anything else is left alone."""
        with contextlib.suppress(FileNotFoundError):
            retrying(lambda: self._store.delete(self._path), f"delete {self}")

    def _reading(self, action: Callable[[], T], what: str) -> T:
        try:
            return retrying(action, what)
        except FileNotFoundError:  # the client's own may quote a signed URL
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None

    def _writing(self, action: Callable[[], None], what: str) -> None:
        try:
            retrying(action, what)
        except FileNotFoundError:
            raise StorageError(f"Could not {what}: its bucket or folder does not exist. Create it.") from None


class _Enough(JComposerError):
    """Ends a download."""
