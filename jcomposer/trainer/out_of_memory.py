"""What a run remembers of having run out of memory, so that its next start takes less."""

import json
from typing import Any

from ..storage import Location
from ..utils.errors import RunError
from .plan import Plan
from .sizing import Size, can_recompute_more, is_automatic, microbatch_size, size_of

__all__ = ["note_out_of_memory", "ran_out_with"]


def note_out_of_memory(plan: Plan, file: Location, problem: str) -> str:
    """Returns what `auto` will try next, in words. With nothing left, the run fails with the `problem`."""
    splits = is_automatic(plan.config) and microbatch_size(plan) > 1
    if not (splits or can_recompute_more(plan)):
        if is_automatic(plan.config):
            raise RunError(f"{problem} Each microbatch was one example. Try shorter inputs, or more devices.")
        raise RunError(f"{problem} Make the microbatches smaller, or set microbatch_size: auto.")
    file.write(json.dumps({"job": _memory_key(plan), **size_of(plan)._asdict()}).encode())
    return "more microbatches" if splits else "more recomputation"


def ran_out_with(plan: Plan, file: Location) -> Size | None:
    """The size with which this job has run out of memory, if it has."""
    try:
        record = json.loads(file.read())
        size = Size(int(record["microbatches"]), record.get("recomputation"))
        return size if record["job"] == _memory_key(plan) else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _memory_key(plan: Plan) -> list[Any]:
    """What an out-of-memory error was true of."""
    manifest, device = plan.manifest, plan.step.layout.device
    settings = [manifest.config[key] for key in ("model", "batch_size", "parallelism", "activation_checkpointing")]
    return [device.device_kind, manifest.mesh, manifest.precision, *settings]
