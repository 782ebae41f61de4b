"""A model's files, from the Hugging Face hub or a folder in its layout."""

import json
import os
from pathlib import Path
from typing import Any

from jcomposer.checkpoint.archives import is_archive
from jcomposer.storage.hub import SCHEME, full_name, is_offline, visiting
from jcomposer.utils.errors import JComposerError
from jcomposer.utils.validation import expand_path

from .index import WEIGHTS, read_index
from .sources import SUFFIXES
from .spans import refusal

__all__ = ["fetch", "is_hub_name", "read_settings", "write_settings"]


def is_hub_name(name: str) -> bool:
    """Whether `name` is `owner/name[@revision]`, and no path here. One that ends like a file needs `hf://` first."""
    if not full_name(name):
        return False
    return name.startswith(SCHEME) or not (os.path.lexists(name) or name.endswith(SUFFIXES) or is_archive(name))


def fetch(name_or_folder: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """A local folder with the model's `config.json`, its weights, and any settings for preprocessing or generation."""
    name = os.fspath(name_or_folder)
    if isinstance(name_or_folder, str) and is_hub_name(name):
        return _download(name, weights)
    if name.startswith(SCHEME):
        raise refusal(name, f"is not a model's name. Write it as {SCHEME}owner/name, or with @revision after it.")
    folder = expand_path(name, "model")
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise refusal(folder, f"{problem}. Name a model's folder, or a model on the hub as owner/name.")
    if not (folder / "config.json").is_file():
        raise refusal(folder, "has no config.json, which says what model the weights are for.")
    return folder


def read_settings(file: Path) -> dict[str, Any]:
    """One of a model's JSON files, which is empty if it is missing."""
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise JComposerError(f"{file} is not a JSON object: {error}. Mend it, or download it again.") from None


def _download(name: str, with_weights: bool) -> Path:
    with visiting(name) as repository:
        folder = repository.get("config.json").parent
        if not with_weights:
            return folder
        repository.find("preprocessor_config.json")
        repository.find("generation_config.json")
        if repository.find("modules.json"):
            repository.find("1_Pooling/config.json")
        weights = next(filter(None, map(repository.find, WEIGHTS)), None)
        if weights and weights.suffix == ".json":
            for shard in sorted(set(read_index(weights.read_bytes(), weights).values())):
                repository.get(shard)
    if not weights:
        lack = "its weights are not in the cache. Unset HF_HUB_OFFLINE."
        raise refusal(name, f"is on the hub, but {lack if is_offline() else f'has no {WEIGHTS[0]} or {WEIGHTS[2]}.'}")
    return folder


def write_settings(file: Path, content: Any) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
