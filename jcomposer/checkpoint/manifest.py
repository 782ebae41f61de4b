"""`manifest.json`: what a checkpoint is, and the checksum of each of its files. Writing it commits the checkpoint."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from ..storage import Location
from ..utils.errors import JComposerError

__all__ = ["FORMAT_VERSION", "MANIFEST", "DamageError", "Manifest", "describe_file", "describe_shapes", "stays_inside"]

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class DamageError(JComposerError):
    """A checkpoint is not as it was written. A store that cannot be reached is no damage."""

    def __init__(self, folder: object, problem: str) -> None:
        super().__init__(folder, problem)
        self.problem, self.summary = problem, f"{folder} is damaged: {problem}."

    def __str__(self) -> str:
        return f"{self.summary} Use an earlier checkpoint."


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
    mesh: dict[str, int]
    recomputation: str | None = None  # the policy that `activation_checkpointing: auto` chose
    base: dict[str, Any] | None = None  # the pretrained model whose frozen weights are left out: name, hash, weights
    conventions: dict[str, Any] = field(default_factory=dict)  # the training data's classes, scale and tokenizer
    # How far it has come.
    clock: dict[str, Any] = field(default_factory=dict)
    cursor: Any = None
    reads: dict[str, Any] | None = None  # checksums of the batches, where the data is known only as it is read
    stopped: bool = False  # a callback finished the run here
    callbacks: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float | None] = field(default_factory=dict)  # the latest of each
    scores: dict[str, float | None] = field(default_factory=dict)  # those that were measured at this very step
    # How long it is kept.
    number: int = 0  # among the run's saves, from 1
    kept: bool = False  # for good
    archive: str | None = None  # its packed copy, from the folder of checkpoints
    # What is stored.
    weights_only: bool = False
    arrays: dict[str, str] = field(default_factory=dict)  # each one's type and shape, as float32[3,4]
    weights: dict[str, str] = field(default_factory=dict)  # for each variable, the array to evaluate with
    contents: str = ""  # the folder beside the manifest that holds all the rest
    parts: dict[str, list[Any]] = field(default_factory=dict)  # the Orbax checkpoints in that, and their pieces
    files: dict[str, list[int]] = field(default_factory=dict)  # each file in that, with its size and CRC-32
    format_version: int = FORMAT_VERSION

    @property
    def step(self) -> int:
        return self.clock["batch"]

    @property
    def tokenizer(self) -> str | None:
        return self.config.get("tokenizer")

    @property
    def left_to_base(self) -> dict[str, str]:
        """The arrays that are not stored, each with its variable's name."""
        return {self.weights[name]: name for name in self.base["weights"]} if self.base else {}

    def sample_shapes(self) -> Any:
        return _read_shapes(self.sample)

    def dumps(self) -> bytes:
        content = json.loads(json.dumps(vars(self)))
        lines = (
            f"{json.dumps(key)}: {json.dumps(value)}"
            for key, value in (content | {"checksum": _checksum(content)}).items()
        )
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()

    def type_of(self, array: str) -> tuple[str, tuple[int, ...]]:
        """The name of its dtype, and its shape."""
        dtype, _, sizes = self.arrays[array].removesuffix("]").partition("[")
        return dtype, tuple(int(size) for size in sizes.split(",") if size)

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        try:
            content = json.loads((folder / MANIFEST).read())
            if content.pop("checksum") != _checksum(content):  # first, since the version may be what is damaged
                raise DamageError(folder, f"{MANIFEST} does not match its checksum")
            if content["format_version"] > FORMAT_VERSION:
                raise JComposerError(f"{folder} has the newer format {content['format_version']}. Upgrade jcomposer.")
            manifest = cls(**{f.name: content[f.name] for f in dataclasses.fields(cls) if f.name in content})
            if not all(
                map(stays_inside, [manifest.contents, manifest.archive or "-", *manifest.parts, *manifest.files])
            ):
                raise DamageError(folder, f"{MANIFEST} names a file outside the checkpoint")
        except FileNotFoundError:
            raise DamageError(folder, f"{MANIFEST} is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise DamageError(folder, f"{MANIFEST} is cut short or garbled") from None
        return manifest


def _checksum(content: Mapping[str, Any]) -> int:
    """Of the values, so that a change of line ends does not count. Every format version must keep this rule."""
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def stays_inside(name: str) -> bool:
    path = PureWindowsPath(name)  # which knows both kinds of slash
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def describe_file(path: Path) -> list[int]:
    """Its size and its CRC-32."""
    size = checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return [size, checksum]


def describe_shapes(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {"dict": {str(key): describe_shapes(value) for key, value in batch.items()}}
    if isinstance(batch, tuple | list):
        return {"tuple": [describe_shapes(value) for value in batch]}
    return {"shape": list(batch.shape), "dtype": str(batch.dtype)}


def _read_shapes(described: dict[str, Any]) -> Any:
    import jax

    if "dict" in described:
        return {key: _read_shapes(value) for key, value in described["dict"].items()}
    if "tuple" in described:
        return tuple(map(_read_shapes, described["tuple"]))
    return jax.ShapeDtypeStruct(tuple(described["shape"]), described["dtype"])
