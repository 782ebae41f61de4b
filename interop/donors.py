"""What the weights in a `load_path` were trained on, where their folder or their own file tells."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jcomposer.data.conventions import Conventions

from .formats.index import WEIGHTS
from .formats.safetensors import read_metadata
from .formats.spans import parsing
from .pretrained import Pretrained, find_pretrained

__all__ = ["find_donor", "metadata_of"]

_KEY = "jcomposer.conventions"


@dataclass(frozen=True)
class Exported:
    """A lone file. Unlike a `Pretrained`, it holds no tokenizer and no config."""

    conventions: Conventions
    address: None = None
    described: dict[str, Any] = field(default_factory=dict)


def metadata_of(conventions: Conventions) -> dict[str, str]:
    told = {key: x for key, x in conventions.items() if key != "inherited"}
    return {_KEY: json.dumps(told)} if told else {}


def find_donor(load_path: str | Path) -> Pretrained | Exported | None:
    if not (isinstance(load_path, Path) and load_path.is_file()):
        return find_pretrained(load_path)
    if told := read_metadata(load_path).get(_KEY):
        with parsing(load_path):
            return Exported(dict(json.loads(told)))
    return find_pretrained(load_path.parent) if load_path.name in WEIGHTS else None
