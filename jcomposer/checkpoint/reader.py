"""Finding a checkpoint, and reading it onto any layout."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..core.errors import JComposerError
from ..core.state import TrainState
from ..core.validation import expand_path
from ..core.variables import Variables
from .arrays import named_leaves, read_arrays, signature
from .manifest import MANIFEST, Manifest

__all__ = ["ARRAYS", "POINTER", "Checkpoint", "saved_steps"]

ARRAYS = "arrays"
POINTER = "save_folder.txt"  # in a run folder whose checkpoints lie elsewhere


def saved_steps(folder: Path) -> list[Path]:
    """The checkpoints in a folder, oldest first. One gets its number only when it is complete."""
    numbered = (path for path in folder.glob("[0-9]*") if path.name.isascii() and path.name.isdigit())
    ours = (path for path in numbered if (path / MANIFEST).exists() or (path / ARRAYS).exists())
    return sorted(ours, key=lambda path: int(path.name))


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, source: str | os.PathLike[str]) -> "Checkpoint":
        """A checkpoint's own folder, or the newest one of a run or of a folder of checkpoints."""
        path = expand_path(source, "checkpoint")
        if (path / POINTER).is_file():
            path = path / (path / POINTER).read_text(encoding="utf-8")
        found = [path] if (path / MANIFEST).exists() else saved_steps(path / "checkpoints") or saved_steps(path)
        if not found:
            problem = "holds no checkpoint" if path.exists() else "does not exist"
            raise JComposerError(f"{path} {problem}. Give a run's folder, or one of its checkpoints/<step>.")
        return cls(found[-1], Manifest.read(found[-1]))

    def state(self, like: TrainState) -> TrainState:
        """The whole state, sharded as `like` is."""
        wanted = named_leaves(like)
        stored = {name: name for name in self.manifest.arrays if not name.startswith("eval.")}
        return jax.tree.unflatten(jax.tree.structure(like), list(self._read(wanted, stored).values()))

    def variables(self, like: Variables) -> Variables:
        """The weights to evaluate, sharded as `like` is."""
        arrays = self._read(like.params | like.buffers, self.manifest.weights)
        return Variables(*({name: arrays[name] for name in group} for group in like))

    def weights(self) -> dict[str, np.ndarray]:
        """The weights to evaluate, in NumPy, with no model needed."""
        arrays = read_arrays(self.folder / ARRAYS, dict.fromkeys(self.manifest.weights.values()))
        return {name: arrays[stored] for name, stored in self.manifest.weights.items()}

    def _read(self, wanted: Mapping[str, Any], stored: Mapping[str, str]) -> dict[str, jax.Array]:
        """Strict, since Orbax would cast another type without a word."""
        saved = {name: self.manifest.arrays[array] for name, array in stored.items()}
        problems = {
            "Missing from it": [name for name in wanted if name not in saved],
            "Only in it": [name for name in saved if name not in wanted],
            "Different": [
                f"{name} ({saved[name]} there, {signature(like)} here)"
                for name, like in wanted.items()
                if saved.get(name, signature(like)) != signature(like)
            ],
        }
        if lines := [f"  {kind}: {_some(names)}" for kind, names in problems.items() if names]:
            raise JComposerError("\n".join([f"{self.folder} does not fit this model and optimizer.", *lines]))
        arrays = read_arrays(self.folder / ARRAYS, {stored[name]: like for name, like in wanted.items()})
        return {name: arrays[stored[name]] for name in wanted}


def _some(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
