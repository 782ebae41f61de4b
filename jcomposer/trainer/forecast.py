"""What a run would need on a mesh, from shapes alone. It allocates no weights, and writes nothing."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from ..config import Config, load
from ..config.resolve import resolve
from ..core.model.layout import Layout, Placement
from ..core.task.batch import count_rows
from ..data.pipeline.loader import Loader
from ..parallel.costs import Costs
from ..parallel.memory import compiled_bytes, usable_bytes
from ..parallel.targets import TARGETS, Target, simulated
from ..utils.errors import require
from .plan import Plan, plan_run
from .sizing import fit_to_memory, large_phases, microbatch_size, state_bytes

__all__ = ["forecast", "plan"]


def plan(config: Any, devices: int = 1, target: str | None = None, *, devices_per_host: int = 8) -> dict[str, Any]:
    """What a run would need on each of `devices` devices, as `jcomposer plan --json` prints it. Sizes are in bytes.

    Args:
        config: Anything that `load` takes.
        target: `h100`, `h200` or `a100`, to compile for that GPU without one. By default it compiles for CPUs.
        devices_per_host: What `fsdp: host` shards over.
    """
    require(1 <= devices <= 2048, "devices", "must lie between 1 and 2048.")
    if target:
        with simulated(target.lower(), devices) as gpus:
            return forecast(load(config), gpus, devices_per_host, TARGETS[target.lower()])
    with contextlib.suppress(RuntimeError):  # JAX has started
        jax.config.update("jax_num_cpu_devices", devices)
    cpus = jax.devices("cpu")
    problem = f"is {devices}, but JAX has started with {len(cpus)}. Set JAX_NUM_CPU_DEVICES, or give a target."
    require(devices <= len(cpus), "devices", problem)
    return forecast(load(config), cpus[:devices], devices_per_host)


def forecast(
    config: Config, devices: Sequence[Any], devices_per_host: int = 8, target: Target | None = None
) -> dict[str, Any]:
    config = dataclasses.replace(config, load_path=None, load_weights_only=False)
    with config.locating_errors():
        resolved = resolve(dataclasses.replace(config, load_ignore_keys=[], load_strict_model_weights=True))
        if (asked := resolved.parallelism).fsdp == "host":  # simulated devices are all on one
            shards = asked.sizes(len(devices), min(devices_per_host, len(devices)))["fsdp"]
            resolved = dataclasses.replace(resolved, parallelism=dataclasses.replace(asked, fsdp=shards))
        plan = plan_run(resolved, "plan", devices=devices)
        budget = target and usable_bytes(target.memory * 2**20)
        if limits := [int(limit) for limit in (resolved.memory_limit, budget) if limit]:
            plan = fit_to_memory(plan, min(limits))
    job, layout = plan.step.job, plan.step.layout
    compiled = max((each.lower().compile() for each in large_phases(plan.step, plan).values()), key=compiled_bytes)
    state, costs = state_bytes(plan.step), Costs(compiled)

    traffic: dict[str, dict[str, int]] = collections.defaultdict(lambda: {"count": 0, "bytes": 0})
    for collective in costs.collectives:
        traffic[collective.kind]["count"] += collective.times
        traffic[collective.kind]["bytes"] += collective.times * collective.bytes
    blocks = plan.step.abstract_model.blocks
    figures = {
        "devices": layout.mesh.size,
        "mesh": dict(layout.mesh.shape),
        "precision": job.precision,
        "parameters": sum(like.size for like in job.variables.params.values()),
        "microbatches": job.microbatches,
        "microbatch_size": microbatch_size(plan),
        "activation_checkpointing": blocks.policy if blocks.recomputed else False,
        "exact": {name.replace(" ", "_"): size for name, size in state.items()},
        "estimated": {"activations": compiled_bytes(compiled) - sum(state.values()), "collectives": dict(traffic)},
        "compiles": _compiles(plan),
        "layouts": {name: _describe(layout.placements[name], layout) for name in job.variables.params},
    }
    if target is None:
        return figures
    return figures | {
        "target": target.kind,
        "memory_budget": budget,
        "peak_bytes": compiled_bytes(compiled),
        "fused_attention": costs.fused_attention,
        "wire_bytes": costs.wire_bytes,
        "product_flops": dict(costs.product_flops),
        "host_waits": costs.host_waits,
        "step_seconds": costs.seconds(target),
    }


def _describe(placement: Placement, layout: Layout) -> dict[str, Any]:
    shard = jax.NamedSharding(layout.mesh, placement.stored).shard_shape(placement.shape)
    axes = [*placement.stored, *[None] * (len(shard) - len(placement.stored))]
    return {"shape": list(placement.shape), "axes": axes, "shard": list(shard), "rule": placement.rule}


def _compiles(plan: Plan) -> dict[str, int]:
    """A short last batch is a program of its own. Where a stream ends is not known, so it is taken to end short."""

    def shapes(size: int, examples: int | None, drop_last: bool) -> int:
        return 1 if drop_last or (examples and (examples < size or examples % size == 0)) else 2

    def lengths(loader: Loader) -> int:
        return len(loader.buckets.lengths if loader.buckets else loader.padding.planned if loader.padding else ()) or 1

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
        else shapes(loader.plan.size, loader.plan.examples, loader.plan.drop_last) + lengths(loader) - 1
        for loader in (each.loader for each in plan.eval_runners)
    )
    return {"start": 1, "training": len(programs) * lengths(plan.loader), "evaluation": evaluation}
