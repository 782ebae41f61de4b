"""The tables and images in a run folder."""

import contextlib
import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..checkpoint.manifest import stays_inside
from ..core.paths import as_file_name
from ..storage.ownership import set_aside
from ..storage.retries import retrying
from ..storage.urls import local
from ..utils.errors import JComposerError
from ..utils.run_files import MEDIA
from .logger import Masks
from .pictures import as_png, pictures

__all__ = ["Media", "as_records", "as_rows", "digest", "read_lines", "safe_name"]


class Media:
    """Lists each file that it writes. A run folder may hold the user's `images/` too, so it touches no others."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: dict[str, str] = {}  # by the folder's name

    def add_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], step: int) -> None:
        lines = "".join(json.dumps(record) + "\n" for record in as_records(columns, rows))
        self._add(name, step, {f"{self._home('tables', name)}/{step}.jsonl": lines.encode()})

    def add_images(self, name: str, images: np.ndarray, masks: Masks | None, step: int) -> None:
        stem = f"{self._home('images', name)}/{step}"
        files = {
            f"{stem}-{index}{'' if mask is None else f'-{safe_name(mask)}'}.png": as_png(picture)
            for index, mask, picture in pictures(images, masks)
        }
        self._add(name, step, files)

    def files(self) -> list[str]:
        return [file for entry in self._entries() for file in entry["files"]]

    def drop_after(self, step: int) -> None:
        entries = self._entries()
        kept = [entry for entry in entries if entry["step"] <= step]
        self._names = {entry["files"][0].rpartition("/")[0].casefold(): entry["name"] for entry in kept}
        for file in (file for entry in entries if entry["step"] > step for file in entry["files"]):
            with contextlib.suppress(OSError):
                (self._folder / file).unlink(missing_ok=True)
                (self._folder / file).parent.rmdir()
        if (index := self._folder / MEDIA).exists():
            retrying(lambda: index.write_text("".join(json.dumps(entry) + "\n" for entry in kept)), f"write {index}")

    def _entries(self) -> list[dict[str, Any]]:
        def is_ours(file: object) -> bool:
            return isinstance(file, str) and file.startswith(("tables/", "images/")) and stays_inside(file)

        entries = read_lines(self._folder / MEDIA)
        return [each for each in entries if "name" in each and each.get("files") and all(map(is_ours, each["files"]))]

    def _home(self, kind: str, name: str) -> str:
        home = f"{kind}/{safe_name(name)}"
        if self._names.setdefault(home.casefold(), name) != name:
            home = f"{home}-{digest(name)}"
        return home

    def _add(self, name: str, step: int, files: dict[str, bytes]) -> None:
        def write() -> None:
            (self._folder / MEDIA).parent.mkdir(exist_ok=True)
            with (self._folder / MEDIA).open("a") as index:  # first, so that a kill leaves no file unlisted
                index.write(json.dumps({"step": step, "name": name, "files": list(files)}) + "\n")
            for file, content in files.items():
                (self._folder / file).parent.mkdir(parents=True, exist_ok=True)
                (self._folder / file).write_bytes(content)

        taken = {file for file in files if (self._folder / file).exists()}
        for file in taken - set(self.files()) if taken else ():
            set_aside(local(self._folder / file))
        retrying(write, f"write {self._folder / next(iter(files))}")


def safe_name(name: str) -> str:
    """One part of a path, whatever `name` holds."""
    safe = as_file_name(name).replace("..", "__")
    return safe if safe.strip(". ") and len(safe.encode()) <= 160 else f"{safe[:40].strip('. ')}_{digest(name)}"


def as_rows(name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """A copy that JSON can hold."""
    cells = [[_cell(value) for value in row] for row in rows]
    if len(set(columns)) < len(columns) or any(len(row) != len(columns) for row in cells):
        raise JComposerError(
            f"Cannot log the table {name!r}: it takes distinct columns, and a value for each in a row."
        )
    return cells


def as_records(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in rows]


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The objects with a step in a file of our own. A kill may have torn a line."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                found.append(json.loads(line))
    return [each for each in found if isinstance(each, dict) and isinstance(each.get("step"), int)]


def _cell(value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        value = np.asarray(jax.device_get(value)).tolist()
    if isinstance(value, list | tuple):
        return [_cell(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _cell(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
