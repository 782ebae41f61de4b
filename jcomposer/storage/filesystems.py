"""Any of fsspec's file systems. Only its calls on one literal path are used: the others expand globs or hide errors."""

import contextlib
import functools
import posixpath
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from .credentials import redact
from .remote import Remote, deadline
from .retries import retrying
from .store import Sink
from .threads import in_order

__all__ = ["PART", "Filesystem"]

PART = 16 * 2**20  # bytes in one request

_USUAL_RATIO = 10  # of gzip; it only sets a deadline
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "created")


@dataclass(frozen=True)
class Filesystem(Remote):
    """A scheme that is registered with fsspec.

    Attributes:
        authority: What lies between `://` and the path: a bucket, or a host and perhaps a password.
        atomic: Whether the store itself shows a file only once it is whole.
    """

    scheme: str
    authority: str = field(repr=False)

    atomic: ClassVar[bool] = False

    def connect(self) -> Any:
        return self._build(self._kind(), **self._kind()._get_kwargs_from_urls(self._root))

    def show(self, path: str) -> str:
        return f"{redact(self._root)}/{path}" if path else redact(self._root)

    def size(self, path: str) -> int:
        return int(self._info(path)["size"])

    def version(self, path: str) -> str | None:
        info = self._info(path)
        return next((f"{info['size']} bytes, {info[key]}" for key in _VERSION_KEYS if info.get(key)), None)

    def children(self, path: str) -> dict[str, int | None]:
        address = self._address(path)
        try:
            entries = self._list(address)
        except (FileNotFoundError, NotADirectoryError) as error:
            self._confirm_missing(error)
            return {}
        return {
            posixpath.basename(entry["name"].rstrip("/")): int(entry["size"]) if entry["type"] == "file" else None
            for entry in entries
            if _depth(entry["name"]) > _depth(address)  # a file, and a folder's marker, list themselves
        }

    def fetch(self, path: str, sink: Sink) -> None:
        before = self._info(path)
        size = int(before["size"])
        if before.get("contentEncoding") == "gzip":  # GCS lists it packed, and hands it over unpacked and whole
            sink(self._call("cat_file", self._address(path), size=_USUAL_RATIO * size))
            return
        if size <= PART:  # one request, which sees one version even of a file that is being replaced
            data = self._call("cat_file", self._address(path), size=size)
            if len(data) != size and len(data) != self.size(path):
                raise ConnectionError(f"got {len(data)} of {size} bytes")
            sink(data)
            return

        def part(start: int) -> bytes:
            end = min(start + PART, size)
            data = self._call("cat_file", self._address(path), start=start, end=end, size=end - start)
            if len(data) != end - start:
                raise ConnectionError(f"got {start + len(data)} of {size} bytes")
            return data

        what = f"download {self.show(path)}"
        for data in in_order(lambda start: retrying(lambda: part(start), what), range(0, size, PART)):
            sink(data)
        after = self._info(path)
        if any(before.get(key) != after.get(key) for key in ("size", *_VERSION_KEYS)):
            raise ConnectionError("it was replaced during the transfer")

    def write(self, path: str, data: bytes, exclusive: bool) -> None:
        if exclusive:
            self._refuse_existing(path)  # for the stores that ignore the condition
        self._whole(path, len(data), lambda: self._put(path, data, exclusive))

    def upload(self, path: str, file: Path) -> None:
        if (size := file.stat().st_size) <= PART:
            self.write(path, file.read_bytes(), exclusive=False)
        else:
            self._whole(path, size, lambda: self._put_parts(path, file, size))

    def delete(self, path: str) -> None:
        self._info(path)  # given a folder, some would empty it, or remove the bucket
        self._call("rm_file", self._address(path))

    @property
    def _root(self) -> str:
        return f"{self.scheme}://{self.authority}"

    def _address(self, path: str) -> str:
        """`path` as the client knows it."""
        return f"{self.client._strip_protocol(self._root).rstrip('/')}/{path}".rstrip("/")

    def _kind(self) -> Any:
        import fsspec

        return fsspec.get_filesystem_class(self.scheme)

    def _settings(self) -> Hashable:
        return super()._settings(), self._kind()

    def _build(self, kind: Any, **options: Any) -> Any:
        return kind(skip_instance_cache=True, use_listings_cache=False, **options)

    def _call(self, method: str, *args: Any, size: int = 0, **options: Any) -> Any:
        from fsspec.asyn import sync

        if (client := self.client).async_impl:  # then a late request is cancelled, and not just left behind
            request = functools.partial(getattr(client, f"_{method}"), *args, **options)
            return sync(client.loop, request, timeout=deadline(size))
        return self._ask(lambda client: getattr(client, method)(*args, **options), size)

    def _info(self, path: str) -> Any:
        try:
            info = self._call("info", self._address(path))
        except (FileNotFoundError, NotADirectoryError) as error:
            self._confirm_missing(error)
            raise FileNotFoundError(path) from None
        if info["type"] != "file":
            raise FileNotFoundError(path)
        return info

    def _list(self, address: str) -> Any:
        return self._call("ls", address, detail=True)

    def _confirm_missing(self, error: OSError) -> None:
        """Raises if `error` means more than that a file is missing."""

    def _put(self, path: str, data: bytes, exclusive: bool) -> None:
        self._call("pipe_file", self._address(path), data, size=len(data), **({"mode": "create"} if exclusive else {}))

    def _put_parts(self, path: str, file: Path, size: int) -> None:
        self._call("put_file", str(file), self._address(path), size=size)

    def _whole(self, path: str, size: int, put: Callable[[], None]) -> None:
        """Gives `put` its folder, and removes what it leaves half written."""
        if self.atomic:
            return put()
        before = None
        with contextlib.suppress(FileNotFoundError):
            before = self.size(path)
        try:
            try:
                return put()
            except FileNotFoundError:
                self._call("makedirs", self._address(posixpath.dirname(path)), exist_ok=True)
                return put()
        except Exception as error:
            with contextlib.suppress(Exception):  # the first failure is the one to report
                if not isinstance(error, FileExistsError) and self.size(path) not in (before, size):
                    self.delete(path)
            raise


def _depth(address: str) -> int:
    return sum(map(bool, address.split("/")))
