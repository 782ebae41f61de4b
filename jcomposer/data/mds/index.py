"""Finds the `index.json` files of a set, and reads what they say of its shards."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...storage import Location
from ...storage.threads import in_order
from ...utils.errors import JComposerError, printable
from ..io.files import REPLACE_IT, is_stray, reading
from ..vision.packs import split_named

__all__ = ["Column", "Shard", "find_indexes", "holds_splits", "is_shard", "read_shards"]

_INDEX = "index.json"
_USUAL_FOLDERS = ("train", "val", "validation", "test")


class Column(NamedTuple):
    encoding: str
    size: int | None  # of a cell, unless each sample tells its own


@dataclass(frozen=True, eq=False)
class Shard:
    """One file of samples.

    Attributes:
        packed: The file that holds it compressed, if one was written.
        size: Its bytes, when it is not compressed.
        start: Where its first sample should start.
        hashes: Of those bytes, by algorithm.
    """

    file: Location
    packed: Location | None
    compression: str | None
    samples: int
    size: int
    start: int
    hashes: Mapping[str, str]
    columns: Mapping[str, Column]


def find_indexes(folder: Location) -> dict[str, Location]:
    """The folder's own index, or else the topmost ones below it, each by its relative folder."""
    if _is_index(folder / _INDEX):
        return {"": folder / _INDEX}
    if folder.exists():  # as a file
        return {}
    files = [name for name in folder.files() if not any(map(is_stray, name.split("/")))]
    homes = {posixpath.dirname(name) for name in files if name.endswith(f"/{_INDEX}") and _is_index(folder / name)}
    # The web cannot be listed, and links to folders are not.
    unlisted = {*(folder.names() or _USUAL_FOLDERS)} - {name.partition("/")[0] for name in files}
    homes |= {name for name in unlisted if not is_stray(name) and _is_index(folder / name / _INDEX)}
    prefixes = tuple(f"{home}/" for home in homes)
    if stray := next((name for name in files if is_shard(name) and not name.startswith(prefixes)), None):
        fix = "Copy it there, or let the MDSWriter finish."
        raise JComposerError(printable(f"{folder / stray} has no valid {_INDEX} beside it. {fix}"))
    return {home: folder / home / _INDEX for home in sorted(homes) if not home.startswith(prefixes)}


def holds_splits(indexes: Mapping[str, Location]) -> bool:
    return any(map(_split_of, indexes))


def read_shards(folder: Location, indexes: Mapping[str, Location], splits: Sequence[str]) -> list[Shard]:
    """All that hold samples. If the folder has splits, those of the first of `splits` that it has."""
    files = list(indexes.values())
    if holds_splits(indexes):
        choices = ([file for home, file in indexes.items() if _split_of(home) == split] for split in splits)
        if not (files := next(filter(None, choices), [])):
            fix = "Name the subfolder of one" + ("" if "train" in splits else ", or set val_fraction on both data sets")
            raise JComposerError(printable(f"{folder} has no {splits[0]} split, only {[*indexes]!s:.120}. {fix}."))
    shards = [shard for listed in in_order(_read, files, width=16) for shard in listed if shard.samples]
    if not shards:
        raise JComposerError(printable(f"{folder} has no samples. Write some with MDSWriter, or check the path."))
    return shards


def is_shard(name: str) -> bool:
    return bool(re.search(r"\.mds(\.\w+)?$", name))


def _is_index(file: Location) -> bool:
    """A table may have the same name."""
    return file.exists() and b'"shards"' in file.head(256)


def _split_of(home: str) -> str | None:
    return split_named(home.partition("/")[0])


def _read(index: Location) -> list[Shard]:
    with reading(str(index)):
        content = index.read()
    try:
        return [_shard(index, entry) for entry in json.loads(content)["shards"]]
    except JComposerError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise JComposerError(printable(f"{index} is damaged, or is no index of MDS shards. {REPLACE_IT}")) from None


def _shard(index: Location, entry: dict[str, Any]) -> Shard:
    if (entry["format"], entry["version"]) != ("mds", 2):
        problem = f"{index} lists shards of the format {entry['format']!r:.20}, version {entry['version']!r:.20}."
        raise JComposerError(printable(f"{problem} Only mds, version 2, can be read. Write them with MDSWriter."))
    raw, packed, samples = entry["raw_data"], entry["zip_data"], entry["samples"]
    sizes = [None if size is None else _count(size) for size in entry["column_sizes"]]
    columns = zip(entry["column_names"], entry["column_encodings"], sizes, strict=True)
    settings = {key: value for key, value in entry.items() if key not in ("raw_data", "zip_data", "samples")}
    return Shard(
        file=index.parent / raw["basename"],
        packed=index.parent / packed["basename"] if packed else None,
        compression=entry["compression"].partition(":")[0] if packed else None,
        samples=_count(samples),
        size=_count(raw["bytes"]),
        start=4 * (samples + 2) + len(json.dumps(settings)),
        hashes=dict(raw["hashes"]),
        columns={str(name): Column(str(encoding), size) for name, encoding, size in columns},
    )


def _count(number: Any) -> int:
    """A shard holds its counts and offsets in 32 bits."""
    if type(number) is not int or not 0 <= number < 2**32:
        raise ValueError(number)
    return number
