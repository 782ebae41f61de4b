"""Where an export goes: what it may replace there, and how its files arrive."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from jcomposer.storage import Location
from jcomposer.storage.compression import unpacked_head
from jcomposer.storage.ownership import Ledger, check_replaceable, has_mark, in_the_way, set_aside, stamp, unused_name
from jcomposer.storage.urls import local
from jcomposer.utils.errors import JComposerError

__all__ = ["MARK", "check_destination", "check_not_the_start", "drafting", "exported_files", "make_room", "marked_path"]

MARK = "exported by jcomposer"

_FOLDERS = ("hf", "peft")
# What a folder may be given, and what would be loaded in its place.
_MODEL_FILES = ("*config.json", "*model*.safetensors*", "tokenizer.json", "special_tokens_map.json", "chat_template.*")


def check_destination(target: Location, format: str | None, config: Mapping[str, Any]) -> None:
    """Only an earlier export is replaced, and not the one that the run of this `config` started from."""
    check_not_the_start(target, format, config)
    if format not in _FOLDERS:
        check_replaceable(target, MARK, unpacked_head)
    elif others := _others(target):
        raise in_the_way(others[0])


def check_not_the_start(target: Location, format: str | None, config: Mapping[str, Any]) -> None:
    model = config.get("model")
    starts = [config.get("load_path"), isinstance(model, Mapping) and model.get("pretrained", {}).get("name")]
    places = [target, *exported_files(target, format)]
    if any(_is_same(place, str(start)) for start in filter(None, starts) for place in places):
        raise JComposerError(f"{target} holds the model that the run started from. Choose another place.")


def make_room(target: Location, format: str | None, *, keeps_exports: bool) -> None:
    """For a run that has ended, and so must not be refused."""
    if format in _FOLDERS:
        aside = unused_name(target)
        for file in [*_others(target), *(exported_files(target, format) if keeps_exports else ())]:
            set_aside(file, aside / file.name)
    elif keeps_exports or (target.exists() and not has_mark(target, MARK, unpacked_head)):
        aside = unused_name(target)
        set_aside(target.parent / f"{target.name}.data", aside.parent / f"{aside.name}.data")
        set_aside(target, aside)


def exported_files(target: Location, format: str | None) -> list[Location]:
    """Those of an export to a folder that are still as it left them."""
    listed = Ledger(target).read() if format in _FOLDERS else {}
    return [target / name for name, was in listed.items() if (target / name).exists() and stamp(target / name) == was]


@contextlib.contextmanager
def drafting(target: Location, format: str | None) -> Iterator[Path]:
    """A path of the same name to write to. What lies beside it afterwards moves to the target's folder."""
    folder, home = target.parent, target.parent.local
    try:
        if home:
            home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=home) as scratch:
            yield (draft := Path(scratch, target.name))
            written = sorted(filter(Path.is_file, Path(scratch).rglob("*")), key=draft.__eq__)
            files = {file.relative_to(scratch).as_posix(): file for file in written}
            own = exported_files(folder, format) if format in _FOLDERS else [target]
            own += [folder / f"{target.name}.data"] if target.exists() else []
            if taken := [place for name in files if (place := folder / name) not in own and place.exists()]:
                raise in_the_way(taken[0])
            stamps = {name: stamp(local(file)) for name, file in files.items() if format in _FOLDERS}
            for name, file in files.items():
                if home:
                    (home / name).parent.mkdir(exist_ok=True)
                    file.replace(home / name)
                else:
                    (folder / name).upload(file)
                if stamps:
                    Ledger(folder).add({name: stamps[name]})
            for stale in (file for file in own if stamps and file not in [folder / name for name in stamps]):
                stale.delete()  # it would be loaded in place of the new files, or on top of them
    except OSError as error:
        raise JComposerError(f"Cannot write {target}: {error.strerror}.") from None


@contextlib.contextmanager
def marked_path(path: Path) -> Iterator[Path]:
    """For PyTorch to write to. It names the folder inside its archives after the file, which marks them."""
    yield (marked := path.with_name(f"{MARK}{path.suffix}"))
    marked.replace(path)


def _others(folder: Location) -> list[Location]:
    own = exported_files(folder, _FOLDERS[0])
    names = (name for name in folder.names() if any(fnmatch(name, pattern) for pattern in _MODEL_FILES))
    return [folder / name for name in names if folder / name not in own]


def _is_same(place: Location, path: str) -> bool:
    return place.local.resolve() == Path(path).resolve() if place.local else str(place) == path
