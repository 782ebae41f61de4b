"""Local copies of remote shards, and what is costly to work out from any: indexes and tokens."""

import contextlib
import hashlib
import json
import shutil
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...storage import Location
from ...storage.disk import cache_folder, replacing, sync
from ...storage.progress import showing_progress
from ...storage.threads import in_order
from ...utils.errors import JComposerError
from .files import reading

__all__ = ["Cache"]

_INDEX_FORMAT = 2
_SIZES = "sizes.json"


@dataclass(frozen=True)
class Cache:
    """A folder that runs share, and that may be deleted whenever none is at work."""

    given: Path | str | None = None

    @property
    def folder(self) -> Path:
        return Path(self.given or cache_folder("shards"))

    def files(self, shards: Sequence[Location]) -> list[Path]:
        """Where each can be read. A remote one is fetched, unless its store tells that a copy is still current."""
        remote = [shard for shard in shards if not shard.local]
        with reading(self.folder):
            sizes = dict(zip(remote, in_order(Location.size, remote, width=16), strict=True))
            versions = dict(zip(remote, in_order(Location.version, remote, width=16), strict=True))
            paths = {
                shard: shard.local or self._path("shard", shard.digest, sizes[shard], versions[shard])
                for shard in shards
            }

            def missing() -> dict[Location, Path]:
                return {shard: paths[shard] for shard in remote if not (versions[shard] and paths[shard].exists())}

            if missing():
                with _lock(self.folder / ".lock"):  # another process may be fetching the same ones
                    self._fetch(missing(), sizes)
        return [paths[shard] for shard in shards]

    def index(self, file: Path, build: Callable[[], Any]) -> Any:
        """What `build` finds in `file`, which is kept as JSON until the file changes."""
        status = file.stat()
        return self.remembered(
            [str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns, _INDEX_FORMAT], build
        )

    def remembered(self, key: list[Any], build: Callable[[], Any]) -> Any:
        """What `build` returns, which is kept as JSON."""
        path = self._path("json", *key)
        with contextlib.suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        built = build()
        with contextlib.suppress(OSError), replacing(path) as out:  # without a cache, each start only takes longer
            out.write(json.dumps(built).encode())
        return built

    def entry(self, key: list[Any], build: Callable[[Path], None]) -> Path:
        """A folder that `build` fills once, while other processes wait. It appears whole, or not at all."""
        path = self._path("entry", *key)
        if _is_whole(path):
            return path
        try:
            with _lock(path.with_suffix(".lock")):
                if not _is_whole(path):
                    _build(path, build)
        except OSError as error:
            problem = f"Cannot write to the cache in {self.folder}: {error.strerror}"
            raise JComposerError(f"{problem}. Set cache_dir to a writable folder with room.") from None
        return path

    def _path(self, suffix: str, *key: Any) -> Path:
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


def _is_whole(entry: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return all((entry / name).stat().st_size == size for name, size in json.loads((entry / _SIZES).read_text()))
    return False


def _build(entry: Path, build: Callable[[Path], None]) -> None:
    for left_over in entry.parent.glob(f"{entry.stem}.*.draft"):  # by a killed process
        shutil.rmtree(left_over, ignore_errors=True)
    (draft := entry.with_suffix(f".{uuid.uuid4().hex}.draft")).mkdir()
    try:
        build(draft)
        sizes = [(file.name, file.stat().st_size) for file in draft.iterdir()]
        for name, _ in sizes:
            sync(draft / name)
        with replacing(draft / _SIZES) as out:
            out.write(json.dumps(sizes).encode())
        if not _is_whole(entry):  # on some mounts a lock holds only within one machine
            shutil.rmtree(entry, ignore_errors=True)  # a cleaner may have taken only some of its files
            draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _lock(file: Path) -> contextlib.AbstractContextManager[Any]:
    from filelock import FileLock  # slow to import, and a warm cache needs no lock

    file.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(file)
