"""Fetches a shard, unpacks and checks it, and finds where its cells lie."""

import bz2
import gzip
import hashlib
import importlib
import io
import uuid
from typing import Any, NamedTuple

import numpy as np

from ...storage import Location
from ...utils.errors import JComposerError, printable
from ..io.bounded_cache import BoundedCache, mapped
from ..io.files import REPLACE_IT, reading
from .index import Shard

__all__ = ["OpenShard", "open_shard", "stamp"]

_ARROW_CODECS = {"zstd": "zstd", "br": "brotli", "snappy": "snappy"}
_FASTEST_HASHES = ("xxh3_128", "xxh128", "xxh3_64", "xxh64", "xxh32", "sha1", "sha256")
_THIS_PROCESS = uuid.uuid4().hex


class OpenShard(NamedTuple):
    """Cell c of sample s is `content[edges[c, s] : edges[c + 1, s]]`. `name` is the file that it came from."""

    name: str
    content: memoryview
    edges: np.ndarray


class _Damaged(JComposerError):
    def __init__(self, file: object, problem: str) -> None:
        super().__init__(printable(f"{file} is damaged or cut short: {problem}. {REPLACE_IT}"))


def open_shard(shard: Shard, cache: BoundedCache | None, *, in_place: bool) -> OpenShard:
    """With `in_place`, only a shard that is remote or compressed goes through the `cache`."""
    file = _stored(shard)
    with reading(name := printable(file)):
        if in_place and file is shard.file and file.local:
            return _checked(shard, name, mapped(file.local))
        if cache is None:
            return _checked(shard, name, _fetched(shard, file))
        with cache.entry(stamp(shard)) as entry:
            if (copy := entry.read()) is not None:
                try:
                    return _checked(shard, name, copy)
                except _Damaged:
                    del copy  # and it is fetched again
            opened = _checked(shard, name, _fetched(shard, file))
            return opened._replace(content=entry.write(opened.content))


def stamp(shard: Shard) -> list[Any]:
    """What changes whenever the shard does. Without hashes, its entry in the index may well stay the same."""
    if shard.hashes:
        return [shard.size, shard.file.digest, shard.hashes]
    with reading(printable(file := _stored(shard))):
        return [shard.size, file.digest, file.version() or _THIS_PROCESS]


def _stored(shard: Shard) -> Location:
    """In a folder that `streaming` has read, it has put the unpacked files in the place of the compressed ones."""
    return shard.packed if shard.packed and not (shard.file.local and shard.file.exists()) else shard.file


def _fetched(shard: Shard, file: Location) -> memoryview:
    content = file.read()
    if file is shard.file:
        return memoryview(content)
    if shard.compression in ("gz", "bz2"):
        with (gzip.open if shard.compression == "gz" else bz2.open)(io.BytesIO(content)) as stream:
            return memoryview(stream.read(shard.size + 1))
    if shard.compression not in _ARROW_CODECS:
        problem = f"{file} has the compression {shard.compression!r:.20}, which is not known."
        raise JComposerError(printable(f"{problem} Write it with zstd, br, snappy, gz or bz2."))
    arrow = _module("pyarrow", file)
    return memoryview(arrow.decompress(content, shard.size, _ARROW_CODECS[shard.compression], asbytes=True))


def _checked(shard: Shard, name: str, content: memoryview) -> OpenShard:
    if len(content) != shard.size:
        raise _Damaged(name, f"it has {len(content):,} bytes, and its index says {shard.size:,}")
    if shard.hashes:
        algorithm = next((each for each in _FASTEST_HASHES if each in shard.hashes), min(shard.hashes))
        if _hash(algorithm, content, name) != shard.hashes[algorithm]:
            raise _Damaged(name, f"its {algorithm} hash is not the one in its index")
    if (edges := _edges(shard, np.frombuffer(content, np.uint8))) is None:
        raise _Damaged(name, "the sizes of its samples do not add up")
    return OpenShard(name, content, edges)


def _hash(algorithm: str, content: memoryview, name: str) -> str:
    if algorithm.startswith("xxh") and algorithm in (xxhash := _module("xxhash", name)).algorithms_available:
        return getattr(xxhash, algorithm)(content).hexdigest()
    if algorithm not in hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}:
        raise JComposerError(printable(f"{name} has the hash {algorithm!r:.20}, which is not known. Use xxh64."))
    return hashlib.new(algorithm, content).hexdigest()


def _edges(shard: Shard, content: np.ndarray) -> np.ndarray | None:
    """A shard starts with its count and its samples' offsets. A sample starts with the sizes that no column fixes."""
    table = 4 * (shard.samples + 2)
    if len(content) < table:
        return None
    numbers = content[:table].view("<u4").astype(np.int64)
    count, offsets = numbers[0], numbers[1:]
    varying = [place for place, column in enumerate(shard.columns.values(), 1) if column.size is None]
    head = 4 * len(varying)
    if count != shard.samples or offsets[0] < table or offsets[-1] != len(content) or np.diff(offsets).min() < head:
        return None
    sizes = np.empty((1 + len(shard.columns), count), np.int64)
    sizes[0], sizes[1:] = offsets[:-1] + head, [[column.size or 0] for column in shard.columns.values()]
    if varying:
        sizes[varying] = np.lib.stride_tricks.sliding_window_view(content, head)[offsets[:-1]].view("<u4").T
    edges = sizes.cumsum(axis=0)
    return edges.astype(np.uint32) if np.array_equal(edges[-1], offsets[1:]) else None


def _module(module: str, file: object) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise JComposerError(f"Reading {file} needs {module}. Run: pip install 'jcomposer[streaming]'") from None
