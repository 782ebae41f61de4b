"""The run folder: its files, who holds it, and setting an old run aside."""

import contextlib
import difflib
import itertools
import json
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checkpoint import Checkpoint, CheckpointDirectory, DamageError
from ..checkpoint.lease import Lease
from ..checkpoint.manifest import stays_inside
from ..config import Config
from ..config.text import dump_yaml
from ..core.paths import as_file_name
from ..loggers.media import Media
from ..parallel import World
from ..storage import Location, StorageError, locate
from ..storage.disk import replacing
from ..storage.ownership import Ledger, set_aside
from ..storage.urls import is_url, local
from ..utils.errors import ConfigError, JComposerError, require
from ..utils.run_files import (
    AT_WORK,
    CHECKPOINTS,
    CONFIG,
    CONFIG_HEADER,
    ENVIRONMENT,
    LOG,
    MEDIA,
    METRICS,
    MISTAKES,
    OUTPUTS,
    PHASES,
    POINTER,
    PROGRESS,
    TIME,
    TIMING,
)
from ..utils.validation import expand_path
from .naming import may_be_the_same_run

__all__ = ["RunFolder"]

_PROBE = ".probe"
_RECORDS = (CONFIG, METRICS, PROGRESS, AT_WORK, ENVIRONMENT, TIMING, TIME, PHASES, MEDIA, MISTAKES, OUTPUTS, LOG)


@dataclass(frozen=True)
class RunFolder:
    """Only the first process writes to `path`. All write their shards to the directory."""

    name: str
    path: Path
    directory: CheckpointDirectory
    world: World

    @classmethod
    def of(cls, config: Config, name: str, world: World) -> "RunFolder":
        """Where the run of this name lives. Nothing is created yet."""
        safe = as_file_name(name)
        require(safe.strip(". ") and len(safe.encode()) < 240, "run_name", "cannot name a folder. Choose another.")
        problem = "must be local. Give the URL as save_folder, and mirror the rest with run_directory_uploader."
        require(not is_url(str(config.run_dir)), "run_dir", problem)
        path = expand_path(config.run_dir or "runs/{run_name}", "run_dir", run_name=safe)
        own = local(path) / CHECKPOINTS
        return cls(
            name,
            path,
            CheckpointDirectory(
                locate(config.save_folder, "save_folder", run_name=safe) if config.save_folder else own
            ),
            world,
        )

    @property
    def file_name(self) -> str:
        return as_file_name(self.name)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[list[Lease]]:
        """Keeps other runs out, and so also shows that this one may write."""
        places = {"run_dir": self._place, "save_folder": self.directory.folder}
        places = {key: place for key, place in places.items() if key == "run_dir" or place != places["run_dir"]}
        with contextlib.ExitStack() as stack:
            leases = []
            for key, place in places.items() if self.world.rank == 0 else ():
                try:
                    leases.append(stack.enter_context(Lease(place)))
                    if not place.local:  # a store may grant writing, and not deleting
                        (place / _PROBE).write(b"")
                        (place / _PROBE).delete()
                except StorageError as error:
                    raise ConfigError(f"cannot write there. {error}", (key,)) from None
            self._check_shared()
            yield leases

    def newest(self, damaged: dict[int, DamageError], *, resuming: bool, named: bool) -> Checkpoint | None:
        """The checkpoint to go on from, apart from those in `damaged`, to which it adds.

        A shared `save_folder` may hold another run's, which is not ours to take.
        """
        steps, newest = self.world.first(self.directory.steps), None
        noted = self.world.first(self._progress)
        is_noted = noted.get("save_folder") == self._pointer
        if resuming and noted and (not steps or (not is_noted and noted["step"] > steps[-1])):
            where = self.directory.folder if is_noted else noted["save_folder"]
            found = "which is no longer there" if is_noted else f"but save_folder is now {self.directory.folder}"
            raise JComposerError(
                f"{self.path} last saved step {noted['step']} in {where}, {found}. Put its checkpoints in "
                "save_folder, or pass --restart (restart=True in Python) to start over."
            )
        for step in (step for step in reversed(steps) if step not in damaged):
            try:
                newest = self.directory.open(step) if resuming or not self._holds_checkpoints else None
                break
            except DamageError as error:
                damaged[step] = error
        if newest and (owner := newest.manifest.config["run_name"]) != self.name:
            problem = f"has the same folder as the run {owner!r}. Choose another."
            require(as_file_name(owner) != self.file_name, "run_name", problem)
            is_ours = resuming and not named and (is_noted or may_be_the_same_run(owner, self.name))
            problem = f"holds the checkpoints of the run {owner}. Add /{{run_name}} to it, or choose another folder."
            require(self._holds_checkpoints or is_ours, "save_folder", problem)
        if steps and not resuming:
            problem = (
                "holds an earlier run, which an object store cannot move aside. Delete it, or choose another run_name."
            )
            require(self.directory.folder.local, "save_folder", problem)
        if steps and resuming and not newest:
            lines = [f"  {error.summary}" for error in damaged.values()]
            advice = "Restore one from a backup, or pass --restart (restart=True in Python) to start over."
            raise JComposerError("\n".join(["Every checkpoint of this run is damaged.", *lines[:8], advice]))
        return newest if resuming else None

    def create(self, written: Mapping[str, Any], *, resuming: bool) -> Path | None:
        """Makes the folder ready. Returns where an earlier run's files went, if they were in the way."""
        text, file = CONFIG_HEADER + dump_yaml(written), self.path / CONFIG
        try:
            old = file.read_text(encoding="utf-8", errors="replace") if file.exists() else None
            self._check_owned(old, resuming=resuming)
            has_results = (self.path / OUTPUTS).exists() or ((self.path / METRICS).exists() and old != text)
            is_in_the_way = self.directory.steps() or self._progress() or has_results
            aside = self._set_aside() if not resuming and is_in_the_way else None
            for folder in filter(None, (self.path / "logs", self.directory.folder.local)):
                folder.mkdir(parents=True, exist_ok=True)
            if not aside and re.search(r"(?m)(^|\s)# ", (old or "").removeprefix(CONFIG_HEADER)) and old != text:
                set_aside(local(file))  # for the user's comments in it
            with replacing(file) as out:
                out.write(text.encode())
            if old != text:
                (self.path / AT_WORK).unlink(missing_ok=True)
            (self.path / POINTER).unlink(missing_ok=True)
            if self._pointer != CHECKPOINTS:
                (self.path / POINTER).write_text(self._pointer, encoding="utf-8")
        except OSError as error:
            raise ConfigError(
                f"cannot write to {error.filename or self.path}: {error.strerror}.", ("run_dir",)
            ) from None
        return aside

    def similar_run(self) -> str | None:
        """One beside this with checkpoints, whose name this may be a misspelling of. A sweep's differ in digits."""

        def letters(name: str) -> str:
            return re.sub(r"[\d.]", "", name)

        runs = [progress.parent.name for progress in self.path.parent.glob(f"*/{PROGRESS}")]
        others = [name for name in runs if letters(name.partition(".old")[0]) != letters(self.path.name)]
        return next(iter(difflib.get_close_matches(self.path.name, others, n=1, cutoff=0.87)), None)

    def note_saved(self, step: int, *, ended: bool = False) -> None:
        """So that checkpoints which have gone missing are not taken for a run that never began."""
        note = {"save_folder": self._pointer, "step": step}
        if self.world.rank == 0 and (ended or not note.items() <= self._progress().items()):
            with contextlib.suppress(StorageError):
                (self._place / PROGRESS).write(json.dumps(note | {"ended": ended}).encode())

    def has_ended(self, step: int) -> bool:
        """Whether the callbacks have seen this folder's run end at this step."""
        return self.world.first(lambda: {"step": step, "ended": True}.items() <= self._progress().items())

    def _check_owned(self, config: str | None, *, resuming: bool) -> None:
        """The names of a run's files are free in a folder that a run has had before, which its config shows."""
        has_had_a_run = config is not None or self._progress() or (resuming and self._holds_checkpoints)
        taken = [CONFIG] if config and not config.startswith(CONFIG_HEADER) else []
        taken += [] if has_had_a_run else [name for name in (*_RECORDS, POINTER) if (self.path / name).exists()]
        if taken:
            problem = f"{self.path} has files that the run would overwrite, such as {taken[0]}. Choose another."
            raise ConfigError(problem, ("run_dir",))

    def _progress(self) -> dict[str, Any]:
        try:
            noted = json.loads((self.path / PROGRESS).read_bytes())
            return {"save_folder": str(noted["save_folder"]), "step": int(noted["step"]), "ended": noted["ended"]}
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    @property
    def _place(self) -> Location:
        return local(self.path)

    @property
    def _pointer(self) -> str:
        """The directory, in a way that survives a move of the run folder."""
        path = self.directory.folder.local
        return str(path.relative_to(self.path) if path and self._holds_checkpoints else self.directory.folder)

    @property
    def _holds_checkpoints(self) -> bool:
        return bool((path := self.directory.folder.local) and path.is_relative_to(self.path))

    def _check_shared(self) -> None:
        """Every process must be able to write to the directory, and the first must see what they wrote."""
        if self.world.size == 1:
            return
        token = self.world.first(lambda: secrets.token_hex(4))
        probes = [self.directory.folder / f"{_PROBE}-{token}-{rank}" for rank in range(self.world.size)]
        probes[self.world.rank].write(b"")
        self.world.exchange()
        unseen = self.world.first(lambda: [rank for rank, probe in enumerate(probes) if not probe.exists()])
        probes[self.world.rank].delete()
        problem = f"{self.directory.folder} is not the same folder for the processes {unseen} as for process 0."
        require(not unseen, "save_folder", f"{problem} Choose one on a shared file system, or in an object store.")

    def _set_aside(self) -> Path:
        """Moves only what a run writes, since the folder may hold the user's files too."""
        free = (self.path.with_name(f"{self.path.name}.old{count}") for count in itertools.count(1))
        aside = next(path for path in free if not path.exists())
        steps, checkpoints = self.directory.steps(), Path(self.directory.folder.local or "")
        archives = self.directory.archives()
        moves = {checkpoints / name: aside / CHECKPOINTS / name for name in [*map(str, steps), *archives]}
        ranks = (f"logs/{path.name}" for path in self.path.glob("logs/rank*.txt"))
        outputs = filter(stays_inside, Ledger(self._place, OUTPUTS).read().keys())
        names = (*outputs, *Media(self.path).files(), *ranks, *_RECORDS)
        moves |= {self.path / name: aside / name for name in names if not is_url(name)}
        for source, target in moves.items():
            if source.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(source, target)
                if source.parent not in (self.path, self.path / "logs", checkpoints):
                    with contextlib.suppress(OSError):
                        source.parent.rmdir()
        return aside
