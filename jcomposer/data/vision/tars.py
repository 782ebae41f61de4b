"""Tar files of images, read in place by offset: WebDataset's `key.jpg` and `key.cls`, or class folders."""

import collections
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...storage import tars
from ...storage.compression import is_compressed
from ...utils.errors import JComposerError, printable
from ..io.cache import Cache
from ..io.files import is_stray, reading
from ..io.limits import MOST_CLASSES, check_size
from ..io.text import decode_text
from .class_index import class_name
from .decoding import IMAGE_SUFFIXES
from .packs import NOTES, Pack, split_named, warn_of_others

__all__ = ["tar_packs"]


class _Member(NamedTuple):
    name: str
    offset: int
    size: int
    label: int | None  # the content of a `.cls` file


def tar_packs(file: Path, where: str, cache: Cache) -> list[Pack]:
    """One pack for a WebDataset shard, and else one for each class folder. Messages call the file `where`."""
    with reading(where):
        members = [_Member(*member) for member in cache.index(file, lambda: _index(file, where))]
    images = [member for member in members if member.name.lower().endswith(IMAGE_SUFFIXES)]
    warn_of_others([f"{where}/{m.name}" for m in members if not m.name.lower().endswith(IMAGE_SUFFIXES + NOTES)])
    if not images:
        raise JComposerError(f"{where} holds no images. If it holds archives, unpack it.")
    if labels := {_key(member.name): member.label for member in members if member.label is not None}:
        return [_pack(file, where, images, _paired(images, labels, where))]
    return [_pack(file, where, sorted(found), *place) for place, found in _by_folder(images, where).items()]


def _index(file: Path, where: str) -> list[_Member]:
    members: dict[str, _Member] = {}
    with file.open("rb") as stream:
        if is_compressed(stream.peek(512)):
            raise JComposerError(f"{where} is compressed, so it cannot be read by offset. Decompress it.")
        for member in tars.members(stream):
            name, offset, size = _plain(member.name), member.offset_data, member.size
            if any(map(is_stray, name.split("/"))):
                continue
            if name in members:
                raise JComposerError(printable(f"{where} holds {name} twice. Pack it again."))
            if member.islnk() and _plain(member.linkname) in members:  # a file with two names is stored once
                _, offset, size, _ = members[_plain(member.linkname)]
            elif not tars.is_plain(member):
                raise JComposerError(printable(f"{where}/{name} is not a plain file. Pack it with tar --dereference."))
            check_size(size, f"{where}/{name}")
            label = None
            if name.lower().endswith(".cls"):
                stream.seek(offset)
                label = _label(stream.read(min(size, 256)), f"{where}/{name}")
            members[name] = _Member(name, offset, size, label)
    return list(members.values())


def _plain(name: str) -> str:
    return re.sub(r"^(\.?/)+", "", name.replace("\\", "/"))


def _label(content: bytes, name: str) -> int:
    text = decode_text(content, printable(name)).strip()
    if not (text.isdecimal() and int(text) < MOST_CLASSES):
        fix = f"Write the class's number in it, from 0 to {MOST_CLASSES - 1:,}."
        raise JComposerError(printable(f"{name} holds {content!r:.40}. {fix}"))
    return int(text)


def _key(name: str) -> str:
    return name.rpartition(".")[0]


def _paired(images: list[_Member], labels: dict[str, int], where: str) -> list[int]:
    counts = collections.Counter(_key(image.name) for image in images)
    for key in (*counts, *labels):
        if counts[key] != 1 or key not in labels:
            raise JComposerError(printable(f"{where}/{key} needs one image and one .cls file. Pack the shard again."))
    return [labels[_key(image.name)] for image in images]


def _by_folder(images: list[_Member], where: str) -> dict[tuple[str, str | None], list[_Member]]:
    """By class and split. The class is the folder below a split's, or else the one that holds the image."""
    found, roots = collections.defaultdict(list), set()
    for image in images:
        folders = image.name.split("/")[:-1]
        splits = [depth for depth, name in enumerate(folders[:-1]) if split_named(name)]
        depth = splits[-1] + 1 if splits else len(folders) - 1
        roots.add((*folders[: depth - bool(splits)], bool(splits)))
        if not folders or len(roots) > 1:
            raise JComposerError(
                printable(f"The class of {where}/{image.name} cannot be read from its path. ")
                + "Pack each image as class/name.jpg, or as key.jpg with its number in key.cls."
            )
        found[class_name(folders[depth]), split_named(folders[depth - 1]) if splits else None].append(image)
    return found


def _pack(file: Path, where: str, images: list[_Member], labels: str | list[int], split: str | None = None) -> Pack:
    spans = np.array([(image.offset, image.size) for image in images])

    def read(position: int) -> bytes:
        offset, size = spans[position].tolist()
        with reading(where), file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(size)

    return Pack(where, [image.name for image in images], read, labels, lambda: spans[:, 1:], split)
