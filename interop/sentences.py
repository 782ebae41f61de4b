"""The files by which sentence-transformers makes one vector of a text."""

import json
from pathlib import Path

from jcomposer.utils.errors import JComposerError

from .formats.hub import read_settings, write_settings

__all__ = ["pooling_in", "write_pooling"]

_FLAGS = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens", "last": "pooling_mode_lasttoken"}
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def pooling_in(folder: Path, name: str) -> str:
    """A model that has no such files gets the mean."""
    if not (listing := folder / "modules.json").exists():
        return "mean"
    kinds = {module["type"].rpartition(".")[2] for module in json.loads(listing.read_bytes())}
    said = read_settings(folder / _MODULES["Pooling"] / "config.json")
    flags = [key for key, x in said.items() if key.startswith("pooling_mode_") and x] or [str(said.get("pooling_mode"))]
    found = [way for way, flag in _FLAGS.items() if flags in ([flag], [flag.split("_")[2]])]
    if not found or kinds - _MODULES.keys():
        parts = ", ".join(sorted(kinds - _MODULES.keys()) or map(str, flags))
        raise JComposerError(f"{name} makes its vectors with {parts}. Set the task's pooling to train it without that.")
    return found[0]


def write_pooling(folder: Path, pooling: str, width: int) -> None:
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(_MODULES.items())
    ]
    write_settings(folder / "modules.json", modules)
    (folder / _MODULES["Pooling"]).mkdir()
    flags = {flag: way == pooling for way, flag in _FLAGS.items()}
    write_settings(folder / _MODULES["Pooling"] / "config.json", flags | {"word_embedding_dimension": width})
