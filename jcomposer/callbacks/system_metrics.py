"""The load on the host and on its GPUs."""

import contextlib
import importlib
import math
import os
from typing import Any

import psutil

from ..utils.errors import warn
from .callback import Callback
from .run import Run

__all__ = ["SystemMetricsMonitor"]

_SHORTEST_GAP = 1.0  # seconds; the kernel and NVML do not count much more finely


class SystemMetricsMonitor(Callback):
    """Logs the first host's CPU, memory, disk and network, and all GPUs' load, on logging steps a second apart.

    Args:
        log_all_data: Whether to log every GPU, and not only the lowest and the highest of each figure.
    """

    steers = False

    def __init__(self, log_all_data: bool = False) -> None:
        self._log_all = log_all_data

    def init(self, run: Run) -> None:
        devices = run.train_step.layout.mesh.local_devices
        self._gpus = _Gpus([device for device in devices if device.platform == "gpu"])

    def after_load(self, run: Run) -> None:
        self._logged_at = -math.inf

    def fit_start(self, run: Run) -> None:
        psutil.cpu_percent()  # it reports the time since the last call

    def batch_end(self, run: Run) -> None:
        # The run's clock is the same in all processes, so they all come to the exchange.
        if not run.has_logged or run.clock.seconds - self._logged_at < _SHORTEST_GAP:
            return
        self._logged_at = run.clock.seconds
        readings = [reading for own in run.world.exchange(self._gpus.read()) for reading in own]
        values = _host(run)
        for name in dict.fromkeys(name for name, _, _ in readings):
            each = {rank: value for own, rank, value in readings if own == name}
            ends = [("min_", min(each, key=each.__getitem__)), ("max_", max(each, key=each.__getitem__))]
            chosen = [("", rank) for rank in each] if self._log_all else ends
            values |= {f"{prefix}{name}_rank_{rank}": each[rank] for prefix, rank in chosen}
        run.log(values)


def _host(run: Run) -> dict[str, float]:
    folder = next(path for path in (run.folder, *run.folder.parents) if path.exists())
    groups = {
        "cpu_memory": psutil.virtual_memory(),
        "disk_memory": psutil.disk_usage(str(folder)),
        "network": psutil.net_io_counters(),  # None without a network interface
    }
    values = {f"{group}_{name}": x for group, own in groups.items() if own for name, x in own._asdict().items()}
    return {"cpu_percentage": psutil.cpu_percent()} | values


class _Gpus:
    def __init__(self, devices: list[Any]) -> None:
        self._handles: dict[int, Any] = {}
        if not devices:
            return
        try:
            self._nvml = nvml = importlib.import_module("pynvml")
        except ImportError:
            warn("system_metrics needs NVML for the GPUs' figures. Run: pip install 'jcomposer[nvml]'")
            return
        try:
            nvml.nvmlInit()
            self._handles = {device.id: self._handle(device.local_hardware_id) for device in devices}
        except nvml.NVMLError as error:
            warn(f"system_metrics logs nothing about the GPUs, since NVML failed: {error}.")

    def read(self) -> list[tuple[str, int, float]]:
        """The name, the GPU's number in the run, and the value."""
        readings = []
        for rank, handle in self._handles.items():
            for name, read in _READERS.items():
                with contextlib.suppress(self._nvml.NVMLError):  # not every GPU has every sensor
                    readings.append((name, rank, read(self._nvml, handle)))
        return readings

    def _handle(self, position: int) -> Any:
        """NVML sees all of the host's GPUs, and CUDA only the listed ones."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        name = visible.split(",")[position].strip() if visible else str(position)
        if name.isdecimal():
            return self._nvml.nvmlDeviceGetHandleByIndex(int(name))
        return self._nvml.nvmlDeviceGetHandleByUUID(name)


_READERS = {
    "gpu_percentage": lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "memory_percentage": lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).memory,
    "gpu_temperature_C": lambda nvml, gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
    "gpu_power_usage_W": lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
}
