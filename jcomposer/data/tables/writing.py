"""Writes rows as CSV, TSV or JSON Lines, one at a time."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from ...storage import locate
from ...storage.disk import replacing
from ...storage.ownership import Ledger, in_the_way, stamp
from ...utils.errors import JComposerError, printable, require
from ...utils.validation import expand_path
from ..language.messages import is_missing

__all__ = ["check_out", "save_rows", "write_rows"]

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".jsonl": None}
_FORMULA = re.compile(r"\s*[=@+-]|[\t\r]")
_NUMBER = re.compile(r"[-+]\d+([.,]\d+)?([eE][-+]?\d+)?")


def check_out(out: str | os.PathLike[str]) -> Path:
    """Only an earlier file of results is replaced, and only if nobody has edited it."""
    path = expand_path(out, "out")
    require(path.suffix.lower() in _SEPARATORS, "out", "must end in .csv, .tsv or .jsonl.")
    file = locate(path, "out")
    if path.is_dir() or (file.exists() and file.size() and Ledger(file.parent).read().get(path.name) != stamp(file)):
        raise in_the_way(path)
    return path


def save_rows(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """The file appears whole, or not at all."""
    try:
        with replacing(path) as stream:
            text = io.TextIOWrapper(stream, "utf-8", "backslashreplace", newline="")
            write_rows(text, columns, rows, _SEPARATORS[path.suffix.lower()])
            text.detach()
            check_out(path)
        Ledger((file := locate(path, "out")).parent).add({path.name: stamp(file)})
    except OSError as error:
        raise JComposerError(printable(f"Cannot write {path}: {error.strerror}.")) from None


def write_rows(
    stream: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, Any]], separator: str | None = ","
) -> None:
    """Without a `separator`, as JSON Lines."""
    if separator is None:
        cleaned = ({name: None if is_missing(cell) else cell for name, cell in row.items()} for row in rows)
        stream.writelines(_as_json(row) + "\n" for row in cleaned)
        return
    writer, shown = csv.writer(stream, delimiter=separator, lineterminator="\n"), printable if stream.isatty() else str
    writer.writerow([shown(_as_cell(name)) for name in columns])
    writer.writerows([shown(_as_cell(row.get(name))) for name in columns] for row in rows)


def _as_cell(value: Any) -> str:
    """A spreadsheet runs a text that starts as a formula does, unless an apostrophe stands before it."""
    text = "" if is_missing(value) else _as_json(value) if isinstance(value, list | dict) else str(value)
    text = text.replace("\r\n", "\n").replace("\r", "\n")  # unquoted, a carriage return would begin a row
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
