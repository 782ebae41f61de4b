"""Saving in the background. Each process writes its own shards, and the first commits once all are safe."""

import contextlib
import dataclasses
import functools
import shutil
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..core.model.variables import Variables
from ..core.step.state import TrainState
from ..parallel import World
from ..storage import Location
from ..storage.disk import sync
from ..storage.ownership import set_aside
from ..storage.retries import retrying
from ..utils.errors import JComposerError, RunError
from .archives import pack
from .arrays import write_arrays
from .directory import CheckpointDirectory
from .manifest import MANIFEST, Manifest, describe_file
from .pieces import Piece, copy_to_host, in_parts, named_leaves, signature
from .reader import HISTORY, Checkpoint
from .retention import Retention

__all__ = ["Writer"]

_TO_PACK = ".packing"  # while an archive of that name may still be an earlier step's
_SECONDS_FOR_A_PEER = 6 * 3600  # its upload may be slow; a dead one is found by its missing heartbeat


class Writer:
    """One save at a time, so that the host holds at most one copy of the state.

    Args:
        scratch: A local folder for the part that is being uploaded.
        check_lease: Raises if the folder is no longer this run's.
        on_commit: Gets each step that is safe, in the first process.
        committed: The step that the run goes on from, if that is on the directory.
    """

    def __init__(
        self,
        directory: CheckpointDirectory,
        retention: Retention,
        world: World,
        scratch: Path,
        check_lease: Callable[[], None],
        on_commit: Callable[[int], None],
        committed: int | None = None,
    ) -> None:
        self.committed = committed
        self._directory, self._retention, self._scratch, self._check_lease = directory, retention, scratch, check_lease
        self._on_commit = on_commit
        self._world = dataclasses.replace(world, channel="save", timeout=_SECONDS_FOR_A_PEER)
        self._known: dict[int, Manifest] = {}
        self._thread: threading.Thread | None = None
        self.failure: RunError | None = None

    def save(
        self, state: TrainState, weights: Variables, manifest: Manifest, history: bytes, *, borrow: bool = False
    ) -> None:
        """Returns once the arrays are on the host. `weights` that the state holds are not stored twice.

        With `borrow`, a CPU's arrays are not copied, and the caller must `wait` before its next step.
        """
        self.wait()
        arrays = {} if manifest.weights_only else named_leaves(state)
        names = {id(array): name for name, array in arrays.items()}
        stored = {name: names.get(id(x), f"eval.{name}") for name, x in (weights.params | weights.buffers).items()}
        arrays |= {stored[name]: x for name, x in (weights.params | weights.buffers).items()}
        manifest = dataclasses.replace(
            manifest, arrays={name: signature(x) for name, x in arrays.items()}, weights=stored
        )
        for name in manifest.left_to_base:
            del arrays[name]
        self._start(
            functools.partial(self._save, copy_to_host(arrays, borrow=borrow), manifest, history),
            f"Saving step {manifest.step}",
        )

    def tidy(self, checkpoint: Checkpoint) -> None:
        """Does what follows a commit, in case the run that made `checkpoint` was killed before it could."""
        self._start(
            lambda: self._world.first(lambda: self._tidy(checkpoint)),
            f"Clearing up after step {checkpoint.manifest.step}",
        )

    def move_out(self, target: Location) -> None:
        """Turns the last checkpoint into an archive, and deletes it from the directory."""
        assert self.committed is not None
        checkpoint = self._directory.open(self.committed)
        try:
            self._pack(checkpoint, target)
        finally:
            self._directory.delete(checkpoint.manifest)
            shutil.rmtree(self._scratch, ignore_errors=True)

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the work in the background has ended by then. Raises its failure."""
        if self._thread:
            self._thread.join(seconds)
        failure, self.failure = self.failure, None
        if failure:
            raise failure
        return not (self._thread and self._thread.is_alive())

    def _start(self, work: Callable[[], object], what: str) -> None:
        def run() -> None:
            try:
                with self._world.failing_together():
                    work()
            except Exception as error:
                with contextlib.suppress(JComposerError):  # on a full disk, the room matters
                    if self._world.rank == 0 and self._directory.folder.local:
                        self._check_lease()
                        self._directory.clear_unfinished()
                last = "There is no checkpoint" if self.committed is None else f"Step {self.committed} is safely saved"
                failure = RunError(
                    f"{what} in {self._directory.folder} failed. {str(error)[:400].rstrip('.')}. {last}."
                )
                failure.__cause__ = error
                self.failure = failure
            finally:
                shutil.rmtree(self._scratch, ignore_errors=True)

        # A daemon, so that a run can give up on an upload. Whoever saves also waits.
        self._thread = threading.Thread(target=run, name="checkpoint", daemon=True)
        self._thread.start()

    def _save(self, pieces: dict[Piece, np.ndarray], manifest: Manifest, history: bytes) -> None:
        world = self._world
        draft, contents = world.first(lambda: self._begin(manifest.step))
        folder = self._directory.folder / draft / contents
        parts: dict[str, list[Any]] = {}
        files: dict[str, list[int]] = {}
        for index, part in enumerate(in_parts(pieces)):
            name = f"{index:02}-{world.rank}"  # sorted, these bring the pieces of one array together
            parts[name] = list(part)
            files |= self._write_part(folder, name, {piece.key: data for piece, data in part.items()})
        for other_parts, other_files in world.exchange([parts, files]):
            parts, files = parts | other_parts, files | other_files

        files[HISTORY] = [len(history), zlib.crc32(history)]
        manifest = dataclasses.replace(manifest, contents=contents, parts=dict(sorted(parts.items())), files=files)
        if world.rank == 0:
            (folder / HISTORY).write(history)
            self._check_lease()
            if manifest.archive:
                if (
                    file := self._directory.folder / manifest.archive
                ).exists() and manifest.archive not in self._directory.archives():
                    set_aside(file)
                (self._directory.folder / _TO_PACK).write(b"")
            checkpoint = self._directory.commit(draft, manifest)
        world.exchange()
        self.committed = manifest.step
        world.first(lambda: self._tidy(checkpoint))

    def _begin(self, step: int) -> tuple[str, str]:
        self._check_lease()
        return self._directory.begin(step)

    def _write_part(self, folder: Location, name: str, arrays: Mapping[str, np.ndarray]) -> dict[str, list[int]]:
        """Returns each file's size and checksum."""
        root = folder.local or self._scratch

        def write() -> dict[str, list[int]]:
            root.mkdir(parents=True, exist_ok=True)
            write_arrays(root / name, arrays)
            paths = sorted((root / name).rglob("*"))
            for path in [*paths, root / name, root] if folder.local else []:  # Orbax leaves its metadata unsynced
                sync(path)
            return {path.relative_to(root).as_posix(): describe_file(path) for path in paths if path.is_file()}

        files = retrying(write, f"write {root / name}")
        if not folder.local:
            for file in files:
                (folder / file).upload(root / file)
            shutil.rmtree(root / name)
        return files

    def _tidy(self, newest: Checkpoint) -> None:
        directory, manifest = self._directory, newest.manifest
        self._on_commit(manifest.step)
        directory.clear_unfinished()
        if manifest.archive and (
            (directory.folder / _TO_PACK).exists() or not (directory.folder / manifest.archive).exists()
        ):
            self._pack(newest, directory.folder / manifest.archive)
            (directory.folder / _TO_PACK).delete()
        if self._retention.keep_last is None:
            return
        steps = [step for step in directory.steps() if step < manifest.step]
        self._known |= directory.manifests(set(steps) - self._known.keys()) | {manifest.step: manifest}
        own = {
            s: m
            for s, m in self._known.items()
            if s in (*steps, manifest.step) and m.step == s and m.start["id"] == manifest.start["id"]
        }
        for step in self._retention.expired(own):
            expired = own.pop(step)
            if expired.archive and all(other.archive != expired.archive for other in own.values()):
                (directory.folder / expired.archive).delete()
            directory.delete(self._known.pop(step))

    def _pack(self, checkpoint: Checkpoint, target: Location) -> None:
        manifest, text = checkpoint.manifest, checkpoint.manifest.dumps()
        sizes = {MANIFEST: len(text)} | {
            f"{manifest.contents}/{name}": size for name, (size, _) in manifest.files.items()
        }
        file = target.local or self._scratch / "packed" / target.name

        def members() -> Iterator[tuple[str, Any]]:
            (self._scratch / MANIFEST).write_bytes(text)
            yield MANIFEST, self._scratch / MANIFEST
            yield from ((f"{manifest.contents}/{name}", path) for name, path in checkpoint.files())

        def write() -> None:
            for folder in (self._scratch, file.parent):
                folder.mkdir(parents=True, exist_ok=True)
            try:
                pack(members(), sizes, file)
            except JComposerError as error:  # a fault of the disk may pass
                raise error.__cause__ if isinstance(error.__cause__, OSError) else error from None

        retrying(write, f"write {file}")
        if not target.local:
            target.upload(file)
