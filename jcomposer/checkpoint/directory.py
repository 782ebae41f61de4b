"""A folder of checkpoints, on a disk or in an object store. A kill at any moment leaves each one whole or invisible.

On a disk, a checkpoint is written under a hidden name and renamed. A store has no rename, so there it is written
in place, with its manifest last; a hidden note names the folders at work, for whoever must clear up.
"""

import contextlib
import itertools
import json
import re
import secrets
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..storage import Location
from ..storage.disk import sync
from ..storage.retries import retrying
from ..utils.errors import ConfigError
from .manifest import MANIFEST, DamageError, Manifest
from .reader import Checkpoint

__all__ = ["CheckpointDirectory", "is_contents"]

_UNFINISHED = ".unfinished-"
_DRAFT = re.compile(r"(old-|\d+-)?\d+|probe-[0-9a-f]+(-renamed)?")
_DAMAGED = "manifest.damaged.json"
_CONTENTS = "state"


@dataclass(frozen=True)
class CheckpointDirectory:
    folder: Location

    def steps(self) -> list[int]:
        """Of the checkpoints that were committed, oldest first. One may have been damaged since."""
        names = self.folder.names()

        def was_committed(name: str) -> bool:
            held = (self.folder / name).names()
            if MANIFEST in held or _DAMAGED in held or _UNFINISHED + name in names:
                return MANIFEST in held
            # It has lost its manifest, unless these are the empty folders that some stores keep of a deleted one.
            return any((self.folder / name / contents).files() for contents in filter(is_contents, held))

        return sorted(int(name) for name in names if _is_step(name) and was_committed(name))

    def open(self, step: int) -> Checkpoint:
        return Checkpoint.at(self.folder / str(step))

    def manifests(self, steps: Iterable[int]) -> dict[int, Manifest]:
        """Those that can be read."""
        found = {}
        for step in steps:
            with contextlib.suppress(DamageError):
                found[step] = self.open(step).manifest
        return found

    def archives(self) -> set[str]:
        """The packed copies that its checkpoints name. Any other file beside them is not the run's."""
        return {manifest.archive for manifest in self.manifests(self.steps()).values() if manifest.archive}

    def check_renaming(self) -> None:
        """A bucket that is mounted as a disk may take files, and yet rename no folder that holds one."""
        if not self.folder.local:
            return
        probe = self.folder.local / f"{_UNFINISHED}probe-{secrets.token_hex(4)}"
        (self.folder / probe.name / "file").write(b"")
        try:
            probe = probe.rename(f"{probe}-renamed")
        except OSError as error:
            raise ConfigError(
                f"{self.folder} cannot rename a folder ({error.strerror}), which every save does. If it is a mounted "
                "bucket, give the bucket's URL instead, such as gs://bucket/run.",
                ("save_folder",),
            ) from None
        finally:
            shutil.rmtree(probe, ignore_errors=True)

    def begin(self, step: int) -> tuple[str, str]:
        """The folder to write a checkpoint to, and the name of its contents there. No saved file is written over."""
        self.clear_unfinished()
        # The name is this save's own, in case a run that was taken over wakes and goes on with its save.
        target, mark = self.folder / str(step), secrets.randbelow(10**9)
        if target.local and not target.local.exists():
            return f"{_UNFINISHED}{step}-{mark}", _CONTENTS
        contents = f"{_CONTENTS}{mark}"
        self._note(step, [contents, *(old.contents for old in self.manifests([step]).values())])
        return target.name, contents

    def commit(self, draft: str, manifest: Manifest) -> Checkpoint:
        source, target = self.folder / draft, self.folder / str(manifest.step)
        (source / MANIFEST).write(manifest.dumps())
        if source != target:
            self._rename(source, target)
        return Checkpoint(target, manifest, target)

    def delete(self, manifest: Manifest) -> None:
        """Only what the checkpoint consists of: the user may have put files beside that."""
        target = self.folder / str(manifest.step)
        if target.local and set(target.names()) == {MANIFEST, manifest.contents} and not target.local.is_symlink():
            self._rename(target, self.folder / f"{_UNFINISHED}old-{manifest.step}")
        elif not (target.local and target.local.is_symlink()):
            self._note(manifest.step, [manifest.contents])
            (target / MANIFEST).delete()
        self.clear_unfinished()

    def set_aside(self, step: int) -> None:
        """Takes a damaged checkpoint out of the count, and deletes nothing of it."""
        target = self.folder / str(step)
        if target.local:
            names = (f"{step}.damaged{count or ''}" for count in itertools.count())
            self._rename(target, self.folder / next(name for name in names if name not in self.folder.names()))
        else:
            (target / _DAMAGED).write((target / MANIFEST).read() if (target / MANIFEST).exists() else b"")
            (target / MANIFEST).delete()

    def clear_unfinished(self) -> None:
        """Removes what a save or a deletion has left."""
        for name in (name for name in self.folder.names() if name.startswith(_UNFINISHED)):
            entry, step = self.folder / name, name.removeprefix(_UNFINISHED)
            if entry.local and entry.local.is_dir() and _DRAFT.fullmatch(step):
                _remove(entry)
            elif _is_step(step):
                in_use = [manifest.contents for manifest in self.manifests([int(step)]).values()]
                for contents in json.loads(entry.read()):
                    if contents not in in_use and is_contents(contents):
                        _remove(self.folder / step / contents)
                (self.folder / step).delete()
                entry.delete()

    def _note(self, step: int, contents: list[str]) -> None:
        (self.folder / f"{_UNFINISHED}{step}").write(json.dumps(contents).encode())

    def _rename(self, source: Location, target: Location) -> None:
        retrying(lambda: Path(str(source.local)).rename(str(target.local)), f"rename {source}")
        retrying(lambda: sync(Path(str(self.folder.local))), f"write to {self.folder}")


def is_contents(name: str) -> bool:
    return re.fullmatch(rf"{_CONTENTS}[0-9]*", name) is not None


def _is_step(name: str) -> bool:
    return name.isascii() and name.isdigit() and name == str(int(name))


def _remove(folder: Location) -> None:
    if (path := folder.local) is not None:
        retrying(lambda: shutil.rmtree(path) if path.exists() else None, f"delete {folder}")
    else:
        for name in folder.files():
            (folder / name).delete()
