"""What a checkpoint holds and whether it is sound, with no model built."""

import collections
import math
import re
from typing import Any

from ..storage import locate
from .finding import Source, find_directory, open_checkpoint
from .manifest import DamageError
from .reader import Checkpoint

__all__ = ["summarize"]

_GROUPS = {
    "params": "parameters",
    "opt_state": "optimizer_state",
    "methods": "method_state",
    "eval": "evaluation_weights",
}


def summarize(source: Source, *, verify: bool = True) -> dict[str, Any]:
    """Of a run or a folder of checkpoints, it describes the newest that is sound, and lists them all."""
    directory = find_directory(locate(source, "checkpoint"))
    listed, described = [], None
    for step in directory.steps() if directory else [None]:
        checkpoint, problem = None, None
        try:
            checkpoint = directory.open(step) if directory and step is not None else open_checkpoint(source)
            if verify:
                checkpoint.verify()
        except DamageError as error:
            problem = error.summary
        described = checkpoint if checkpoint and (not problem or not described) else described
        manifest = checkpoint and checkpoint.manifest
        best = manifest and manifest.config["keep_best"]
        listed.append(
            {
                "step": manifest.step if manifest else step,
                "sound": False if problem else verify or None,
                "problem": problem,
                "score": manifest.scores.get(best["metric"]) if manifest and best else None,
                "kept": bool(manifest and manifest.kept),
            }
        )
    sound = False if any(entry["problem"] for entry in listed) else verify or None
    return (_describe(described) if described else {}) | {"sound": sound, "checkpoints": listed}


def _describe(checkpoint: Checkpoint) -> dict[str, Any]:
    manifest, sizes = checkpoint.manifest, collections.Counter[str]()
    counts = {name: math.prod(manifest.type_of(name)[1]) for name in manifest.arrays}
    for name, count in counts.items():
        sizes[_GROUPS.get(name.partition(".")[0], "buffers_and_counters")] += count * _itemsize(
            manifest.type_of(name)[0]
        )
    counted = "eval." if manifest.weights_only else "params."
    return {
        "path": str(checkpoint.source),
        "format_version": manifest.format_version,
        "run_name": manifest.config["run_name"],
        "step": manifest.step,
        "planned_steps": manifest.timeline["planned_steps"],
        "clock": manifest.clock,
        "model": manifest.model,
        "parameters": sum(count for name, count in counts.items() if name.startswith(counted)),
        "methods": list(manifest.identity["methods"]),
        "precision": manifest.precision,
        "microbatches": manifest.microbatches,
        "mesh": manifest.mesh,
        "weights_only": manifest.weights_only,
        "metrics": manifest.metrics,
        "bytes": dict(sizes) | {"on_disk": sum(size for size, _ in manifest.files.values())},
        "config": manifest.config,
    }


def _itemsize(dtype: str) -> int:
    """A type's name has its bits, but for `bool` and a random key."""
    bits = re.search(r"\d+", dtype)
    return 8 if dtype.startswith("key<") else -(-int(bits[0]) // 8) if bits else 1
