"""What is to be tokenised: text files, tables, or a Hugging Face data set."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...storage import Location, locate
from ...utils.components import as_list
from ...utils.errors import ConfigError, JComposerError, printable, require
from ..io.bounded_cache import BoundedCache
from ..io.cache import Cache
from ..io.files import reading
from ..io.finding import expand_ranges, find_files, find_remote_files
from ..io.header import IsHeader
from ..io.rows import Format, Record, format_of
from ..io.text import TextFile
from ..mds.index import find_indexes, holds_splits, is_shard, read_shards
from ..mds.order import SHUFFLED_SHARDS
from ..mds.samples import Samples
from .columns import find_columns, has_columns
from .saved import has_splits, saved_shards
from .shards import Shards
from .stored import TokenType
from .token_files import TokenFiles, is_token_file

__all__ = ["Input", "Texts", "check_files", "holds_text", "is_split", "open_input"]

Advance = Callable[[int], None]

_PICK_ONE = "Pick one kind with a glob, or list them apart, under mix."
_REMEMBERED_SIZE = 1 << 22  # a smaller file is hashed about as quickly as its hash is looked up


@dataclass(frozen=True)
class _Files:
    files: Sequence[TextFile]
    cache: Cache

    @property
    def name(self) -> str:
        return f"{self.files[0].name} and {len(self.files) - 1} more" if self.files[1:] else self.files[0].name

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.files]

    @property
    def size(self) -> int:
        return sum(file.path.stat().st_size for file in self.files)

    def content(self) -> list[Any]:
        """A kind and a digest for each file."""
        return [(getattr(_format(file), "name", "text"), self._digest(file)) for file in self.files]

    def _digest(self, file: TextFile) -> str:
        def digest() -> str:
            with file.path.open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()

        with reading(file.name):
            return digest() if file.path.stat().st_size < _REMEMBERED_SIZE else self.cache.index(file.path, digest)


class Texts(_Files):
    """Files of plain text."""

    def refuse_tables(self) -> None:
        """Under another name a table would be learnt as prose, with its brackets and its prompts."""
        for file in self.files:
            line = next(file.pieces(), "").lstrip().partition("\n")[0]
            names, suffix = re.split(r"[,;\t]", line.replace('"', "")), ".tsv" if "\t" in line else ".csv"
            if is_json := line.startswith(('{"', '[{"')):
                names, suffix = re.findall(r'"(\w+)":', line), ".jsonl"
            if (is_json or (names[1:] and all(map(str.isidentifier, names)))) and has_columns(names, None):
                raise JComposerError(
                    f"{file.name} holds a table, but is named as plain text. End its name in {suffix}."
                )


class _Tables(_Files):
    def records(self, advance: Advance, columns: Mapping[str, str] | None) -> Iterator[Record]:
        return self.rows(advance, functools.partial(has_columns, columns=columns))

    def rows(self, advance: Advance, is_header: IsHeader) -> Iterator[Record]:
        for file in self.files:
            format = _format(file)
            assert format
            for place, row in format.records(file._replace(advance=advance), is_header):
                yield place, _from_arrow(row) if format.unit == "row" else row


@dataclass(frozen=True)
class _HuggingFace:
    table: Any
    name = "the Hugging Face data set"
    names = (name,)

    @property
    def size(self) -> int:
        return self.table.data.nbytes

    def content(self) -> list[Any]:
        """Its own fingerprint tells how it was made, and not what it holds."""
        import pyarrow

        digest = hashlib.sha256()
        if self._is_transformed:
            for row in self.table:
                digest.update(json.dumps(row, default=_listed).encode())
        else:
            for rows in self.table.with_format("arrow").iter(1024):
                with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), rows.schema) as writer:
                    writer.write_table(rows)
                digest.update(sink.getvalue())
        return [("datasets", digest.hexdigest())]

    def records(self, advance: Advance, columns: Mapping[str, str] | None) -> Iterator[Record]:
        return self.rows(advance, bool)

    def rows(self, advance: Advance, is_header: IsHeader) -> Iterator[Record]:
        share = self.size // max(len(self.table), 1)
        for index, row in enumerate(self.table if self._is_transformed else self.table.with_format(None)):
            yield f"Row {index} of {self.name}", _from_arrow(row)
            advance(share)

    @property
    def _is_transformed(self) -> bool:
        return self.table.format["type"] == "custom"


Input = Texts | _Tables | _HuggingFace | Shards | TokenFiles


def holds_text(data: Any) -> bool:
    """Whether `data` is a Hugging Face data set that can only be meant for a language model."""
    if (kind := _hugging_face_class(data)) != "Dataset":
        return kind is not None  # `check_files` says what to do with the others
    try:
        columns = find_columns(list(row := data[0] if len(data) else {"text": ""}), None)
    except JComposerError:
        return False
    has_class = "label" in row or ("labels" in row and not isinstance(_listed(row["labels"]), list))
    return not ("input_ids" in columns and has_class)


def check_files(files: Any) -> Any:
    """`files` with absolute paths. Nothing is read yet."""
    if kind := _hugging_face_class(files):
        require("Dict" not in kind, "files", "holds several splits. Pass one, such as data['train'].")
        require(kind == "Dataset", "files", "is a stream, which cannot be packed into rows. Load it without streaming.")
        return files
    entries = as_list(files)
    require(entries, "files", "names no file.")
    for entry in entries:
        problem = f"expected files, folders, globs, URLs or a Hugging Face data set, not {entry!r:.60}."
        require(isinstance(entry, str | os.PathLike), "files", problem)
    return [locate(entry, "files").local or entry for entry in entries]


def is_split(files: Any) -> bool:
    """Whether they are saved `DatasetDict`s or MDS folders that bring their own splits."""
    if _hugging_face_class(files):
        return False
    kinds = {
        holds_splits(_indexes(each)) or (_may_be_folder(each) and has_splits(locate(each, "files")))
        for each in _expanded(files)
    }
    require(
        len(kinds) == 1,
        "files",
        "names both folders that have splits and files that have none. List them apart, under mix.",
    )
    return kinds.pop()


def open_input(
    files: Any,
    cache: Cache,
    splits: Sequence[str],
    token_dtype: TokenType | None = None,
    cache_limit: int | None = None,
    shuffled_shards: int = SHUFFLED_SHARDS,
) -> Input:
    """Finds the files, and fetches those that are remote. Where they have splits, it takes the first of `splits`."""
    if _hugging_face_class(files):
        return _HuggingFace(files)
    folders = [(locate(entry, "files"), _indexes(entry)) for entry in _expanded(files)]
    if any(indexes for _, indexes in folders):
        problem = "names both MDS folders and other files. List them apart, under mix."
        require(all(indexes for _, indexes in folders), "files", problem)
        shards = [shard for folder in folders for shard in read_shards(*folder, splits)]
        samples = Samples(shards, BoundedCache(cache.folder, cache_limit), shuffled_shards)
        return Shards(printable(", ".join(str(folder) for folder, _ in folders)), samples, token_dtype)
    locations = [location for entry in _expanded(files) for location in _find(entry, splits)]
    if shard := next((each for each in locations if is_shard(each.name)), None):
        raise ConfigError(printable(f"{shard} is an MDS shard. Name the folder that holds its index."), ("files",))
    found = [TextFile(*pair) for pair in zip(cache.files(locations), map(printable, locations), strict=True)]
    if ids := [file for file in found if is_token_file(file.name)]:
        if other := next((file for file in found if not is_token_file(file.name)), None):
            raise ConfigError(f"{ids[0].name} holds token ids, but {other.name} does not. {_PICK_ONE}", ("files",))
        return TokenFiles(ids, token_dtype)
    texts, tables = ([file for file in found if bool(_format(file)) == is_table] for is_table in (False, True))
    if texts and tables:
        problem = f"{texts[0].name} is plain text, but {tables[0].name} is a table"
        raise ConfigError(f"{problem}. {_PICK_ONE}", ("files",))
    return Texts(texts, cache) if texts else _Tables(tables, cache)


def _format(file: TextFile) -> Format | None:
    """An editor may have added `.txt` to a table's name."""
    return format_of(re.sub(r"(?i)\.txt(?=(\.\w+)?$)", "", file.name))


def _without_nulls(value: Any) -> Any:
    """Arrow gives each mapping in a column the keys of all the others, such as those of another tool's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return list(map(_without_nulls, value)) if is_nested else value


def _from_arrow(row: dict[str, Any]) -> dict[str, Any]:
    return {name: _without_nulls(cell) for name, cell in row.items()}


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value if isinstance(value, list) else repr(value)


def _hugging_face_class(data: Any) -> str | None:
    """By name, since importing `datasets` takes seconds."""
    names = (kind.__name__ for kind in type(data).__mro__ if kind.__module__.startswith("datasets."))
    return next((name for name in names if re.fullmatch(r"(Iterable)?Dataset(Dict)?", name)), None)


def _may_be_folder(entry: Path | str) -> bool:
    if isinstance(entry, str):
        return not (entry.lower().startswith("http") or format_of(entry) or re.search(r"[*?{]", entry))
    with reading(entry):
        return entry.is_dir()


def _indexes(entry: Path | str) -> dict[str, Location]:
    """Those of an MDS folder. On the web, only a final slash tells a folder."""
    is_folder = _may_be_folder(entry) or (isinstance(entry, str) and entry.endswith("/"))
    return find_indexes(locate(entry, "files")) if is_folder else {}


def _find(entry: Path | str, splits: Sequence[str]) -> list[Location]:
    if _may_be_folder(entry) and (shards := saved_shards(locate(entry, "files"), splits)):
        return shards
    return find_remote_files(entry) if isinstance(entry, str) else [locate(file, "files") for file in find_files(entry)]


def _expanded(files: Sequence[Path | str]) -> Iterator[Path | str]:
    for entry in files:
        if isinstance(entry, str):
            yield from expand_ranges(entry)
        else:
            yield from [entry] if os.path.lexists(entry) else map(Path, expand_ranges(str(entry)))
