"""MLflow's artifacts, through whichever of its repositories holds them."""

import contextlib
import posixpath
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .credentials import redact
from .remote import Remote
from .retries import StorageError
from .store import CHUNK, Sink

__all__ = ["Artifacts"]


@dataclass(frozen=True)
class Artifacts(Remote):
    root: str = field(repr=False)

    module, extra, variables = "mlflow", "mlflow", ("MLFLOW_", "DATABRICKS_")

    def connect(self) -> Any:
        from mlflow import MlflowClient
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        if self.root.startswith("runs:/"):  # whose own repository would search the run's models on each listing
            return get_artifact_repository(MlflowClient().get_run(self.root.removeprefix("runs:/")).info.artifact_uri)
        return get_artifact_repository(self.root)

    def show(self, path: str) -> str:
        return posixpath.join(redact(self.root), path)

    def size(self, path: str) -> int:
        folder, name = posixpath.split(self._checked(path))
        if (size := self.children(folder).get(name)) is None:
            raise FileNotFoundError(path)
        return size

    def children(self, path: str) -> dict[str, int | None]:
        entries = self._ask(lambda repository: repository.list_artifacts(self._checked(path) or None))
        return {posixpath.basename(entry.path): None if entry.is_dir else entry.file_size or 0 for entry in entries}

    def fetch(self, path: str, sink: Sink) -> None:
        size = self.size(path)
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "copy")
            # What every repository implements. `download_artifacts` adds a progress bar, and flattens the errors.
            self._ask(lambda repository: repository._download_file(path, str(copy)), size)
            if (got := copy.stat().st_size) != size and got != self.size(path):
                raise ConnectionError(f"got {got} of {size} bytes")
            with copy.open("rb") as source:
                while chunk := source.read(CHUNK):
                    sink(chunk)

    def write(self, path: str, data: bytes, exclusive: bool) -> None:
        if exclusive:
            self._refuse_existing(path)
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "data")).write_bytes(data)
            self.upload(path, file)

    def upload(self, path: str, file: Path) -> None:
        parent, name = posixpath.split(self._checked(path))
        with tempfile.TemporaryDirectory() as folder:
            (link := Path(folder, name)).symlink_to(file.absolute())  # an artifact is named after its source
            self._ask(lambda repository: repository.log_artifact(str(link), parent or None), file.stat().st_size)

    def delete(self, path: str) -> None:
        self.size(path)  # given a folder, it would empty it
        self._ask(lambda repository: repository.delete_artifacts(path))
        with contextlib.suppress(FileNotFoundError):
            self.size(path)  # Databricks' repository does nothing, and says nothing
            raise StorageError(f"MLflow cannot delete {self.show(path)}. Delete it there, or choose another store.")

    def _checked(self, path: str) -> str:
        if re.search(r"[#?]|%[0-9a-fA-F]{2}", path):  # it would go into a URL unquoted, and name another file
            raise StorageError(f"MLflow cannot hold {self.show(path)}. Choose a name without '#', '?' and '%'.")
        return path
