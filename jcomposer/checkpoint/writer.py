"""Saving in the background. A checkpoint appears under its number whole, or not at all."""

import dataclasses
import os
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ..core.errors import JComposerError
from ..core.state import TrainState
from ..core.variables import Variables
from .arrays import begin_writing, named_leaves, signature
from .manifest import MANIFEST, Manifest
from .reader import ARRAYS, saved_steps

__all__ = ["Writer"]

_UNFINISHED = ".unfinished-"


class Writer:
    """Writes `<folder>/<step>/`, and keeps the last `keep_last` of them, or all if that is None."""

    def __init__(self, folder: Path, keep_last: int | None) -> None:
        self._folder, self._keep_last = folder, keep_last
        self._pending: Future[None] | None = None

    def save(self, state: TrainState, weights: Variables, manifest: Manifest) -> Path:
        """Returns once the arrays are on the host. `weights` that the state holds are not stored twice."""
        self.wait()
        arrays = named_leaves(state)
        names = {id(array): name for name, array in arrays.items()}
        stored = {name: names.get(id(x), f"eval.{name}") for name, x in (weights.params | weights.buffers).items()}
        arrays |= {stored[name]: x for name, x in (weights.params | weights.buffers).items()}
        signatures = {name: signature(array) for name, array in arrays.items()}
        text = dataclasses.replace(manifest, arrays=signatures, weights=stored).dumps()

        target = self._folder / str(manifest.clock["batch"])
        staging = self._folder / f"{_UNFINISHED}{target.name}"
        try:
            for leftover in self._folder.glob(f"{_UNFINISHED}*"):
                shutil.rmtree(leftover)
            staging.mkdir(parents=True)
            written = begin_writing(staging / ARRAYS, arrays)
        except OSError as error:
            raise self._failure(error) from error
        executor = ThreadPoolExecutor(1, "checkpoint")
        self._pending = executor.submit(self._commit, written, text, staging, target)
        executor.shutdown(wait=False)
        return target

    def wait(self) -> None:
        """Waits for the save in progress, and raises its failure."""
        pending, self._pending = self._pending, None
        if pending and (error := pending.exception()):
            raise self._failure(error) from error

    def _commit(self, written: Callable[[], None], manifest: str, staging: Path, target: Path) -> None:
        written()
        (staging / MANIFEST).write_text(manifest, encoding="utf-8")
        # Orbax syncs the arrays but not their metadata, and older checkpoints are about to go.
        for path in [*staging.rglob("*"), staging]:
            _sync(path)
        if target in saved_steps(self._folder):
            self._discard(target)
        staging.rename(target)
        _sync(self._folder)
        for old in saved_steps(self._folder)[: -self._keep_last] if self._keep_last else []:
            self._discard(old)

    def _discard(self, checkpoint: Path) -> None:
        """Renamed first, so that a kill cannot leave half a checkpoint under a number."""
        shutil.rmtree(checkpoint.rename(self._folder / f"{_UNFINISHED}old-{checkpoint.name}"))

    def _failure(self, error: BaseException) -> JComposerError:
        return JComposerError(f"Saving to {self._folder} failed: {str(error)[:300]}. Earlier checkpoints are intact.")


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
