"""Where a callback's files go: a folder, and on request a store or the trackers."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from ..core.paths import as_file_name
from ..storage import StorageError, locate
from ..storage.ownership import set_aside
from ..storage.urls import is_url, local
from ..utils.errors import require, warn
from ..utils.validation import expand_path
from .outputs import note_outputs
from .run import Run

__all__ = ["Outlet"]

_SUFFIXES = re.compile(r"((\.pt)?\.trace|\.json|\.gz|\.html)+$")


@dataclass(frozen=True)
class Outlet:
    """Each process writes its own files. Names may hold `{run_name}`, `{rank}`, `{epoch}` and `{batch}`.

    Attributes:
        remote: A URL, or else a name for the trackers that keep files. One that ends in a slash is a folder.
        overwrite: Whether a file replaces one of its name in `folder`, or gets a number.
    """

    folder: str | Path
    filename: str
    remote: str | None
    overwrite: bool

    def check(self, run: Run) -> None:
        """A mistake shows now, and not when the file is needed."""
        self.local_folder(run)
        for key, name in (("filename", self.filename), ("remote_file_name", self.remote)):
            if name is not None:
                locate(name, key, **_fields(run))
                is_own = "{rank}" in name or name.endswith("/") or run.world.size == 1
                require(is_own, key, "needs {rank}, since each process writes its own file.")

    def local_folder(self, run: Run) -> Path:
        return expand_path(self.folder, "folder", run_dir=str(run.folder), **_fields(run))

    def write(self, run: Run, suffix: str, data: bytes) -> Path | None:
        """A failure is only warned of, since the run matters more."""
        stem = self.local_folder(run) / _SUFFIXES.sub("", _filled(self.filename, run))
        paths = (Path(f"{stem}{f'.{count}' if count > 1 else ''}{suffix}") for count in itertools.count(1))
        path = next(path for path in paths if self.overwrite or not path.exists())
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            note_outputs(run, local(path))
        except (OSError, StorageError) as error:
            warn(f"Could not write {path}: {getattr(error, 'strerror', None) or error}.")
            return None
        if self.remote:
            is_folder = self.remote.endswith("/")
            name = self.remote if is_folder else _SUFFIXES.sub("", self.remote) + suffix
            try:
                if is_url(name):
                    target = locate(name, "remote_file_name", **_fields(run))
                    target = target / path.name if is_folder else target
                    if not self.overwrite:
                        set_aside(target)
                    target.upload(path)
                else:
                    run.log_file(path, _filled(name, run) + (path.name if is_folder else ""))
            except StorageError as error:
                warn(f"{error} The file is still at {path}.")
        return path


def _fields(run: Run) -> dict[str, str]:
    counts = {"rank": run.world.rank, "epoch": run.clock.epoch, "batch": run.step}
    return {"run_name": as_file_name(run.name)} | {name: str(count) for name, count in counts.items()}


def _filled(pattern: str, run: Run) -> str:
    return re.sub(r"\{(\w+)\}", lambda match: _fields(run)[match[1]], pattern)
