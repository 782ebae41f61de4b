"""Reads text files to the same text, whichever system or editor saved them, in bounded memory."""

import contextlib
import glob
import io
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...storage.compression import decompressed
from ...utils.errors import JComposerError, printable
from ...utils.text import decode
from .files import gunzip, is_stray, list_folder, reading
from .limits import MOST_COMPRESSION, check_size, check_unpacking

__all__ = ["TextFile", "any_suffix_case", "decode_text", "find_files", "read_text", "subfolder_error"]


class TextFile(NamedTuple):
    """A file on this machine, which errors call `name`. `advance` is told of the bytes that are read from it."""

    path: Path
    name: str
    advance: Callable[[int], None] = lambda count: None

    @contextlib.contextmanager
    def open(self) -> Iterator[Callable[[int], bytes]]:
        """Yields a function that reads it, decompressed. Its first bytes tell how, since suffixes lie."""
        done, given, is_measured = 0, 0, False

        def read(count: int) -> bytes:
            nonlocal done, given, is_measured
            data, before, done = stream.read(count), done, file.tell()
            self.advance(done - before)
            if (given := given + len(data)) > MOST_COMPRESSION * done and not is_measured:
                is_measured = self._measure()  # at once, since tokenising up to the limit would take minutes
            return data

        with self._unpacked() as (file, stream):
            yield read

    def _measure(self) -> bool:
        size = 0
        with self._unpacked() as (file, stream):
            while data := stream.read(1 << 20):
                check_unpacking(size := size + len(data), file.tell(), self.name)
        return True

    @contextlib.contextmanager
    def _unpacked(self) -> Iterator[tuple[Any, Any]]:
        with reading(self.name), self.path.open("rb") as file:
            if file.peek(4).startswith(b"PK\3\4"):
                raise JComposerError(f"{self.name} is a zip archive. Unpack it, or save it as text or CSV.")
            with decompressed(file, self.name) as stream:
                yield file, stream

    def pieces(self) -> Iterator[str]:
        """Its text, with plain newlines and no byte-order mark."""
        with self.open() as read:
            yield from decode(read, self.name)

    def lines(self) -> Iterator[str]:
        """Each with its newline."""
        begun: list[str] = []
        number = 1
        for piece in self.pieces():
            *whole, rest = piece.split("\n")
            for line in whole:
                yield "".join([*begun, line, "\n"])
                begun.clear()
            begun.append(rest)
            number += len(whole)
            check_size(sum(map(len, begun)), f"Line {number} of {self.name}")
        if last := "".join(begun):
            yield last


def read_text(files: Sequence[TextFile]) -> Iterator[str]:
    """The text of each file in turn, in pieces. Every file starts on a new line."""
    last = "\n"
    for file in files:
        if not last.endswith("\n"):
            yield "\n"
        last = ""
        for last in file.pieces():
            yield last
        if not last:
            raise JComposerError(f"{file.name} is empty. Put text in it, or leave it out.")


def decode_text(raw: bytes, name: str) -> str:
    """The text in `raw`, which may be gzipped, with plain newlines and no byte-order mark.

    Errors call the file `name`.
    """
    return "".join(decode(io.BytesIO(gunzip(raw, name)).read, name))


def find_files(path: Path) -> list[Path]:
    """The file itself, a folder's files, or those that match a glob."""
    with reading(path):
        if path.is_dir():
            found = [entry for entry in list_folder(path) if not entry.is_dir()]
            problem = f"{path} holds no files. Put some in it, or check the path."
            if below := next((entry for entry in list_folder(path) if _holds_files(entry)), None):
                raise subfolder_error(path, below.name)
        elif path.exists():
            return [path]
        elif re.search(r"[*?[]", str(path)):
            found, problem = _glob(path), f"No file matches {path}. Check the pattern."
        else:
            found, problem = [], f"{path} does not exist. Check the path."
    if not found:
        raise JComposerError(problem)
    return found


def subfolder_error(folder: object, name: str) -> JComposerError:
    """It may hold more of the text, or what was set aside."""
    fix = f"Name {folder}/**/* to read every subfolder too, or {folder}/* to leave them out."
    return JComposerError(printable(f"{folder} has files in the subfolder {name}. {fix}"))


def any_suffix_case(pattern: str) -> str:
    """A glob by which `*.txt` finds `A.TXT` too."""
    suffix = "".join(re.findall(r"(?:\.\w+)+$", pattern))
    return pattern.removesuffix(suffix) + re.sub("[a-z]", lambda c: f"[{c[0]}{c[0].upper()}]", suffix.lower())


def _holds_files(path: Path) -> bool:
    return path.is_dir() and any(not entry.is_dir() or _holds_files(entry) for entry in list_folder(path))


def _glob(pattern: Path) -> list[Path]:
    # The part that exists is literal, so a folder may be called "books [2024]".
    root = next((parent for parent in pattern.parents if parent.is_dir()), Path())
    # Unlike Path.glob, this gives files for a final `**` on every Python version.
    names = glob.glob(any_suffix_case(str(pattern.relative_to(root))), root_dir=root, recursive=True)  # noqa: PTH207
    paths = {root / name for name in names if not any(map(is_stray, Path(name).parts))}
    return sorted(path for path in paths if not path.is_dir())
