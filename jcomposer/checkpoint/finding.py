"""From what a user names to the checkpoint that they mean."""

import dataclasses
import os
import tempfile
from pathlib import Path

from ..storage import Location, locate
from ..storage.progress import showing_progress
from ..utils.errors import JComposerError
from ..utils.run_files import CHECKPOINTS, POINTER
from .archives import is_archive, unpack
from .directory import CheckpointDirectory, is_contents
from .manifest import MANIFEST, DamageError
from .reader import Checkpoint
from .retention import Best

__all__ = ["Source", "find_directory", "open_checkpoint"]


Source = str | os.PathLike[str] | Location


def open_checkpoint(source: Source) -> Checkpoint:
    """A checkpoint's folder or archive; or the newest of a run or a folder of checkpoints, or with `/best` its best."""
    place = locate(source, "checkpoint")
    place = place.parent if place.name == MANIFEST else place
    if not is_archive(place.name) and (place / MANIFEST).exists():
        return Checkpoint.at(place)
    if directory := find_directory(place):
        return directory.open(directory.steps()[-1])
    if place.name.lower().endswith((".yaml", ".yml")):
        raise JComposerError(f"{place} is a config. Give the folder of the run that it made, such as runs/NAME.")
    if place.exists():
        return _unpacked(place)
    if place.name == "best" and (directory := find_directory(place.parent)):
        return _best(directory)
    if (place / MANIFEST).exists() or any(map(is_contents, place.names())):
        return Checkpoint.at(place)
    problem = "does not exist" if place.local and not place.local.exists() else "holds no checkpoint"
    run = "" if str(place).startswith(("http:", "https:")) else "a run's folder, "  # the web lists no folder
    problem += f", and nor does the place in its {POINTER}" if POINTER in place.names() else ""
    raise JComposerError(f"{place} {problem}. Give {run}a checkpoint's folder, or an archive of one.")


def find_directory(place: Location) -> CheckpointDirectory | None:
    """The checkpoints of a run's folder, or in this very folder."""
    if POINTER in place.names():
        target = (place / POINTER).read().decode("utf-8-sig").strip()
        place = locate(target, "save_folder") if ":/" in target or Path(target).is_absolute() else place / target
    return next(
        (
            directory
            for directory in (CheckpointDirectory(place / CHECKPOINTS), CheckpointDirectory(place))
            if directory.steps()
        ),
        None,
    )


def _best(directory: CheckpointDirectory) -> Checkpoint:
    newest = directory.open(directory.steps()[-1]).manifest
    if not (settings := newest.config["keep_best"]):
        raise JComposerError(
            f"The run in {directory.folder} has no keep_best, so no checkpoint is its best. Name a step."
        )
    if not (ranked := Best(**settings).rank({step: directory.open(step).manifest for step in directory.steps()})):
        raise JComposerError(f"No checkpoint in {directory.folder} has a value of {settings['metric']}. Name a step.")
    return directory.open(ranked[0])


def _unpacked(archive: Location) -> Checkpoint:
    scratch = tempfile.TemporaryDirectory(prefix="jcomposer-")
    file, folder = archive.local or Path(scratch.name, "download"), Path(scratch.name, "checkpoint")
    try:
        if not archive.local:
            with showing_progress(f"Loading {archive}", archive.size()) as progress:
                archive.download(file, progress)
        unpack(file, folder)
        if not archive.local:
            file.unlink()
        home = min(folder.rglob(MANIFEST), key=lambda path: len(path.parts), default=folder / MANIFEST).parent
        return dataclasses.replace(Checkpoint.at(locate(home, "checkpoint")), source=archive, scratch=scratch)
    except DamageError as error:
        raise DamageError(archive, error.problem) from None
    except JComposerError as error:
        raise JComposerError(str(error).replace(str(file), str(archive))) from None
