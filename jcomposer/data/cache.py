"""Local copies of remote shards, and the indexes of all shards."""

import contextlib
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import JComposerError
from ..storage import Location
from ..storage.disk import replacing
from ..storage.threads import in_order
from .download import showing_progress
from .files import reading

__all__ = ["Cache"]

_INDEX_FORMAT = 1


@dataclass(frozen=True)
class Cache:
    """A folder that runs share, and that may be deleted whenever none is at work."""

    given: Path | None = None

    @property
    def folder(self) -> Path:
        return self.given or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jcomposer", "shards")

    def files(self, shards: Sequence[Location]) -> list[Path]:
        """Where each can be read. A remote one is fetched, unless there is a copy of its address and size."""
        remote = [shard for shard in shards if not shard.local]
        with reading(self.folder):
            sizes = dict(zip(remote, in_order(Location.size, remote, width=16), strict=True))
            paths = {shard: shard.local or self._path("shard", str(shard), sizes[shard]) for shard in shards}
            if missing := [shard for shard in remote if not paths[shard].exists()]:
                self.folder.mkdir(parents=True, exist_ok=True)
                with _alone_in(self.folder):  # another process may be fetching the same ones
                    self._fetch({shard: paths[shard] for shard in missing if not paths[shard].exists()}, sizes)
        return [paths[shard] for shard in shards]

    def index(self, file: Path, build: Callable[[], Any]) -> Any:
        """What `build` finds in `file`, which is kept as JSON until the file changes."""
        status = file.stat()
        path = self._path("json", str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns, _INDEX_FORMAT)
        with contextlib.suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        index = build()
        with contextlib.suppress(OSError), replacing(path) as out:  # without a cache, each start only takes longer
            out.write(json.dumps(index).encode())
        return index

    def _path(self, suffix: str, *key: str | int) -> Path:
        return self.folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.{suffix}"

    def _fetch(self, paths: dict[Location, Path], sizes: dict[Location, int]) -> None:
        needed, free = sum(sizes[shard] for shard in paths), shutil.disk_usage(self.folder).free
        if needed > free:
            raise JComposerError(
                f"The shards need {needed / 1e9:,.1f} GB in {self.folder}, which has {free / 1e9:,.1f} GB free. "
                "Set cache_dir to a larger disk, or mount the store as a folder."
            )
        if paths:
            with showing_progress(f"Fetching {len(paths)} shards into {self.folder}", needed) as advance:
                list(in_order(lambda shard: shard.download(paths[shard], advance), paths))


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Only saves work: a copy appears whole, with or without the lock."""
    with (folder / ".lock").open("a") as lock:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield
