"""A search's trials and the time that it has spent, as files that several processes share."""

import contextlib
import hashlib
import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import filelock

from ..compare.processes import Outcome
from ..config.resolve import RunConfig
from ..storage.disk import replacing
from ..storage.ownership import unused_name
from ..storage.urls import local
from ..utils.errors import JComposerError, warn
from .space import Recipe

__all__ = ["Journal", "Stage", "Trial", "digest"]

Stage = Literal["baseline", "search", "final", "job", "tuned"]  # the last two are the sides of the confirmation

_ONLY_NUMBERS = ("rate", "warmup", "=optimizer.lr", "=optimizer.weight_decay", "=max_duration")


@dataclass(frozen=True, eq=False)
class Trial:
    """`seed` counts from the job's own."""

    number: int
    stage: Stage
    recipe: Recipe
    length: float
    seed: int
    home: Path

    @property
    def folder(self) -> Path:
        return self.home / f"{self.number:03}"

    @cached_property
    def outcome(self) -> Outcome | None:
        return Outcome.read(self.folder)

    @cached_property
    def program(self) -> str:
        """The same for those that compile to the same step."""
        return digest({name: x for name, x in self.recipe.items() if name not in _ONLY_NUMBERS})

    def seed_in(self, job: RunConfig) -> int:
        return (job.seed + self.seed) % 2**32

    def lock(self) -> filelock.BaseFileLock:
        """Held while it runs. A killed process lets go of it."""
        return filelock.FileLock(self.home / "locks" / str(self.number), thread_local=False)

    def claim(self, held: contextlib.ExitStack) -> bool:
        """Takes its lock, unless it is running."""
        with contextlib.suppress(filelock.Timeout):
            held.enter_context(self.lock().acquire(blocking=False))
            return True
        return False


class Journal:
    """The list of trials, and the times at which any process was at work on them."""

    def __init__(self, folder: Path, identity: str, began: float, *, restart: bool) -> None:
        self.folder, self._began, self._name = folder, began, uuid.uuid4().hex
        if restart and (folder / "search.json").exists():
            aside = folder.rename(folder.with_name(unused_name(local(folder)).name))
            warn(f"Moved the earlier search to {aside}.")
        try:
            is_foreign = folder.exists() and any(folder.iterdir()) and not (folder / "locks").exists()
            if not is_foreign:
                (folder / "locks").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise JComposerError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
        if is_foreign:
            raise JComposerError(f"{folder} holds other files than a search's. Choose another --out.")
        with self.editing() as state:
            if state.get("identity") != identity and self._has_nothing(state):
                state |= {"identity": identity, "trials": [], "times": {}}
            if state["identity"] != identity:
                problem = f"{folder.parent} holds a search with other settings, data or code."
                raise JComposerError(f"{problem} Choose another --out, or pass --restart to set it aside.")

    def _has_nothing(self, state: dict[str, Any]) -> bool:
        """No trial has a score, or is running, as after an error in the job."""
        with contextlib.ExitStack() as held:
            return all(each.claim(held) and not (each.outcome and each.outcome.metrics) for each in self.trials(state))

    @contextlib.contextmanager
    def editing(self) -> Iterator[dict[str, Any]]:
        """One process at a time."""
        with filelock.FileLock(self.folder / "locks" / "journal"):
            yield (state := self.read())
            state["times"][self._name] = [self._began, time.time()]
            with replacing(self.folder / "search.json") as file:
                file.write(json.dumps(state, indent=1).encode())

    def read(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / "search.json").read_bytes())
        return {"trials": [], "times": {}}

    def trials(self, state: dict[str, Any] | None = None) -> list[Trial]:
        entries = (state or self.read())["trials"]
        return [Trial(number, **entry, home=self.folder) for number, entry in enumerate(entries)]

    def add(self, state: dict[str, Any], stage: Stage, recipe: Recipe, length: float, seed: int) -> Trial:
        state["trials"].append({"stage": stage, "recipe": recipe, "length": length, "seed": seed})
        return self.trials(state)[-1]

    def spent(self) -> float:
        """Seconds on the clock. Those in which several processes worked count once."""
        total = end = 0.0
        for first, last in sorted((self.read()["times"] | {self._name: [self._began, time.time()]}).values()):
            total, end = total + max(last - max(first, end), 0), max(end, last)
        return total


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
