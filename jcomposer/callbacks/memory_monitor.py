"""How much memory the devices hold."""

import contextlib
import re
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from ..utils.errors import at, require, suggest, warn
from .callback import Callback
from .run import Run

__all__ = ["MemoryMonitor", "memory_stats"]

# PyTorch's names, as Composer takes them, and the keys that they are logged under.
_KEYS = {
    f"{kind}_bytes.all.{when}": f"{when}_{kind.removesuffix('_split')}_mem"
    for when in ("current", "peak")
    for kind in ("allocated", "active", "inactive_split", "reserved")
} | {"num_alloc_retries": "alloc_retries"}
_FROM_JAX = {
    "allocated_bytes.all.current": "bytes_in_use",
    "allocated_bytes.all.peak": "peak_bytes_in_use",
    "active_bytes.all.current": "bytes_in_use",
    "active_bytes.all.peak": "peak_bytes_in_use",
    "reserved_bytes.all.current": "pool_bytes",
    "reserved_bytes.all.peak": "peak_pool_bytes",
}


class MemoryMonitor(Callback):
    """Logs `memory/` keys in GB, for the process's fullest device. On a CPU that is the process's resident memory.

    Args:
        memory_keys: From a statistic's name, in PyTorch or in `device.memory_stats()`, to the key to log it under.
        dist_aggregate_batch_interval: How often to add `_avg`, `_min` and `_max` over the processes. By default,
            on each step that logs, if there are several.
    """

    steers = False

    def __init__(
        self, memory_keys: Mapping[str, str] | None = None, dist_aggregate_batch_interval: int | None = None
    ) -> None:
        interval = dist_aggregate_batch_interval
        require(interval is None or interval >= 1, "dist_aggregate_batch_interval", "must be 1 or more.")
        self._keys, self._interval = memory_keys, interval

    def init(self, run: Run) -> None:
        self._devices = run.train_step.layout.mesh.local_devices
        available = self._read()
        with at("callbacks", "memory_monitor"):
            for name in self._keys or ():
                hint = suggest(name, {*available, *_KEYS})
                require(name in available or name in _KEYS, "memory_keys", f"there is no statistic '{name}'. {hint}")
        if missing := [name for name in self._keys or () if name not in available]:
            warn(f"memory_monitor leaves out {', '.join(missing)}, which this device does not report.")

    def batch_end(self, run: Run) -> None:
        is_logging = run.has_logged
        is_shared = run.step % self._interval == 0 if self._interval else is_logging and run.world.size > 1
        if not is_logging and not is_shared:
            return
        stats = self._read()
        values = {
            f"memory/{key}": float(f"{stats[name] / 1e9:.5g}") if re.search("bytes|size", name) else stats[name]
            for name, key in (self._keys or _KEYS).items()
            if name in stats
        }
        if is_shared:
            everyone = run.world.exchange(values)
            for key in list(values):
                each = [own[key] for own in everyone if key in own]
                values |= {f"{key}_avg": statistics.fmean(each), f"{key}_min": min(each), f"{key}_max": max(each)}
        run.log(values)

    def _read(self) -> dict[str, int]:
        stats = memory_stats(self._devices)
        stats |= {name: stats[own] for name, own in _FROM_JAX.items() if own in stats}
        if "pool_bytes" in stats:
            stats["inactive_split_bytes.all.current"] = stats["pool_bytes"] - stats["bytes_in_use"]
        return stats


def memory_stats(devices: list[Any]) -> dict[str, int]:
    """JAX's statistics, each the largest among `devices`."""
    if devices[0].platform == "cpu":
        return _resident()
    each = [device.memory_stats() or {} for device in devices]
    return {name: max(stats[name] for stats in each) for name in each[0]}


def _resident() -> dict[str, int]:
    with contextlib.suppress(OSError, KeyError):  # psutil has no peak, and `getrusage` inherits the parent's
        sizes = dict(re.findall(rb"Vm(RSS|HWM):\s*(\d+)", Path("/proc/self/status").read_bytes()))
        return {"bytes_in_use": 1024 * int(sizes[b"RSS"]), "peak_bytes_in_use": 1024 * int(sizes[b"HWM"])}
    return {"bytes_in_use": psutil.Process().memory_info().rss}
