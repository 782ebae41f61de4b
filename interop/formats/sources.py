"""From what a user names to the reader of its format."""

import os
import re
from collections.abc import Iterator
from typing import Any

from jcomposer.checkpoint.finding import find_directory
from jcomposer.checkpoint.manifest import MANIFEST
from jcomposer.storage import Location, locate
from jcomposer.storage.compression import is_tar, unpacked_head

from .distributed import METADATA, read_distributed
from .index import WEIGHTS, read_index
from .packed import is_composer_name, is_deepspeed, is_foreign_tar, is_packed, refuse_deepspeed, unpack
from .safetensors import is_safetensors, read_safetensors
from .spans import Span, damaged, open_span, refusal
from .torch_save import is_torch_save, read_torch_save, refuse_modules

__all__ = ["SUFFIXES", "read", "recognizes"]

_MARKER, _INDEX = ".symlink", ".index.json"
_PICKLED = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar")
SUFFIXES = (*_PICKLED, ".safetensors", _INDEX, _MARKER)

_LATEST = "latest-rank0.pt"
_LFS = b"version https://git-lfs"
_SHARD = re.compile(r"-\d+-of-\d+\.")
_START = 512  # bytes that tell a format
_TAR_START = 1 << 16  # bytes that hold the name of a tar's first file
_MAX_TEXT = 1 << 28  # bytes of an index


def read(source: str | os.PathLike[str] | Location) -> Any:
    """The content of a PyTorch, safetensors or Composer file or folder, as plain values with `Tensor` leaves.

    Objects of any other class come back as `Opaque`.
    """
    place = locate(source, "source")
    if not place.exists():
        place = _file_for(place)
    if place.name.endswith(_MARKER):
        place = _follow(place)
    if place.local and (target := place.local.resolve()).name == METADATA:
        place = locate(target, "source")
    if place.name == METADATA:
        return read_distributed(place.parent)
    if is_deepspeed(place.name) or place.name.endswith(".distcp"):
        part = refusal(place, "is one part of a sharded checkpoint. Name its folder.")
        raise refuse_deepspeed(place) if is_deepspeed(place.name) else part
    file = open_span(place)
    return _read_shards(place, file) if _is_index(file) else _read_file(file)


def recognizes(place: Location) -> bool:
    """Whether `place` is for `read`, rather than a run, a checkpoint or an archive of jcomposer's own."""
    if place.exists():
        return _is_foreign(place)
    if _marker_of(place):
        return True
    if (place / MANIFEST).exists() or find_directory(place):
        return False
    return any(recognizes(place / name) for name in _candidates(place)) or any(map(is_deepspeed, place.names()))


# Files.


def _read_file(file: Span) -> Any:
    start = file.read(0, _START)
    if not _is_weights(start) and is_packed(start):
        file = unpack(file, lambda inner: _require_weights(file.name, inner))
        start = file.read(0, _START)
    _require_weights(file.name, start)
    if is_safetensors(start):
        return read_safetensors(file)
    content = read_torch_save(file)
    refuse_modules(content, file.name)
    return content


def _is_weights(start: bytes) -> bool:
    return is_safetensors(start) or is_torch_save(start)


def _require_weights(name: str, start: bytes) -> None:
    if not start:
        raise refusal(name, "is empty. Copy or download it again.")
    if start.startswith(_LFS):
        raise refusal(name, "is a Git LFS pointer, not the file itself. Run: git lfs pull")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise refusal(name, "is a web page. Use the link that downloads the file itself.")
    if not _is_weights(start):
        raise refusal(name, "is not a PyTorch, safetensors or Composer file, or else is damaged.")


def _is_index(file: Span) -> bool:
    start = file.read(0, _START)
    if _is_weights(start) or is_packed(start) or start.startswith(_LFS) or not 0 < file.size <= _MAX_TEXT:
        return False
    return file.name.lower().endswith(".json") or start.lstrip().startswith(b"{")


def _read_shards(place: Location, index: Span) -> dict[str, Any]:
    files = read_index(index.read(0, index.size), place)
    names = list(dict.fromkeys(files.values()))
    if missing := [name for name in names if not (place.parent / name).exists()]:
        raise refusal(place, f"lists '{missing[0][:200]}', which is not beside it. Copy or download every shard.")
    shards = {name: _read_file(open_span(place.parent / name)) for name in names}
    for tensor, name in files.items():
        if not isinstance(shards[name], dict) or tensor not in shards[name]:
            raise refusal(
                place, f"expects '{tensor[:200]}' in {name}, which lacks it. Take all the shards from one checkpoint."
            )
    return {tensor: shards[name][tensor] for tensor, name in files.items()}


def _is_foreign(place: Location) -> bool:
    name = place.name.lower()
    if name.endswith((_INDEX, _MARKER, METADATA, ".distcp")):
        return True
    start = place.head(_START)
    if not _is_weights(start) and is_packed(start) and is_tar(start := unpacked_head(place, _TAR_START)):
        return is_foreign_tar(start)
    # Where the content says nothing, the name chooses who words the error.
    is_linked = place.local is not None and place.local.resolve().name == METADATA
    return _is_weights(start) or start.startswith(_LFS) or name.endswith(SUFFIXES) or is_linked


# Folders and markers.


def _file_for(place: Location) -> Location:
    """The file that stands for a folder, or for a name that only a marker has."""
    if marker := _marker_of(place):
        return marker
    names = _candidates(place)
    if any(map(is_deepspeed, place.names())) and not set(names) & set(WEIGHTS):
        raise refuse_deepspeed(place)
    if names and all(map(_SHARD.search, names)):
        raise refusal(place, f"holds shards, but not their *{_INDEX}. Copy or download that too.")
    if len(names) > 1:
        listed = ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
        raise refusal(place, f"holds several checkpoints ({listed}). Name one.")
    if names:  # Composer's link to its latest checkpoint may lead to a sharded one's folder.
        return file if (file := place / names[0]).exists() else _file_for(file)
    if any(name.endswith(".distcp") for name in place.names()):
        raise refusal(place, f"lacks the hidden file {METADATA}, so its save or its copy is unfinished.")
    if place.local and place.local.is_symlink() and not place.local.exists():
        raise refusal(place, f"is a link to {place.local.readlink()}, which does not exist.")
    if place.local and not place.local.exists():
        raise refusal(place, "does not exist.")
    raise refusal(place, f"{'holds no' if place.local else 'does not exist, or holds no'} PyTorch weights.")


def _candidates(folder: Location) -> list[str]:
    """The files of the best kind that `folder` has. More than one leave the choice to the user."""
    listed = folder.names()
    for name in (*WEIGHTS[:2], METADATA, *WEIGHTS[2:], _LATEST, _LATEST + _MARKER):
        if name in listed if listed else (folder / name).exists():  # The web lists nothing.
            return [name]
    names = [name for name in listed if not name.startswith(".") and name != "training_args.bin"]
    kinds = (
        [name for name in names if name.startswith("latest-rank0.")],
        [name for name in names if name.endswith(_INDEX) and "safetensors" in name],
        [name for name in names if name.endswith(".safetensors")],
        [name for name in names if name.endswith(_INDEX)],
        [name for name in names if name.endswith(_PICKLED) or is_composer_name(name)],
    )
    return next(filter(None, ([name for name in kind if (folder / name).exists()] for kind in kinds)), [])


def _marker_of(place: Location) -> Location | None:
    marker = place.parent / (place.name + _MARKER)
    return marker if marker.exists() else None


def _follow(marker: Location) -> Location:
    """A marker holds an object's name within its bucket, or the name of a sharded checkpoint's folder."""
    target = marker.read()[:4096].decode("utf-8-sig", "replace").strip()
    if not target or not target.isprintable() or target.endswith(_MARKER):
        raise damaged(marker, "it should hold the name of a checkpoint")
    for place in _meanings(marker, target):
        for file in (place, place / METADATA):
            if file.exists():
                return file
    raise refusal(marker, f"points to {target[:200]}, which does not exist. Name the checkpoint itself.")


def _meanings(marker: Location, target: str) -> Iterator[Location]:
    if not marker.local:
        root = marker
        while root != root.parent:
            root = root.parent
        yield root / target
    # The folder may have been copied out of its bucket.
    parts = target.removesuffix(f"/{METADATA}").strip("/").split("/")
    yield from (marker.parent / "/".join(parts[start:]) for start in range(len(parts)))
