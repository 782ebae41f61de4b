"""Folders that Hugging Face's `datasets` wrote with `save_to_disk`."""

import json
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from ...storage import Location
from ...utils.errors import JComposerError, printable
from ..io.text import decode_text
from ..vision.packs import split_named

__all__ = ["has_splits", "saved_shards"]

_SPLITS = "dataset_dict.json"


def has_splits(folder: Location) -> bool:
    """Whether it holds a `DatasetDict`."""
    return (folder / _SPLITS).exists()


def saved_shards(folder: Location, splits: Sequence[str]) -> list[Location] | None:
    """Its Arrow files in order, or None if it is no such folder. Of `splits`, it takes the first that it has."""
    if has_splits(folder):
        folder = folder / _chosen(folder, splits)
    elif not ((folder / "state.json").exists() and (folder / "dataset_info.json").exists()):
        return None
    state = _read(folder / "state.json", "_data_files")
    if state.get("_indices_data_files"):  # early releases saved all the rows, and beside them which ones count
        raise JComposerError(printable(f"{folder} picks its rows by an index. Call flatten_indices(), and save again."))
    if not state["_data_files"]:
        raise JComposerError(printable(f"{folder} has no rows. Put some in it, or leave it out."))
    try:
        return [folder / PurePath(shard["filename"]).name for shard in state["_data_files"]]
    except (KeyError, TypeError):
        raise _damaged(folder / "state.json") from None


def _chosen(folder: Location, splits: Sequence[str]) -> str:
    names = list(map(str, _read(folder / _SPLITS, "splits")["splits"]))
    if found := [name for split in splits for name in names if split_named(name) == split]:
        return found[0]
    fix = "Name the subfolder of one" + ("" if "train" in splits else ", or set val_fraction on both data sets")
    raise JComposerError(printable(f"{folder} has no {splits[0]} split, only {names!s:.120}. {fix}."))


def _read(file: Location, listed: str) -> dict[str, Any]:
    """A JSON object that has a list under the key `listed`."""
    try:
        content = json.loads(decode_text(file.read(), str(file)))
    except (ValueError, RecursionError):
        raise _damaged(file) from None
    if not (isinstance(content, dict) and isinstance(content.get(listed), list)):
        raise _damaged(file)
    return content


def _damaged(file: Location) -> JComposerError:
    return JComposerError(printable(f"{file} is damaged. Save the data set again."))
