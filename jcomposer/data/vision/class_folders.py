"""A split on a disk with a folder for each class. Listing it opens no image, and asks for no file's size."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...utils.errors import JComposerError
from ..io.files import is_stray, reading
from .class_index import class_name
from .decoding import IMAGE_SUFFIXES, is_image
from .packs import NOTES, Pack, warn_of_others

__all__ = ["ClassFolders", "scan"]


@dataclass(frozen=True)
class ClassFolders:
    root: Path

    def classes(self) -> list[str]:
        return list(map(class_name, scan(self.root)[0]))

    def packs(self) -> list[Pack]:
        folders, files = scan(self.root)
        loose = [str(self.root / name) for name in files if name.lower().endswith(IMAGE_SUFFIXES)]
        warn_of_others(loose, "in no class folder")
        others: list[str] = []
        packs = [_pack(self.root / name, others) for name in sorted(folders, key=class_name)]
        warn_of_others(others)
        return packs


def scan(folder: Path) -> tuple[list[str], list[str]]:
    """The sorted names of its folders and of its files, without the stray ones."""
    folders: list[str] = []
    files: list[str] = []
    with reading(folder), os.scandir(folder) as entries:
        for entry in entries:
            if not is_stray(entry.name):
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(folders), sorted(files)


def _pack(folder: Path, others: list[str]) -> Pack:
    names = []
    for name in _walk(folder):
        if name.lower().endswith(NOTES):
            continue
        if name.lower().endswith(IMAGE_SUFFIXES) or _holds_image(folder / name):
            names.append(name)
        else:
            others.append(str(folder / name))

    def read(position: int) -> bytes:
        path = folder / names[position]
        with reading(path):
            return path.read_bytes()

    def sizes() -> np.ndarray:
        with reading(folder):
            prefix = f"{folder}{os.sep}"  # pathlib would take longer than the system does
            return np.array([os.stat(prefix + name).st_size for name in names])[:, None]  # noqa: PTH116

    return Pack(str(folder), names, read, class_name(folder.name), sizes)


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> list[str]:
    if (real := folder.resolve()) in above:
        raise JComposerError(f"{folder} is a link to a folder that holds it. Remove the link.")
    folders, files = scan(folder)
    return files + [f"{name}/{below}" for name in folders for below in _walk(folder / name, (*above, real))]


def _holds_image(path: Path) -> bool:
    if not path.is_file():  # opening a pipe would block
        return False
    with reading(path), path.open("rb") as file:
        return is_image(file)
