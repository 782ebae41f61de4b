"""Unity Catalog volumes, through the Databricks SDK."""

import contextlib
import io
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from . import store
from .remote import Remote
from .retries import StorageError

__all__ = ["Volume"]


@dataclass(frozen=True)
class Volume(Remote):
    root: str  # /Volumes/<catalog>/<schema>/<volume>

    module, extra, variables = "databricks.sdk", "databricks", ("DATABRICKS_",)

    def connect(self) -> Any:
        from databricks.sdk import WorkspaceClient
        from databricks.sdk.config import Config

        config = Config(http_timeout_seconds=store.TIMEOUT, retry_timeout_seconds=int(store.TIMEOUT / 2))
        return WorkspaceClient(config=config).files

    def show(self, path: str) -> str:
        return f"dbfs:{self._address(path)}"

    def size(self, path: str) -> int:
        from databricks.sdk.errors import NotFound

        if path:
            with contextlib.suppress(NotFound):
                return int(self._ask(lambda files: files.get_metadata(self._address(path))).content_length)
        self._confirm_volume()
        raise FileNotFoundError(path)

    def children(self, path: str) -> dict[str, int | None]:
        from databricks.sdk.errors import NotFound

        try:
            entries = self._ask(lambda files: list(files.list_directory_contents(self._address(path))))
        except NotFound:
            self._confirm_volume()
            return {}
        return {entry.name: None if entry.is_directory else entry.file_size or 0 for entry in entries}

    def fetch(self, path: str, sink: store.Sink) -> None:
        size, got = self.size(path), 0
        response = self._ask(lambda files: files.download(self._address(path)))
        with response.contents as source:
            while chunk := source.read(store.CHUNK):
                got += len(chunk)
                sink(chunk)
        if got != size and got != self.size(path):
            raise ConnectionError(f"got {got} of {size} bytes")

    def write(self, path: str, data: bytes, exclusive: bool) -> None:
        self._put(path, io.BytesIO(data), len(data), exclusive)

    def upload(self, path: str, file: Path) -> None:
        with file.open("rb") as source:
            self._put(path, source, file.stat().st_size, exclusive=False)

    def delete(self, path: str) -> None:
        self.size(path)
        self._ask(lambda files: files.delete(self._address(path)))

    def _address(self, path: str) -> str:
        return posixpath.join(self.root, path).rstrip("/")

    def _put(self, path: str, source: BinaryIO, size: int, exclusive: bool) -> None:
        from databricks.sdk.errors import AlreadyExists, NotFound, ResourceAlreadyExists

        try:
            self._ask(lambda files: files.upload(self._address(path), source, overwrite=not exclusive), size)
        except (AlreadyExists, ResourceAlreadyExists):
            raise FileExistsError(path) from None
        except NotFound:
            raise FileNotFoundError(path) from None

    def _confirm_volume(self) -> None:
        from databricks.sdk.errors import NotFound

        try:
            self._ask(lambda files: files.get_directory_metadata(self.root))
        except NotFound:
            raise StorageError(f"The volume {self.show('')} does not exist. Check its name, or create it.") from None
