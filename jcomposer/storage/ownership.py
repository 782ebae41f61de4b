"""The one rule for writing and deleting: a file that is there already is replaced only if jcomposer wrote it.

A file shows that by a mark near its start. Files with no place for one are listed in a ledger in their folder. Any
other is refused before the work begins, and set aside if it turns up once there is work to lose.
"""

import contextlib
import itertools
import json
import tempfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..utils.errors import JComposerError, printable, warn
from .location import Location

__all__ = ["Ledger", "check_replaceable", "has_mark", "in_the_way", "set_aside", "stamp", "unused_name"]

Head = Callable[[Location, int], bytes]

_MARKED_BYTES = 2**15
_STAMPED_BYTES = 2**20


def has_mark(file: Location, mark: str, head: Head = Location.head) -> bool:
    return mark.encode() in head(file, _MARKED_BYTES)


def check_replaceable(file: Location, mark: str, head: Head = Location.head) -> None:
    """Refuses a file that lacks the `mark` of its kind. An empty one, as `mktemp` leaves, has nothing to lose."""
    if file.exists() and file.size() and not has_mark(file, mark, head):
        raise in_the_way(file)


def in_the_way(file: object) -> JComposerError:
    return JComposerError(printable(f"{file} would be overwritten. Move it away, or choose another place."))


@dataclass(frozen=True)
class Ledger:
    """The files below `folder` that jcomposer wrote, each with what tells its writer or its content."""

    folder: Location
    name: str = ".jcomposer-files.json"

    def read(self) -> dict[str, str]:
        with contextlib.suppress(FileNotFoundError, ValueError, AttributeError):
            return {name: str(x) for name, x in json.loads((self.folder / self.name).read()).items()}
        return {}

    def add(self, files: Mapping[str, str]) -> None:
        (self.folder / self.name).write(json.dumps(self.read() | dict(files), indent=0).encode())


def stamp(file: Location) -> str:
    """Changes when someone else writes the file."""
    return f"{file.size()} {zlib.crc32(file.head(_STAMPED_BYTES))}"


def unused_name(place: Location) -> Location:
    """`model.onnx` gives `model.old1.onnx`, or the next number that is free."""
    (stem, dot, suffixes), taken = place.name.partition("."), place.parent.names()
    names = (f"{stem}.old{count}{dot}{suffixes}" for count in itertools.count(1))
    return place.parent / next(name for name in names if name not in taken)


def set_aside(file: Location, target: Location | None = None) -> None:
    if not file.exists():
        return
    target = target or unused_name(file)
    if file.local and target.local:
        target.local.parent.mkdir(parents=True, exist_ok=True)
        file.local.rename(target.local)
    else:
        with tempfile.TemporaryDirectory() as folder:
            file.download(copy := Path(folder, "copy"))
            target.upload(copy)
        file.delete()
    warn(f"Moved {file} to {target}, to make room.")
