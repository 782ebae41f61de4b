"""What each kind of storage must provide. `Location` adds the retries and the errors."""

import abc
import posixpath
from collections.abc import Callable
from pathlib import Path

__all__ = ["CHUNK", "TIMEOUT", "Sink", "Store"]

CHUNK = 2**20  # bytes that a stream moves at once
TIMEOUT = 60.0  # seconds that a server may stay silent

Sink = Callable[[bytes], object]


class Store(abc.ABC):
    """A tree of files, such as a bucket. Subclasses are frozen dataclasses that connect on first use.

    A path is relative to the root, with `/` between its names. Each method makes one attempt, and raises
    `FileNotFoundError` only when the store has said that the file is not there.
    """

    @abc.abstractmethod
    def show(self, path: str) -> str:
        """The address, without credentials."""

    @abc.abstractmethod
    def size(self, path: str) -> int:
        """A folder counts as missing."""

    @abc.abstractmethod
    def children(self, path: str) -> dict[str, int | None]:
        """Sizes by name, with None for what is not a file. Empty unless `path` is a folder."""

    @abc.abstractmethod
    def fetch(self, path: str, sink: Sink) -> None:
        """Gives `sink` the whole file, piece by piece, or raises."""

    @abc.abstractmethod
    def write(self, path: str, data: bytes, exclusive: bool) -> None: ...

    @abc.abstractmethod
    def upload(self, path: str, file: Path) -> None: ...

    @abc.abstractmethod
    def delete(self, path: str) -> None: ...

    def version(self, path: str) -> str | None:
        """What changes whenever the file does, such as an ETag, if the store has such a thing."""
        return None

    def identify(self, path: str) -> str:
        """What tells this file from any other. It may hold a secret."""
        return self.show(path)

    def quote(self, name: str) -> str:
        """How paths spell `name`."""
        return name

    def unquote(self, name: str) -> str:
        return name

    def files(self, path: str) -> dict[str, int]:
        found: dict[str, int] = {}
        for name, size in self.children(path).items():
            if size is None:
                found |= {f"{name}/{below}": size for below, size in self.files(posixpath.join(path, name)).items()}
            else:
                found[name] = size
        return found
