"""The latest tables and images in a run folder."""

import contextlib
import io
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from PIL import Image

from ..utils.run_files import MEDIA
from .lines import Note, read_objects

__all__ = ["IMAGE_ERRORS", "Logged", "read_media", "thumbnail"]

IMAGE_ERRORS = (SyntaxError, RuntimeError, Image.DecompressionBombError)  # Pillow's, beside OSError

_MAX_ROWS = 100
_MAX_IMAGES = 32
_MAX_SIDE = 512


@dataclass(frozen=True)
class Logged:
    """The first `rows` of a table, or the first `images` (WebP, by caption), out of `count`."""

    name: str
    step: int
    count: int
    rows: list[dict[str, Any]]
    images: dict[str, bytes]


def read_media(folder: Path, note: Note) -> list[Logged]:
    """For each name the newest that is whole: a run lists its files before it writes them."""
    entries: dict[tuple[str, str], list[tuple[int, list[str]]]] = {}

    def take(entry: dict[str, Any]) -> None:
        files = entry["files"]
        (kind,) = {file.partition("/")[0] for file in map(str, files)}
        if kind not in ("tables", "images"):
            raise ValueError
        entries.setdefault((kind, str(entry["name"])), []).append((int(entry["step"]), list(map(str, files))))

    read_objects(folder / MEDIA, take, note)
    found = []
    for (kind, name), versions in entries.items():
        for step, files in reversed(versions):
            with contextlib.suppress(OSError, ValueError, *IMAGE_ERRORS):
                found.append((_table if kind == "tables" else _images)(folder, name, step, files, note))
                break
        else:
            note(f"cannot read the files of {name!r} in {kind}/.")
    return found


def _table(folder: Path, name: str, step: int, files: list[str], note: Note) -> Logged:
    rows: list[dict[str, Any]] = []
    read_objects(_inside(folder, files[0]), rows.append, note)
    return Logged(name, step, len(rows), rows[:_MAX_ROWS], {})


def _images(folder: Path, name: str, step: int, files: list[str], note: Note) -> Logged:
    images = {
        PurePosixPath(file).stem.partition("-")[2]: thumbnail(_inside(folder, file)) for file in files[:_MAX_IMAGES]
    }
    return Logged(name, step, len(files), [], images)


def _inside(folder: Path, file: str) -> Path:
    """A page gets passed on, so a folder from elsewhere must not draw other files into it."""
    path = (folder / file).resolve(strict=True)
    if not path.is_relative_to(folder.resolve()) or not path.is_file():
        raise ValueError
    return path


def thumbnail(png: Path | io.BytesIO) -> bytes:
    with Image.open(png, formats=["PNG"]) as image:
        image.thumbnail((_MAX_SIDE, _MAX_SIDE))
        image.save(buffer := io.BytesIO(), "WEBP", lossless=max(image.size) <= 128, quality=90)
    return buffer.getvalue()
