"""Reads tables a row at a time: JSON Lines, CSV, TSV, Parquet and Arrow, compressed or not."""

import collections
import contextlib
import csv
import functools
import io
import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...storage import Location, locate
from ...utils.errors import JComposerError, printable
from .files import REPLACE_IT, reading
from .header import Header, IsHeader, find_header
from .limits import check_size, check_unpacking
from .text import TextFile

__all__ = ["Format", "Record", "at_place", "format_of", "read_rows"]

Rows = Iterator[tuple[int, dict[str, Any]]]
Record = tuple[str, dict[str, Any]]  # a row, after the place that errors name


class Format(NamedTuple):
    name: str
    read: Callable[[TextFile, IsHeader], Rows]
    unit: str  # what its numbers count, from 1

    def records(self, file: TextFile, is_header: IsHeader) -> Iterator[Record]:
        row = None
        for number, row in self.read(file, is_header):
            yield f"{file.name}, {self.unit} {number}", row
        if row is None:
            raise JComposerError(f"{file.name} has no rows. Put some in it, or leave it out.")


def read_rows(path: str | os.PathLike[str] | Location, is_header: IsHeader = bool) -> Iterator[Record]:
    """Each row of a local or remote file. It is JSON Lines unless its suffix differs."""
    location = locate(path, "path")
    name, format = printable(location), format_of(location.name) or _JSON
    with contextlib.ExitStack() as stack:
        if (local := location.local) is None:
            local = Path(stack.enter_context(tempfile.TemporaryDirectory()), "rows")
            with reading(name):
                location.download(local)
        yield from format.records(TextFile(local, name), is_header)


def format_of(name: str) -> Format | None:
    """By the file's name. None is plain text."""
    return _BY_SUFFIX.get(Path(re.sub(r"\.(gz|gzip|bz2|xz|zst|zstd|lz4)$", "", name.lower())).suffix)


@contextlib.contextmanager
def at_place(place: str) -> Iterator[None]:
    """Names a record's place in any error that is raised inside."""
    try:
        yield
    except JComposerError as error:
        raise JComposerError(printable(f"{place}: {error}")) from None


def _refusal(file: TextFile, line: int, problem: str) -> JComposerError:
    return JComposerError(printable(f"{file.name}, line {line}: {problem}"))


def _json_rows(file: TextFile, is_header: IsHeader) -> Rows:
    lines, is_first = file.lines(), True
    for number, line in enumerate(lines, 1):
        if not (line := line.lstrip("\ufeff").strip()):  # files that were joined keep their marks
            continue
        if is_first and re.match(r"\[\s*(\{|$)", line):
            yield from _json_list(file, number, _joined(file, itertools.chain([line, "\n"], lines)))
            return
        is_first = False
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise _bad_json(file, number, error) from None
        yield number, _as_row(file, number, row)


def _joined(file: TextFile, lines: Iterator[str]) -> str:
    text = io.StringIO()
    for line in lines:
        text.write(line)
        check_size(text.tell(), f"The list in {file.name}")
    return text.getvalue()


def _json_list(file: TextFile, first: int, text: str) -> Rows:
    """One list of all the rows, which many a .json file is."""
    try:
        rows = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _bad_json(file, first + getattr(error, "lineno", 1) - 1, error) from None
    decoder, gap, line, start, end = json.JSONDecoder(), re.compile(r"[\s,]*"), first, 0, 1
    for row in rows:  # once more, for the line on which each begins
        previous, start = start, next(gap.finditer(text, end)).end()
        line, end = line + text.count("\n", previous, start), decoder.raw_decode(text, start)[1]
        yield line, _as_row(file, line, row)


def _bad_json(file: TextFile, line: int, error: Exception) -> JComposerError:
    detail = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large or deep"
    return _refusal(file, line, f"this is not valid JSON ({detail}). Write one object on each line.")


def _as_row(file: TextFile, line: int, row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise _refusal(file, line, f'expected an object, such as {{"text": "..."}}, not {json.dumps(row):.40}.')
    return row


def _csv_rows(file: TextFile, is_header: IsHeader, *, usual: str) -> Rows:
    csv.field_size_limit(2**31 - 1)
    unwatched = TextFile(file.path, file.name)
    if header := find_header(unwatched.lines(), file.name, usual, is_header):
        is_quoted = header.separator != "\t" or _quotes_cells(unwatched, header)
        yield from _separated(file, header, csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE)


def _quotes_cells(file: TextFile, header: Header) -> bool:
    """Spreadsheets and pandas quote a TSV file's cells. In other files a quote is text, and breaks their rules."""

    def count(quoting: Any) -> int:
        with contextlib.suppress(JComposerError):
            return sum(1 for _ in _separated(file, header, quoting))
        return 0

    if not any('"' in piece for piece in file.pieces()) or not (quoted := count(csv.QUOTE_MINIMAL)):
        return False
    # A quote that opens in one row and closes in a later one would swallow those between.
    has_columns = "\t" in next(itertools.islice(file.lines(), header.line - 1, None))
    return not has_columns or count(csv.QUOTE_NONE) <= quoted


def _separated(file: TextFile, header: Header, quoting: Any) -> Rows:
    start, separator = header
    first = next(lines := itertools.islice(file.lines(), start - 1, None))
    is_spaced = f"{separator} " in first  # else a space is part of the text
    dialect: dict[str, Any] = {"delimiter": separator, "quoting": quoting, "skipinitialspace": is_spaced}
    reader, line = csv.reader(itertools.chain([first], lines), strict=True, **dialect), start
    try:
        names = [name.strip() for name in next(reader)]
        if twice := [name for name, count in collections.Counter(names).items() if name and count > 1]:
            raise _refusal(file, line, f"two columns are called {twice[0]!r:.40}. Rename one.")
        blank = names.index("") if "" in names else 0  # any later column without a name goes by its number
        keys = [name if name or index == blank else f"column {index + 1}" for index, name in enumerate(names)]
        while (line := start + reader.line_num) and (cells := next(reader, None)) is not None:
            is_repeat = len(cells) > 1 and [cells[0].lstrip("\ufeff"), *cells[1:]] == names  # in files that were joined
            if is_repeat or not "".join(cells).strip():
                continue
            if any(names[len(cells) :]) or any(cells[len(names) :]):
                problem = f"there are {len(cells)} cells, but the header on line {start} has {len(names)}"
                fix = (
                    f"Put quotes around text with {separator!r} in it." if cells[len(names) :] else "Complete the row."
                )
                raise _refusal(file, line, f"{problem}. {fix}")
            yield line, {key: x for key, name, x in zip(keys, names, cells, strict=False) if x or key == name}
    except csv.Error as error:
        raise _refusal(file, line, f"the quotes do not pair up ({error}). Write a quote within a cell twice.") from None


def _arrow_rows(file: TextFile, is_header: IsHeader, *, parquet: bool) -> Rows:
    arrow, numbers = _import_arrow(file.name), itertools.count(1)
    with reading(file.name), _unpacked(file, parquet) as stream:
        done = 0
        try:
            if parquet:  # by default it would read whole columns ahead
                table = arrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                groups = map(table.metadata.row_group, range(table.num_row_groups))
                check_unpacking(sum(group.total_byte_size for group in groups), file.path.stat().st_size, file.name)
                batches, total = table.iter_batches(256, use_threads=False), table.metadata.num_rows
            elif stream.peek(6).startswith(b"ARROW1"):
                table = arrow.ipc.open_file(stream)
                batches, total = map(table.get_batch, range(table.num_record_batches)), 0
            else:
                batches, total = arrow.ipc.open_stream(stream), 0
            size = file.path.stat().st_size
            for batch in batches:
                batch.validate(full=True)  # Arrow trusts a file's offsets, and would read beyond its memory
                yield from ((next(numbers), row) for row in batch.to_pylist())
                file.advance(step := min(size - done, size * len(batch) // total if total else batch.nbytes))
                done += step
        except (arrow.ArrowException, ValueError, OverflowError, MemoryError):
            kind = "Parquet" if parquet else "Arrow"
            raise JComposerError(
                f"{file.name} is not a valid {kind} file, or is damaged or cut short. {REPLACE_IT}"
            ) from None


def _import_arrow(name: str) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise JComposerError(f"Reading {name} needs pyarrow. Run: pip install 'jcomposer[text]'") from None
    return pyarrow


@contextlib.contextmanager
def _unpacked(file: TextFile, parquet: bool) -> Iterator[Any]:
    """These formats are read by offset, so one that was compressed as a whole is first written out."""
    with file.path.open("rb") as stream:
        if stream.peek(6).startswith(b"PAR1" if parquet else (b"ARROW1", b"\xff\xff\xff\xff")):
            yield stream
            return
    with tempfile.TemporaryFile() as copy, TextFile(file.path, file.name).open() as read:
        copy.writelines(iter(lambda: read(1 << 20), b""))
        copy.seek(0)
        yield copy


_JSON = Format("json", _json_rows, "line")
_BY_SUFFIX = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _JSON),
    **dict.fromkeys([".parquet", ".pq"], Format("parquet", functools.partial(_arrow_rows, parquet=True), "row")),
    ".arrow": Format("arrow", functools.partial(_arrow_rows, parquet=False), "row"),
    ".csv": Format("csv", functools.partial(_csv_rows, usual=","), "line"),
    ".tsv": Format("tsv", functools.partial(_csv_rows, usual="\t"), "line"),
}
