"""What a run would need on a mesh, from shapes alone. It allocates no weights, and writes nothing."""

import collections
import dataclasses
import math
from typing import Any

import jax

from ..config import Config
from ..config.resolve import resolve
from ..core.model.layout import Layout, Placement
from ..core.task.batch import count_rows
from ..parallel.collectives import collectives
from ..parallel.memory import compiled_bytes
from .plan import Plan, plan_run
from .sizing import fit_to_memory, large_phases, microbatch_size, state_bytes

__all__ = ["forecast"]


def forecast(config: Config, devices_per_host: int = 8) -> dict[str, Any]:
    """For the devices that JAX has, which may be simulated. Sizes are in bytes on one device."""
    config = dataclasses.replace(config, load_path=None, load_weights_only=False)
    with config.locating_errors():
        resolved = resolve(dataclasses.replace(config, load_ignore_keys=[], load_strict_model_weights=True))
        if (asked := resolved.parallelism).fsdp == "host":  # simulated devices are all on one
            shards = asked.sizes(jax.device_count(), min(devices_per_host, jax.device_count()))["fsdp"]
            resolved = dataclasses.replace(resolved, parallelism=dataclasses.replace(asked, fsdp=shards))
        plan = plan_run(resolved, "plan")
        if limit := resolved.memory_limit:
            plan = fit_to_memory(plan, int(limit))
    job, layout = plan.step.job, plan.step.layout
    compiled = max((each.lower().compile() for each in large_phases(plan.step, plan).values()), key=compiled_bytes)
    state = state_bytes(plan.step)

    traffic: dict[str, dict[str, int]] = collections.defaultdict(lambda: {"count": 0, "bytes": 0})
    for collective in collectives(compiled):
        traffic[collective.kind]["count"] += collective.times
        traffic[collective.kind]["bytes"] += collective.times * collective.bytes
    return {
        "devices": layout.mesh.size,
        "mesh": dict(layout.mesh.shape),
        "precision": job.precision,
        "parameters": sum(like.size for like in job.variables.params.values()),
        "microbatches": job.microbatches,
        "microbatch_size": microbatch_size(plan),
        "exact": {name.replace(" ", "_"): size for name, size in state.items()},
        "estimated": {"activations": compiled_bytes(compiled) - sum(state.values()), "collectives": dict(traffic)},
        "compiles": _compiles(plan),
        "layouts": {name: _describe(layout.placements[name], layout) for name in job.variables.params},
    }


def _describe(placement: Placement, layout: Layout) -> dict[str, Any]:
    shard = jax.NamedSharding(layout.mesh, placement.stored).shard_shape(placement.shape)
    axes = [*placement.stored, *[None] * (len(shard) - len(placement.stored))]
    return {"shape": list(placement.shape), "axes": axes, "shard": list(shard), "rule": placement.rule}


def _compiles(plan: Plan) -> dict[str, int]:
    """A short last batch is a program of its own. Where a stream ends is not known, so it is taken to end short."""

    def shapes(size: int, examples: int | None, drop_last: bool) -> int:
        return 1 if drop_last or (examples and (examples < size or examples % size == 0)) else 2

    batches, step = plan.loader.plan, plan.step
    programs = {(step.phase_at(done), count_rows(plan.loader.sample(done))) for done in step.phases().values()}
    if shapes(batches.size, batches.examples, batches.drop_last) > 1:
        last = plan.last_step if plan.last_step and batches.examples else 0
        epochs = range(1, math.ceil(last / (batches.batches_per_epoch or 1)) + 1)
        ends = [end for end in map(batches.steps_for_epochs, epochs) if end <= last] if last else step.phases().values()
        programs |= {(step.phase_at(max(end - 1, 0)), 0) for end in ends}
    evaluation = sum(
        len(loader.shapes())
        if loader.buckets
        else shapes(loader.plan.size, loader.plan.examples, loader.plan.drop_last)
        for loader in (each.loader for each in plan.eval_runners)
    )
    lengths = len(plan.loader.buckets.lengths) if plan.loader.buckets else 1
    return {"start": 1, "training": len(programs) * lengths, "evaluation": evaluation}
