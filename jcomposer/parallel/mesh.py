"""The mesh: how many devices each kind of parallelism gets, and which ones."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from ..core.model.layout import Layout
from ..kernels.gpu.validation import is_simulated
from ..utils.errors import ConfigError, at, require, warn
from .cuda import stay_on_the_cpu, warn_of_a_hidden_gpu, warn_of_mixed_wheels
from .rules import ShardingRules, parse_style
from .targets import WITHOUT_A_DEVICE
from .watchdog import watchdog

__all__ = ["Parallelism", "devices_of", "make_layout"]

# The later an axis, the more it communicates, and the nearer its devices lie to one another.
_AXES = ("replicas", "fsdp", "expert", "sequence", "tensor")
_ACTIVATIONS = {
    "batch": ("replicas", "fsdp", "expert"),
    "length": ("sequence",),
    "images": ("replicas", "fsdp", "expert", "sequence"),
    "expert_units": ("tensor", "expert"),
    "expert_copies": ("replicas", "fsdp"),
    "features": ("tensor",),
    "heads": ("tensor", "sequence"),
}
_PIPELINED = ("all_gather", "all_reduce", "reduce_scatter")
_OVERLAP: list[dict[str, Any]] = [  # each in the spellings of all releases, the newest first
    {"xla_gpu_enable_latency_hiding_scheduler": True},
    {"xla_gpu_enable_while_loop_double_buffering": True},
    *(
        {f"xla_gpu_pipeline_{kind}": "COLLECTIVE_PIPELINING_MODE_ON", f"xla_gpu_enable_pipelined_{kind}": True}
        for kind in _PIPELINED
    ),
]


@dataclass(frozen=True)
class Parallelism:
    """How many devices each axis of the mesh has. One axis may be -1, to take the devices that are left.

    Attributes:
        replicas: Splits the batch. Each replica holds all the weights.
        fsdp: Splits the batch, and shards weights and optimizer state. Left out, it is -1 unless another is;
            `train` then gives those devices to `replicas` if the model is small.
            `host` shards within each host; `replicas: -1` then replicates across them.
        tensor: Splits the layers that `layer_plan` or the model names.
        sequence: Splits the positions of sequences. Images are split by rows of the batch instead.
        expert: Splits the batch, and the hidden units of each expert of a mixture. Tokens travel to those.
        layer_plan: Globs over layers' paths, each `colwise`, `rowwise` or `replicate`. They beat the model's own.
        reshard_after_forward: Whether the backward pass gathers weights again, in place of keeping them.
            By default it does for models of 2**28 parameters or more.
    """

    replicas: int = 1
    fsdp: int | Literal["host"] | None = None
    tensor: int = 1
    sequence: int = 1
    expert: int = 1
    layer_plan: Mapping[str, Any] = field(default_factory=dict)
    reshard_after_forward: bool | None = None

    def __post_init__(self) -> None:
        for axis in _AXES:
            require((size := getattr(self, axis)) in (None, -1, "host") or size >= 1, axis, "must be 1 or more, or -1.")
        first, *others = [axis for axis in _AXES if getattr(self, axis) == -1] or [""]
        require(
            not others, first, f"and {', '.join(others)} are both -1. Only one axis can take the remaining devices."
        )
        with at("layer_plan"):
            object.__setattr__(self, "layer_plan", {g: parse_style(g, style) for g, style in self.layer_plan.items()})

    def sizes(self, devices: int, per_host: int | None = None) -> dict[str, int]:
        sizes = {axis: getattr(self, axis) for axis in _AXES}
        sizes["fsdp"] = self.fsdp or (1 if -1 in sizes.values() else -1)
        if self.fsdp == "host":
            sizes["fsdp"] = max(1, (per_host or devices) // abs(self.tensor * self.sequence * self.expert))
        fixed = abs(math.prod(sizes.values()))
        if fixed > devices or (-1 in sizes.values() and devices % fixed):
            asked = {axis: size for axis, size in sizes.items() if size != 1}
            raise ConfigError(
                f"{asked} does not fit the {devices} device(s) here. The axes' sizes must multiply to that number."
            )
        return {axis: devices // fixed if size == -1 else size for axis, size in sizes.items()}


def devices_of(kind: Literal["auto", "cpu", "gpu"]) -> list[Any]:
    """Those of all processes, host by host, since a launcher may deal its ranks round the hosts."""
    if kind == "cpu":
        stay_on_the_cpu()
    else:
        warn_of_mixed_wheels()
        warn_of_a_hidden_gpu(is_asked_for=kind == "gpu")
    devices = jax.devices("cpu" if kind == "cpu" else None)
    return sorted(devices, key=lambda device: (_host_of(device), device.process_index, device.id))


def make_layout(
    parallelism: Parallelism | None = None, *, devices: Sequence[Any] | None = None, **settings: Any
) -> Layout:
    """A layout such as `make_layout(replicas=2, fsdp=4)`. In one process, smaller meshes take the first devices."""
    parallelism = parallelism or Parallelism(**settings)
    devices = devices_of("auto") if devices is None else devices
    hosts = [_host_of(device) for device in devices]
    sizes = parallelism.sizes(len(devices), hosts.count(hosts[0]))
    used = list(devices[: math.prod(sizes.values())])
    if len(used) < len(devices) and len({device.process_index for device in devices}) > 1:
        raise ConfigError(f"uses {len(used)} of the processes' {len(devices)} devices. Set one axis to -1.")
    _warn_if_spanning_hosts(hosts[: len(used)], sizes["sequence"] * sizes["tensor"])

    shape = tuple(sizes.values())
    grid = mesh_utils.create_device_mesh(shape, used) if used[0].platform == "tpu" else np.reshape(used, shape)
    axes = {name: tuple(axis for axis in split if sizes[axis] > 1) for name, split in _ACTIVATIONS.items()}
    rules = ShardingRules(sizes["fsdp"], sizes["tensor"], parallelism.layer_plan, sizes["expert"])
    has_collectives = used[0].platform == "gpu" and len(used) > 1
    options = overlap_options() | _unless_flagged([watchdog.compiler_options()]) if has_collectives else {}
    if used[0].platform == "gpu" and is_simulated(used[0]):
        options |= _unless_flagged([{name: value} for name, value in WITHOUT_A_DEVICE.items()])
    # A plain Mesh has automatic axes. Those of `jax.make_mesh` are explicit, and refuse ordinary Flax layers.
    return Layout(Mesh(grid, _AXES), axes, rules, parallelism.reshard_after_forward, options)


def overlap_options() -> dict[str, Any]:
    """XLA's options for hiding communication behind compute."""
    return _unless_flagged(_OVERLAP)


def _unless_flagged(options: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Of each option that the user has not set, the first spelling that this XLA takes."""
    flags, chosen = os.environ.get("XLA_FLAGS", ""), dict[str, Any]()
    for spellings in options:
        if not any(name in flags for name in spellings):
            chosen.update([option for option in spellings.items() if _is_known(*option)][:1])
    return chosen


@functools.cache
def _is_known(option: str, value: Any = True) -> bool:
    """XLA drops and renames options between releases, and then refuses them."""
    try:
        jax.jit(lambda: 0).lower().compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _host_of(device: Any) -> int:
    """XLA gives the GPUs that share a fast link, a host as a rule, one slice index."""
    return getattr(device, "slice_index", 0)


def _warn_if_spanning_hosts(hosts: Sequence[int], group: int) -> None:
    if any(len(set(hosts[start : start + group])) > 1 for start in range(0, len(hosts), group)):
        warn(
            f"Groups of tensor x sequence = {group} devices span hosts, which is slow. "
            "Make that number divide a host's number of devices."
        )
