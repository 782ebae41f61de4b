"""Traces of a few steps, for Perfetto and XProf."""

import collections
import contextlib
import gzip
import json
import shutil
import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import psutil

from ..core.model.abstract_model import shapes_of
from ..storage.urls import local
from ..utils.errors import at, require, warn
from .callback import Callback
from .flops import Uncountable, model_flops
from .hlo import operations
from .memory_monitor import memory_stats
from .memory_page import compiled_step, memory_page
from .outlet import Outlet
from .outputs import note_outputs
from .run import Run
from .spans import MARKER, ProfiledStep, Trace
from .speed_monitor import program_key

__all__ = ["Profiler"]

_MOST_LINES, _MOST_ROWS = 10, 50
_SENSORS = {
    "cpu": lambda: {"cpu %": psutil.cpu_percent()},
    "memory": lambda: {"host memory %": psutil.virtual_memory().percent},
    "disk": lambda: _bytes("disk", psutil.disk_io_counters()),
    "net": lambda: _bytes("network", psutil.net_io_counters()),
}


class _Noted(NamedTuple):
    done: int
    key: Hashable
    shapes: Any
    counters: dict[str, float]


class Profiler(Callback):
    """In each epoch, skips `skip_first` steps, then `repeat` times lets `wait + warmup` pass and traces `active`.

    Args:
        repeat: 0 repeats to the epoch's end.
        remote_file_name: A URL to upload each trace to, or a name for the trackers that keep files.
        num_traces_to_keep: Of this process's in `folder`. -1 keeps all.
        record_shapes: Whether each operation carries its result's shape.
        profile_memory: Whether to add a track of the memory in use, and a page on what holds it.
        with_stack: Whether to trace the host's Python calls.
        with_flops: Whether each step carries its model FLOPs.
        sys_prof_cpu: This and the next three add tracks of the host's load, read before each step.
    """

    steers = False
    renamed: ClassVar[dict[str, str]] = {
        "skip": "skip_first",
        "tensorboard_trace_handler_dir": "folder",
        "tensorboard_use_gzip": "use_gzip",
    } | {
        f"torch_prof_{name}": name
        for name in (
            *("folder", "filename", "remote_file_name", "overwrite", "use_gzip", "num_traces_to_keep"),
            *("record_shapes", "profile_memory", "memory_filename", "with_stack", "with_flops"),
        )
    }

    def __init__(
        self,
        skip_first: int = 0,
        wait: int = 0,
        warmup: int = 1,
        active: int = 4,
        repeat: int = 1,
        *,
        folder: str | Path = "{run_dir}/traces",
        filename: str = "rank{rank}.{batch}",
        remote_file_name: str | None = None,
        overwrite: bool = False,
        use_gzip: bool = False,
        num_traces_to_keep: int = -1,
        record_shapes: bool = False,
        profile_memory: bool = True,
        memory_filename: str | None = None,
        with_stack: bool = False,
        with_flops: bool = False,
        sys_prof_cpu: bool = True,
        sys_prof_memory: bool = False,
        sys_prof_disk: bool = False,
        sys_prof_net: bool = False,
    ) -> None:
        for key, count in {"skip_first": skip_first, "wait": wait, "warmup": warmup, "repeat": repeat}.items():
            require(count >= 0, key, "must be 0 or more.")
        require(active >= 1, "active", "must be 1 or more.")
        require(num_traces_to_keep >= -1, "num_traces_to_keep", "must be 0 or more, or -1 for all.")
        self._skip, self._idle, self._active, self._repeat = skip_first, wait + warmup, active, repeat
        self._traces = Outlet(folder, filename, remote_file_name, overwrite)
        self._pages = Outlet(folder, memory_filename or filename, remote_file_name, overwrite)
        self._gzip, self._keep, self._shapes, self._memory = use_gzip, num_traces_to_keep, record_shapes, profile_memory
        self._stack, self._flops = with_stack, with_flops
        wanted = sys_prof_cpu, sys_prof_memory, sys_prof_disk, sys_prof_net
        self._sensors = [sensor for sensor, is_on in zip(_SENSORS.values(), wanted, strict=True) if is_on]
        self._scratch: tempfile.TemporaryDirectory[str] | None = None  # while it records

    def init(self, run: Run) -> None:
        with at("callbacks", "profiler"):
            self._traces.check(run)
            self._pages.check(run)
            steps = min(filter(None, [run.timeline.batches_per_epoch, run.last_step]), default=None)
            is_reached = steps is None or self._skip + self._idle < steps or run.timeline.batches.ramp  # type: ignore[union-attr]
            problem = f"together with skip_first and wait, it leaves none of an epoch's {steps} steps to trace."
            require(is_reached, "warmup", f"{problem} Lower one of them.")
        self._written: collections.deque[list[Path]] = collections.deque()

    def after_load(self, run: Run) -> None:
        self._offset = run.clock.batch_in_epoch  # a resumed run warms up again

    fit_start = epoch_start = after_load

    def before_dataloader(self, run: Run) -> None:
        if self._scratch or not self._is_active(run.clock.batch_in_epoch):
            return
        jax.block_until_ready(run.state)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = int(self._stack)
        scratch = tempfile.TemporaryDirectory()
        jax.profiler.start_trace(scratch.name, profiler_options=options)
        self._scratch, self._noted = scratch, list[_Noted]()

    def batch_start(self, run: Run) -> None:
        if not self._scratch:
            return
        key = program_key(run, run.step)
        if self._noted and self._noted[-1].key != key:
            jax.block_until_ready(run.state)
        counters = {name: value for sensor in self._sensors for name, value in sensor().items()}
        if self._memory:
            stats = memory_stats(run.train_step.layout.mesh.local_devices)
            counters |= {"memory in use, GB": stats["bytes_in_use"] / 1e9} if stats else {}
        self._noted.append(_Noted(run.step, key, shapes_of(run.batch), counters))
        with jax.profiler.TraceAnnotation(MARKER):
            pass

    def batch_end(self, run: Run) -> None:
        if self._scratch and len(self._noted) == self._active:
            self._finish(run)

    def epoch_end(self, run: Run) -> None:
        if self._scratch:
            self._finish(run)

    fit_end = epoch_end

    def close(self, run: Run) -> None:
        """The run has failed or been interrupted, and JAX can record only once at a time."""
        if scratch := self._scratch:
            self._scratch = None
            with scratch:
                jax.profiler.stop_trace()

    out_of_memory = close

    def _is_active(self, batch_in_epoch: int) -> bool:
        cycle, position = divmod(batch_in_epoch - self._offset - self._skip, self._idle + self._active)
        return cycle >= 0 and (cycle < self._repeat or not self._repeat) and position >= self._idle

    def _finish(self, run: Run) -> None:
        assert self._scratch
        with jax.profiler.TraceAnnotation("steps"):
            jax.block_until_ready(run.state)
        with jax.profiler.TraceAnnotation(MARKER):
            pass
        scratch, self._scratch = self._scratch, None
        with scratch as folder:
            jax.profiler.stop_trace()
            self._write(run, next(Path(folder).rglob("*.xplane.pb")))

    def _write(self, run: Run, recording: Path) -> None:
        programs = {}
        for done, key, shapes, _ in {noted.key: noted for noted in self._noted}.values():
            compiled = compiled_step(run, shapes, done)
            programs[key] = operations(compiled.as_text() or ""), self._step_args(run, shapes, done)
        steps = [ProfiledStep(done + 1, *programs[key], counters) for done, key, _, counters in self._noted]
        trace = Trace(steps, run.train_step.program.methods, self._shapes)
        trace.read(recording)
        text = json.dumps({"displayTimeUnit": "ms", "traceEvents": trace.events()}, default=str).encode()
        suffix, content = (".trace.json.gz", gzip.compress(text)) if self._gzip else (".trace.json", text)
        path = self._traces.write(run, suffix, content)
        files = [path, path and _keep_for_xprof(recording, path)]
        if self._memory:
            page = memory_page(run, f"Memory at step {run.step}", compiled, _MOST_ROWS)
            files.append(self._pages.write(run, ".memory.html", page))
        note_outputs(run, *(local(file) for file in files if file))
        _report(run, trace, path)
        self._written.append([file for file in files if file])
        while 0 <= self._keep < len(self._written):
            for file in self._written.popleft():
                shutil.rmtree(file, ignore_errors=True) if file.is_dir() else file.unlink(missing_ok=True)

    def _step_args(self, run: Run, shapes: Any, done: int) -> dict[str, float]:
        try:
            return {"flops": model_flops(run.train_step, shapes, done)} if self._flops else {}
        except Uncountable as error:
            warn(f"The trace has no FLOPs, since {error}. Give the model flops_per_batch(batch).")
            return {}


def _keep_for_xprof(recording: Path, trace: Path) -> Path:
    folder = trace.parent / "plugins" / "profile" / trace.name.partition(".trace.json")[0]
    with contextlib.suppress(OSError):  # the trace has the same events
        folder.mkdir(parents=True, exist_ok=True)
        shutil.move(recording, folder / recording.name)
    return folder


def _report(run: Run, trace: Trace, path: Path | None) -> None:
    count = 1000 * len(trace.steps) * len(run.train_step.layout.mesh.local_devices)

    def means(totals: dict[str, float]) -> list[tuple[str, float]]:
        return sorted(((name, total / count) for name, total in totals.items()), key=lambda row: -row[1])

    parts, lines = means(trace.parts), means(trace.lines)
    run.log_table("profile", ("name", "ms_a_step"), parts + lines[:_MOST_ROWS])
    title = f"Steps {trace.steps[0].number} to {trace.steps[-1].number}, in ms of operations a step and device:"
    rows = [f"{time:>10.3f}  {name:.66}" for name, time in parts + lines[:_MOST_LINES]]
    rows.insert(len(parts), "The longest:")
    advice = [f"Open {path} in Perfetto."] if path else []
    run.note("\n".join([title, *rows, *advice]))


def _bytes(name: str, counters: Any) -> dict[str, float]:
    fields = counters._asdict() if counters else {}
    return {f"{name} {field}": value for field, value in fields.items() if "bytes" in field}
