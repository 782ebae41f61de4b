"""A run's hyperparameters: its config, library versions and hardware, in one flat dict."""

import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from typing import Any

import jax

from .. import __version__
from ..utils.validation import by_name

__all__ = ["hyperparameters"]


_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


def hyperparameters(config: Mapping[str, Any], methods: Sequence[object], mesh: jax.sharding.Mesh) -> dict[str, Any]:
    """`config` is the written one, which holds no secret. Composer's keys keep their names."""
    device, processes = mesh.devices.flat[0], jax.process_count()
    return {
        **dict(_flat(config)),
        "rank_zero_seed": config["seed"],
        **{f"enabled_algorithms/{type(method).__name__}": True for method in methods},
        "jcomposer_version": __version__,
        "python_version": platform.python_version(),
        **{f"{name.replace('-', '_')}_version": _version(name) for name in _LIBRARIES},
        "node_name": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu_count": os.cpu_count(),
        "device_kind": device.device_kind,
        "device_runtime": " ".join(device.client.platform_version.split()),
        "num_devices": mesh.size,
        "num_processes": processes,
        **{f"mesh/{axis}": size for axis, size in mesh.shape.items()},
    }


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """`methods/ema/half_life`. An entry of a list has its index in the key, unless its name tells it apart."""
    if isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
        value = by_name(value)
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _flat(inner, f"{key}/{name}" if key else name)
    else:
        yield key, value


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # a nightly build goes by another name
        return None
