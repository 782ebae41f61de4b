"""Throughput over the last few steps, and the share of a GPU's peak that it comes to."""

import re
import time
from collections import deque
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import jax

from ..core.model.abstract_model import shapes_of
from ..utils.errors import require, require_choice, warn
from .callback import Callback
from .flops import Uncountable, model_flops
from .run import Run

__all__ = ["SECONDS", "SpeedMonitor", "TimeUnit", "peak_flops", "program_key", "working_time"]

TimeUnit = Literal["seconds", "minutes", "hours", "days"]
SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}

# Dense TFLOP/s in fp32, tf32, fp16 and bf16. The first pattern that fits the device's name counts.
_PEAKS = {
    r"\bh100\b.*hbm3|\bh200\b(?!.*nvl)": (67, 494.5, 989.5, 989.5),
    r"\bh100\b.*(pcie|hbm2e)": (51, 378, 756.5, 756.5),
    r"\ba100\b": (19.5, 156, 312, 312),
    r"\ba10\b": (31.2, 62.5, 125, 125),
    r"\bv100s\b": (16.4, None, 130, None),
    r"\bv100\b.*pcie": (14, None, 112, None),
    r"\bv100\b.*sxm": (15.7, None, 125, None),
    r"\bt4\b": (8.1, None, 65, None),
}


class _Mark(NamedTuple):
    seconds: float
    batches: int
    samples: int
    tokens: int
    flops: float


class SpeedMonitor(Callback):
    """Logs `throughput/` and `time/{train,val,total}`, on the steps that log the loss.

    Args:
        window_size: The fewest steps to average over, once there are that many.
        gpu_flops_available: One device's peak FLOP/s, in place of the table's.
        old_keys: Whether to log `throughput/step`, `throughput/epoch` and `wall_clock_train` too.
    """

    steers = False

    def __init__(
        self,
        window_size: int = 100,
        gpu_flops_available: float | None = None,
        time_unit: TimeUnit = "hours",
        old_keys: bool = False,
    ) -> None:
        require(window_size >= 1, "window_size", "must be 1 or more.")
        require(gpu_flops_available is None or gpu_flops_available > 0, "gpu_flops_available", "must be above 0.")
        require_choice(time_unit, "time_unit", SECONDS)
        self._size, self._given_peak, self._unit = window_size, gpu_flops_available, SECONDS[time_unit]
        self._old_keys = old_keys

    def init(self, run: Run) -> None:
        program = run.train_step.program
        device, precision = program.layout.device, program.job.precision
        self._peak = self._given_peak or peak_flops(device.device_kind, precision)
        if not self._peak and device.platform != "cpu":
            warn(f"The peak {precision} FLOPS of {device.device_kind} is not known. For MFU, set gpu_flops_available.")
        self._evaluating, self._counts_flops = 0.0, True

    def after_load(self, run: Run) -> None:
        self._costs: dict[Hashable, float] = {}
        self._flops = 0.0
        # The host runs ahead of the devices, so it reads the time only where it has waited for them.
        self._marks: deque[_Mark] = deque()
        self._epoch_began: tuple[float, int] | None = None

    def fit_start(self, run: Run) -> None:
        self._marks.clear()

    def epoch_start(self, run: Run) -> None:
        self._epoch_began = working_time(run), run.clock.sample

    def batch_end(self, run: Run) -> None:
        key = program_key(run, run.step - 1)
        if key not in self._costs or not self._marks:  # a compile has emptied the queue, so the window starts anew
            self._costs[key] = self._costs.get(key) or self._count(run)
            jax.block_until_ready(run.state.step)
            self._marks = deque([self._mark(run)])
        else:
            self._flops += self._costs[key]
        if run.has_logged:
            self._log(run)

    def epoch_end(self, run: Run) -> None:
        if self._old_keys and self._epoch_began:
            jax.block_until_ready(run.state.step)
            began, samples = self._epoch_began
            run.log({"throughput/epoch": (run.clock.sample - samples) / (working_time(run) - began)})

    def eval_before_all(self, run: Run) -> None:
        self._eval_began = time.perf_counter()

    def eval_after_all(self, run: Run) -> None:
        self._evaluating += time.perf_counter() - self._eval_began
        if run.has_logged and "time/train" in run.metrics:
            run.log(self._times(run.metrics["time/train"] * self._unit))

    def state_dict(self) -> dict[str, Any]:
        return {"evaluating": self._evaluating}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._evaluating = state["evaluating"]

    def _count(self, run: Run) -> float:
        if self._counts_flops:
            try:
                return model_flops(run.train_step, shapes_of(run.batch), run.step - 1)
            except Uncountable as error:
                self._counts_flops = False
                warn(f"speed_monitor logs no FLOPs or MFU, since {error}. Give the model flops_per_batch(batch).")
        return 0.0

    def _mark(self, run: Run) -> _Mark:
        return _Mark(working_time(run), run.step, run.clock.sample, run.clock.token, self._flops)

    def _log(self, run: Run) -> None:
        marks, now = self._marks, self._mark(run)
        while len(marks) > 1 and now.batches - marks[1].batches >= self._size:
            marks.popleft()
        training = run.clock.seconds
        values = self._times(training) | ({"wall_clock_train": training} if self._old_keys else {})
        if now.batches > marks[0].batches:
            values |= self._rates(marks[0], now, run.train_step.layout.mesh.size)
            marks.append(now)
        run.log(values)

    def _times(self, training: float) -> dict[str, float]:
        times = {"train": training, "val": self._evaluating, "total": training + self._evaluating}
        return {f"time/{name}": seconds / self._unit for name, seconds in times.items()}

    def _rates(self, first: _Mark, last: _Mark, devices: int) -> dict[str, float]:
        done = {unit: end - start for unit, start, end in zip(_Mark._fields, first, last, strict=True)}
        seconds = done.pop("seconds")
        rates = {f"{unit}_per_sec": count / seconds for unit, count in done.items() if count}
        rates |= {f"device/{name}": rate / devices for name, rate in rates.items()}
        if self._peak and done["flops"]:
            rates["device/mfu"] = rates["device/flops_per_sec"] / self._peak
        if self._old_keys:
            rates["step"] = rates["samples_per_sec"]
        return {f"throughput/{name}": rate for name, rate in rates.items()}


def peak_flops(device_kind: str, precision: str) -> float | None:
    """JAX multiplies float32 in TF32 where a GPU has it, unless it is told otherwise."""
    row = next((row for pattern, row in _PEAKS.items() if re.search(pattern, device_kind.lower())), (None,) * 4)
    fp32, tf32, fp16, bf16 = row
    is_exact = jax.config.values["jax_default_matmul_precision"] in ("highest", "float32", "F32_F32_F32")
    fp8 = bf16 and (2 * bf16 if re.search(r"\bh[12]00\b", device_kind.lower()) else None)
    peak = {"fp32": fp32 if is_exact else tf32 or fp32, "fp16": fp16, "bf16": bf16, "fp8": fp8}[precision]
    return peak and peak * 1e12


def program_key(run: Run, done: int) -> Hashable:
    """What decides the program that trains on `run.batch` after `done` updates."""
    return run.train_step.phase_at(done), *(x.shape for x in jax.tree.leaves(run.batch))


def working_time(run: Run) -> float:
    """A clock in seconds that stands still while the run compiles or evaluates."""
    return time.perf_counter() - run.spent["compiling"] - run.spent["evaluating"]
