"""`manifest.json`: everything in a checkpoint that is not an array."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from ..core.errors import JComposerError

__all__ = ["FORMAT_VERSION", "MANIFEST", "Manifest", "describe_shapes"]

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """Plain data only: reading it imports and runs nothing."""

    # What was trained.
    config: dict[str, Any]
    identity: dict[str, Any]  # the settings and data that a resumed run must share
    start: dict[str, Any]  # what its first weights came from, and an id of its own
    model: Any  # its spec, with the sizes that came from the data
    rewrites: list[Any]  # the specs of the methods that changed its layers
    layers: dict[str, dict[str, Any]]
    sample: Any  # the shapes and types of a batch, from `describe_shapes`
    timeline: dict[str, Any]
    microbatches: int
    precision: str
    # How far it has come.
    clock: dict[str, Any] = field(default_factory=dict)
    cursor: Any = None
    stopped: bool = False  # a callback finished the run here
    callbacks: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float | None] = field(default_factory=dict)
    logged_lines: int = 0
    # What is stored.
    arrays: dict[str, str] = field(default_factory=dict)  # each one's type and shape, as float32[3,4]
    weights: dict[str, str] = field(default_factory=dict)  # for each variable, the array to evaluate with
    format_version: int = FORMAT_VERSION

    def sample_shapes(self) -> Any:
        return _read_shapes(self.sample)

    def dumps(self) -> str:
        return json.dumps(vars(self), indent=1)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise JComposerError(f"{folder} has the newer format {content['format_version']}. Upgrade jcomposer.")
            return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls)})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise JComposerError(
                f"{path} is damaged ({error!r}). Move its folder away to use an earlier checkpoint."
            ) from None


def describe_shapes(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {"dict": {str(key): describe_shapes(value) for key, value in batch.items()}}
    if isinstance(batch, tuple | list):
        return {"tuple": [describe_shapes(value) for value in batch]}
    return {"shape": list(batch.shape), "dtype": str(batch.dtype)}


def _read_shapes(described: dict[str, Any]) -> Any:
    if "dict" in described:
        return {key: _read_shapes(value) for key, value in described["dict"].items()}
    if "tuple" in described:
        return tuple(map(_read_shapes, described["tuple"]))
    return jax.ShapeDtypeStruct(tuple(described["shape"]), described["dtype"])
