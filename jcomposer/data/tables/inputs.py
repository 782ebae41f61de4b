"""What a model is given: columns of a table, and for a trained one also files, folders and texts."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ...storage.urls import is_url
from ...utils.errors import JComposerError, printable
from ..io.cache import Cache
from ..io.finding import find_files
from ..io.limits import check_length
from ..io.rows import Record, format_of
from ..language.inputs import Texts, check_files, open_input
from ..language.messages import as_text
from ..vision.decoding import IMAGE_SUFFIXES
from ..vision.packs import NOTES, warn_of_others
from .cells import as_words, cell_of, is_empty
from .images import find_image
from .tabular import records_of

__all__ = ["INPUT", "Inputs", "listed"]

INPUT = "input"  # the column of what came in no table

_FILE_NAME = re.compile(r"\S+\.(txt|xlsx?|ods|gz|zst|zip)", re.IGNORECASE)
_ANY_PATH = re.compile(r"\S+(\.[A-Za-z]\w{1,6}|/)")


def listed(given: Any) -> list[Any]:
    """One input or many, as a list that can be read twice."""
    if hasattr(given, "to_dict") and hasattr(given, "iloc") and given.ndim == 2:  # a data frame
        return given.to_dict("records")
    return [given] if isinstance(given, str | os.PathLike | Mapping) else list(given)


class Inputs(NamedTuple):
    """The columns that hold a model's input."""

    kind: Literal["text", "image", "words"]
    names: Sequence[str]

    def read(self, place: str, record: Mapping[str, Any]) -> tuple[Any, ...]:
        """A row's texts, its image's path, or its words."""
        names = [INPUT] if list(record) == [INPUT] and len(self.names) == 1 else self.names
        cells = {name: cell_of(record, name) for name in names}
        if all(map(is_empty, cells.values())):
            raise JComposerError(f"the {names[0]} is empty. Fill it in, or remove the row.")
        if self.kind == "words":
            return tuple(as_text(word, "word") for word in as_words(cells[names[0]], names[0]))
        texts = tuple("" if is_empty(cell) else as_text(cell, name) for name, cell in cells.items())
        check_length(sum(map(len, texts)), "the row")
        return (find_image(texts[0], place),) if self.kind == "image" else texts

    def records(self, given: Sequence[Any]) -> Iterator[Record]:
        """A table's rows, a text file's lines, a folder's images, and whatever is an input itself."""
        for number, each in enumerate(given, 1):
            if not self._is_path(each, is_alone=len(given) == 1):
                yield f"Input {number}", self._record(each, number)
            elif self.kind == "image" and not format_of(str(each)):
                yield from ((f"Input {number}", {INPUT: str(path)}) for path in _images(Path(each).expanduser()))
            elif isinstance(opened := open_input(files := check_files(each), Cache(), ("test", "val")), Texts):
                for file in opened.files:
                    lines = ((line, text.rstrip("\n")) for line, text in enumerate(file.lines(), 1) if text.strip())
                    yield from ((f"{file.name}, line {line}", {INPUT: text}) for line, text in lines)
            else:
                yield from records_of(files, [*self.names, INPUT], Cache(), ("test", "val"))

    def _is_path(self, given: Any, *, is_alone: bool) -> bool:
        """A name that looks like a file's is taken for one, so that a misspelt name is not classified as a text."""
        if not isinstance(given, str):
            return isinstance(given, os.PathLike)
        is_named = _FILE_NAME.fullmatch(given) or (format_of(given) and (" " not in given or is_url(given)))
        is_named = is_named or (is_alone and _ANY_PATH.fullmatch(given))
        return bool(self.kind == "image" or is_named or os.path.exists(given))  # noqa: PTH110  (it may be too long)

    def _record(self, given: Any, number: int) -> dict[str, Any]:
        if isinstance(given, Mapping):
            return {str(name): cell for name, cell in given.items()}
        if len(self.names) == 1:
            return {INPUT: given}
        if isinstance(given, str) or len(given) != len(self.names):
            problem = f"Input {number} is not a pair of texts, which this model reads."
            raise JComposerError(printable(f"{problem} Give a table with the columns {' and '.join(self.names)}."))
        return dict(zip(self.names, given, strict=True))


def _images(path: Path) -> list[Path]:
    """The file, or all in a folder and below it."""
    if not path.is_dir():
        return find_files(path)
    files = find_files(path / "**" / "*")
    warn_of_others([str(file) for file in files if not file.name.lower().endswith((*IMAGE_SUFFIXES, *NOTES))])
    return [file for file in files if file.name.lower().endswith(IMAGE_SUFFIXES)]
