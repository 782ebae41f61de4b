"""Reads text files to the same UTF-8 bytes, whichever system or editor saved them."""

import codecs
import glob
import re
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import JComposerError
from .files import gunzip, is_stray, list_folder, reading

__all__ = ["decode_text", "read_text"]

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
}


def read_text(files: Sequence[Path]) -> bytes:
    """The UTF-8 bytes of each file, folder or glob in turn. Every file starts on a new line."""
    if not files:
        raise JComposerError("No text files were given. Name at least one file, folder or glob.")
    pieces: list[bytes] = []
    for path in (path for entry in files for path in _expand(entry)):
        with reading(path):
            text = decode_text(path.read_bytes(), str(path))
        if not text:
            raise JComposerError(f"{path} is empty. Put text in it, or leave it out.")
        if pieces and not pieces[-1].endswith(b"\n"):
            pieces.append(b"\n")
        pieces.append(text.encode())
    return b"".join(pieces)


def decode_text(raw: bytes, name: str) -> str:
    """The text in `raw`, which may be gzipped, with plain newlines and no byte-order mark.

    Errors call the file `name`.
    """
    raw = gunzip(raw, name)
    encoding = _detect_encoding(raw)
    try:
        text = _tidy(raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = _tidy(raw[: error.start].decode(encoding)).count("\n") + 1
        raise JComposerError(
            f"{name}, line {line}: byte {raw[error.start]:#04x} is not valid {encoding}. Save the file as UTF-8 text."
        ) from None
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise JComposerError(f"{name}, line {line}: found binary data. Save the file as UTF-8 text.")
    return text


def _detect_encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as mostly ASCII text with a zero beside each character.
    even, odd = raw[0:4096:2], raw[1:4096:2]
    for encoding, low, high in ("UTF-16-LE", even, odd), ("UTF-16-BE", odd, even):
        plain = bytes(byte for byte, upper in zip(low, high, strict=False) if not upper)
        if 2 * len(plain) > len(low) and not re.search(rb"[\x00-\x08\x0e-\x1f]", plain):
            return encoding
    return "UTF-8"


def _tidy(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))


def _expand(path: Path) -> list[Path]:
    with reading(path):
        if path.is_dir():
            found = [entry for entry in list_folder(path) if not entry.is_dir()]
            problem = f"{path} holds no files. For those in its subfolders, use {path / '**' / '*'}."
        elif path.exists():
            return [path]
        elif re.search(r"[*?[]", str(path)):
            found, problem = _glob(path), f"No file matches {path}. Check the pattern."
        else:
            found, problem = [], f"{path} does not exist. Check the path."
    if not found:
        raise JComposerError(problem)
    return found


def _glob(pattern: Path) -> list[Path]:
    # The part that exists is literal, so a folder may be called "books [2024]".
    root = next((parent for parent in pattern.parents if parent.is_dir()), Path())
    # Unlike Path.glob, this gives files for a final `**` on every Python version.
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    paths = {root / name for name in names if not any(map(is_stray, Path(name).parts))}
    return sorted(path for path in paths if not path.is_dir())
