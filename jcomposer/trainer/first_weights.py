"""Telling whether a run's first weights would still be the same, without loading them."""

import contextlib
import os
import secrets
from pathlib import Path
from typing import Any

from ..checkpoint import Checkpoint, open_checkpoint
from ..checkpoint.manifest import describe_file
from ..config.resolve import RunConfig
from ..core.fingerprint import fingerprint
from ..core.model.variables import Variables
from ..interop import formats
from ..interop.pretrained import Pretrained
from ..storage import Location
from ..storage.urls import local
from ..utils.errors import JComposerError
from .identity import (
    differences,
    refuse_changes,
)
from .weights import WeightSource, load_path_of

__all__ = ["first_weights_record", "first_weights_trace"]

_MODEL_FILES = ("config.json", "*.safetensors", "*.bin", "*.distcp")


def first_weights_record(config: RunConfig, source: WeightSource, given: Variables | None) -> dict[str, Any]:
    """The manifest's `start`. A run that has begun keeps its own, and is refused if it would now start from others."""
    load_path, pretrained, own = load_path_of(config), source.hub, source.resumed
    if own and own.manifest.base and not load_path:  # reading an adapter's base compares it
        return own.manifest.start
    trace, path = first_weights_trace(load_path, pretrained), str(load_path) if load_path else None
    weights = fingerprint(given) if given and not (load_path or pretrained) else None
    if own is None:
        return {"id": secrets.token_hex(6), "weights": weights, "load_path": path, "source": trace}
    saved, changes = own.manifest.start, {}
    was_reset = not path and (saved["load_path"] or "").startswith(f"{own.folder.parent}/")  # by `reset_time`
    if was_reset or trace == _trace_of_checkpoint(own):  # or load_path names the very place that it goes on from
        return saved
    if (trace != saved["source"]) if trace and saved["source"] else _expanded(path) != _expanded(saved["load_path"]):
        key, then = "load_path" if path or saved["load_path"] else "model", saved["load_path"]
        now = path or (pretrained.address if pretrained else "the model")
        changes[key] = f"{key}: the run started from other weights than {now} now holds"
        changes[key] += f", from {then}" if then and then != path else ""
    elif weights and saved["weights"] not in (None, weights):
        changes["model"] = "model: the run started from other weights than the model now holds"
    elif path:
        changes = dict(
            line
            for key in ("load_weights_only", "load_ignore_keys")
            for line in differences(key, own.manifest.config[key], getattr(config, key))
        )
    refuse_changes(own.source, changes, config)
    return saved


def first_weights_trace(load_path: Location | str | None, pretrained: Pretrained | None) -> str | None:
    """What would change if something else lay there now. Nothing is downloaded to tell."""
    if not load_path and pretrained and Path(pretrained.address).is_absolute():
        load_path = local(pretrained.address)
    with contextlib.suppress(JComposerError):  # it may be gone by now
        return _trace_of(load_path) if isinstance(load_path, Location) else None
    return None


def _trace_of(load_path: Location) -> str | None:
    path = load_path.local
    if path and path.is_file() and not path.name.endswith(".index.json"):
        return "a file of {} bytes with the checksum {}".format(*describe_file(path))
    if path and formats.recognizes(load_path):  # a model's folder, or the index of its shards
        folder = path if path.is_dir() else path.parent
        files = sorted(file for pattern in _MODEL_FILES for file in folder.glob(pattern))
        return f"files with the sizes and checksums {list(map(describe_file, files))}" if files else None
    if load_path.exists():
        return load_path.version()
    return None if formats.recognizes(load_path) else _trace_of_checkpoint(open_checkpoint(load_path))


def _trace_of_checkpoint(checkpoint: Checkpoint) -> str:
    return f"step {checkpoint.manifest.step} of the run {checkpoint.manifest.start['id']}"


def _expanded(path: str | None) -> str:
    return os.path.expandvars(path or "")
