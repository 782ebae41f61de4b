"""The images whose paths a table lists."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...core.fingerprint import fingerprint
from ...core.task.batch import Batch
from ...utils.errors import ConfigError, JComposerError
from ..conventions import Conventions
from ..io.files import reading
from ..pipeline.holding_out import HOW_TO_HOLD_OUT
from ..pipeline.source import Extreme, Source
from ..vision.image_source import ImageSource
from ..vision.listing import Listing
from ..vision.packs import Pack

__all__ = ["TableImages", "find_image", "folder_of", "listing_of"]


def folder_of(place: str) -> Path:
    return Path(place.rpartition(", ")[0]).parent


def find_image(cell: str, place: str) -> str:
    """The file that a cell names, relative to the table that `place` is in. Windows writes backslashes."""
    path = os.path.normpath(folder_of(place) / cell.strip().replace("\\", "/"))
    if not os.path.isfile(path):  # noqa: PTH113  (pathlib's raises for a name that is too long)
        raise JComposerError(f"there is no file {path:.200}. An image's path is relative to its table, on a disk.")
    return str(Path(path).absolute())


def listing_of(paths: Sequence[str]) -> Listing:
    """With names that stay the same when the set moves."""
    root = Path(os.path.commonpath({path.rpartition(os.sep)[0] or os.sep for path in paths}))

    def read(position: int) -> bytes:
        with reading(paths[position]):
            return Path(paths[position]).read_bytes()

    def sizes() -> np.ndarray:
        with reading(root):
            return np.array([*map(os.path.getsize, paths)])[:, None]

    names = [path.removeprefix(str(root)).lstrip(os.sep) for path in paths]
    return Listing.of([Pack(str(root), names, read, [0] * len(paths), sizes)], {})


@dataclass(frozen=True, eq=False, kw_only=True)
class TableImages(ImageSource):
    """Their `targets` may be classes, numbers or lists, which a listing cannot hold."""

    targets: np.ndarray
    classes: Mapping[str, int]

    def take(self, rows: np.ndarray, epoch: int) -> Batch:
        return super().take(rows, epoch) | {"label": self.targets[rows]}

    def labels(self) -> np.ndarray:
        return self.targets

    def extremes(self) -> Sequence[Extreme]:
        row = int(self.targets.argmax()) // self.targets[0].size
        return [
            Extreme({"image": self.known()["image"][:1], "label": self.targets[[row]]}, lambda: self.data.path(row))
        ]

    def fingerprint(self) -> str:
        return f"{super().fingerprint()} {fingerprint(self.targets)}"

    def conventions(self, *, training: bool) -> Conventions:
        return {**super().conventions(training=training), "classes": self.classes}

    def check_held_out(self, other: Source) -> None:
        if isinstance(other, ImageSource) and other.is_held_out and {*self.data.paths()} & {*other.data.paths()}:
            raise ConfigError(f"has images that are also trained on. {HOW_TO_HOLD_OUT}", ("val_dataset",))
