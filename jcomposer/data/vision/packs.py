"""Image files that lie together, and the names by which splits and files are known."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ...utils.errors import printable, warn

__all__ = ["NOTES", "Pack", "Split", "split_named", "warn_of_others"]

NOTES = (".txt", ".json", ".xml", ".csv", ".md", ".yaml", ".cls")  # what lies beside images, and is never one

_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


class Pack(NamedTuple):
    """The images of a class folder, or of a shard.

    Attributes:
        where: The path of the folder or shard, for messages.
        names: Each image's name in it.
        read: The bytes of the image at a position. Any thread may call it.
        labels: The name of the class of all, or the number of each one's.
        marks: For each image a row of what is cheap to tell of its content: its size, and perhaps a checksum.
        split: The split that a folder inside a tar file names.
    """

    where: str
    names: Sequence[str]
    read: Callable[[int], bytes]
    labels: str | Sequence[int]
    marks: Callable[[], np.ndarray]
    split: str | None = None


class Split(Protocol):
    def packs(self) -> list[Pack]:
        """In the order of their examples."""

    def classes(self) -> list[str]:
        """The names of its class folders, which may be cheaper to list than their files."""


def split_named(name: str) -> str | None:
    """`train`, `val` or `test`, if this is a name for one."""
    return _SPLITS.get(name.lower())


def warn_of_others(paths: Sequence[str], kind: str = "not known as images") -> None:
    if paths:
        warn(printable(f"Files that are {kind} are left out: {len(paths):,}, such as {paths[0]}."))
