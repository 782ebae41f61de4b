"""Finds the splits of a set of images in a folder, a store or a list of shards."""

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...storage import Location, locate
from ...utils.errors import JComposerError, warn
from ..io.cache import Cache
from ..io.files import is_stray
from ..io.finding import expand_ranges
from .array_records import record_pack
from .class_folders import ClassFolders, scan
from .packs import Pack, Split, split_named
from .tars import tar_packs

__all__ = ["find_splits"]

_SHARD = re.compile(r"\.(tar|array_?record(?:-\d+-of-(\d+))?)$", re.IGNORECASE)
_PACKED_SHARD = re.compile(r"\.(tgz|tar\.(gz|bz2|xz|zst))$", re.IGNORECASE)
_LAYOUTS = "Point datadir at a folder of class folders, or at uncompressed tar or ArrayRecord shards."


@dataclass(frozen=True)
class _Shards:
    """Nothing is fetched or indexed until it is asked for."""

    locations: Sequence[Location]
    cache: Cache

    def packs(self) -> list[Pack]:
        packs = []
        for shard, file in zip(self.locations, self.cache.files(self.locations), strict=True):
            is_tar = shard.name.lower().endswith(".tar")
            packs += tar_packs(file, str(shard), self.cache) if is_tar else [record_pack(file, str(shard), self.cache)]
        if len({isinstance(pack.labels, str) for pack in packs}) > 1:
            problem = f"Some shards beside {self.locations[0]} number their classes, and some have class folders."
            raise JComposerError(f"{problem} Pack them all in one way.")
        return sorted(packs, key=lambda pack: pack.labels if isinstance(pack.labels, str) else "")

    def classes(self) -> list[str]:
        return _Opened(self.packs()).classes()


@dataclass(frozen=True)
class _Opened:
    found: list[Pack]

    def packs(self) -> list[Pack]:
        return self.found

    def classes(self) -> list[str]:
        return [pack.labels for pack in self.found if isinstance(pack.labels, str)]


def find_splits(datadir: str | Path, cache: Cache) -> dict[str | None, Split]:
    """By the names `train`, `val` and `test`. Images that are not split are under None."""
    root = locate(datadir, "datadir")
    if _SHARD.search(root.name) and not (root.local and root.local.is_dir()):
        return _split_shards([locate(name, "datadir") for name in expand_ranges(str(datadir))], cache)
    if root.local and not root.local.is_dir():
        raise JComposerError(f"{root} {'is a file' if root.local.exists() else 'does not exist'}. {_LAYOUTS}")
    folders, shards = _entries(root)
    splits: dict[str | None, Split] = {}
    for name in filter(split_named, folders):
        # A folder of plain images may be a class, such as the train beside car and bus.
        classes, inner = _entries(root / name)
        if split_named(name) in splits and (classes or inner):
            raise JComposerError(f"{root} has two folders for one split, {name} and another. Point datadir at one.")
        if classes and root.local:
            splits[split_named(name)] = ClassFolders(root.local / name)
        elif inner:
            splits[split_named(name)] = _Shards(inner, cache)
    if splits:
        if len(splits) == 1 and root.local and (others := [name for name in folders if not split_named(name)]):
            warn(f"{root} is taken to hold one split, so its other folders, such as {others[0]}, are left out.")
        return splits
    if root.local and not all(map(split_named, folders)):
        return {None: ClassFolders(root.local)}
    if shards:
        return _split_shards(shards, cache)
    remote = "" if root.local else " A store must hold shards. Name those on the web, as in train-{000..146}.tar."
    raise JComposerError(f"Found no class folders or shards in {root}. {_LAYOUTS}{remote}")


def _entries(folder: Location) -> tuple[list[str], list[Location]]:
    """The names of what may be folders in it, and its shards."""
    folders, files = scan(folder.local) if folder.local else (folder.names(),) * 2
    shards = [name for name in files if _SHARD.search(name) and not is_stray(name)]
    patterns = {re.sub(r"\d", "", name) for name in shards}
    for name in filter(_PACKED_SHARD.search, files):
        if re.sub(r"\d", "", plain := _PACKED_SHARD.sub(".tar", name)) in patterns and plain not in shards:
            raise JComposerError(f"{folder / name} is compressed, unlike the shards beside it. Decompress it.")
    sets = collections.Counter(re.sub(r"-\d+(-of-\d+)$", r"-*\1", name) for name in shards)
    for name, count in sets.items():
        if "-*-of-" in name and count != int(name.rpartition("-")[2]):
            raise JComposerError(f"{folder} has {count} of the shards {name}. Copy the others too.")
    return folders, [folder / name for name in shards]


def _split_shards(shards: list[Location], cache: Cache) -> dict[str | None, Split]:
    """By a word in their names, or else by the folders inside them."""
    named = collections.defaultdict(list)
    for shard in shards:
        words = reversed(re.findall(r"[a-zA-Z]+", shard.name))
        named[next(filter(None, map(split_named, words)), None)].append(shard)
    if None not in named:
        return {split: _Shards(found, cache) for split, found in named.items()}
    if len(named) > 1:
        raise JComposerError(f"{named[None][0]} has no split in its name, as the others do. Rename or move it.")
    inner = collections.defaultdict(list)
    for pack in _Shards(shards, cache).packs():
        inner[pack.split].append(pack)
    if None in inner and len(inner) > 1:
        raise JComposerError(f"{inner[None][0].where} has no folder for a split, as the others do. Pack it again.")
    return {split: _Opened(packs) for split, packs in inner.items()}
