"""From JAX's recording to a trace for Perfetto, with a track for the steps and one for each method."""

import bisect
import collections
import contextlib
import inspect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ..core.step import microbatches, program, update
from ..core.step.method import Method
from ..core.task import task
from ..optim import transforms
from .hlo import Frame, Operation, Origin

__all__ = ["MARKER", "ProfiledStep", "Span", "Trace"]

MARKER = "step begins"  # an annotation on the host before each step, and one after the last

_NOISE = ("ThreadpoolListener::", "end: ")
_ONLY_CALL_OTHERS = {"while", "conditional", "call"}
_WRAPPED = {module.__file__ for module in (microbatches, program, task, update, transforms)}


class Span(NamedTuple):
    process: str
    thread: str
    name: str
    start: float  # in microseconds
    length: float
    args: dict[str, Any]


class ProfiledStep(NamedTuple):
    number: int
    operations: Mapping[str, Operation]
    args: Mapping[str, Any]
    counters: Mapping[str, float]


@dataclass
class Trace:
    """Steps that run different programs must not overlap, since their operations have the same names.

    Attributes:
        parts: The microseconds of the operations that hold work of each method, the model or the optimizer.
        lines: The same by operation and line of source.
    """

    steps: Sequence[ProfiledStep]
    methods: Sequence[Method]
    record_shapes: bool
    spans: list[Span] = field(default_factory=list)
    starts: list[float] = field(default_factory=list)
    parts: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    lines: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))

    def read(self, file: Path) -> None:
        recorded = list(_recorded(file))
        self.starts = sorted(span.start for span in recorded if span.name == MARKER)
        self.spans = [span for span in recorded if span.name != MARKER]
        for step, (start, end) in zip(self.steps, itertools.pairwise(self.starts), strict=True):
            self.spans.append(Span("jcomposer", "step", f"step {step.number}", start, end - start, dict(step.args)))
        owners, busy = _Owners(self.methods), collections.defaultdict[str, list[Span]](list)
        for span in (span for span in recorded if span.args.get("hlo_module") == "jit_train_step"):
            step = self.steps[min(max(bisect.bisect(self.starts, span.start), 1), len(self.steps)) - 1]
            operation = step.operations.get(span.args.get("hlo_op", ""))
            if operation and operation.kind not in _ONLY_CALL_OTHERS:
                origin = operation.origin
                span.args.update({"scope": origin.path, "source": origin.source})
                span.args.update({"shape": operation.shape} if self.record_shapes else {})
                self.lines[f"{operation.title} {origin.source}".strip()] += span.length
                for owner in owners.of(operation):
                    self.parts[owner] += span.length
                    busy[owner].append(span)
        for owner, spans in busy.items():
            self.spans += [Span("jcomposer", owner, owner, start, end - start, {}) for start, end in _merged(spans)]

    def events(self) -> list[dict[str, Any]]:
        """In Chrome's format."""
        threads = dict.fromkeys([("jcomposer", "step"), *(span[:2] for span in self.spans)])
        processes = {name: pid for pid, name in enumerate(dict.fromkeys(name for name, _ in threads), 1)}
        ids = {key: {"pid": processes[key[0]], "tid": tid} for tid, key in enumerate(threads, len(processes) + 1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": f"{kind}_name", "args": {"name": name}} | ids[key]
            for key in threads
            for kind, name in zip(("process", "thread"), key, strict=True)
        ]
        for step, start in zip(self.steps, self.starts, strict=False):
            events += [{"ph": "C", "pid": 1, "name": n, "ts": start, "args": {n: x}} for n, x in step.counters.items()]
        return events + [
            {"ph": "X", "name": span.name, "ts": span.start, "dur": span.length, "args": span.args} | ids[span[:2]]
            for span in self.spans
        ]


class _Owners:
    """Whose work an operation holds. XLA fuses small ones, so there may be several."""

    def __init__(self, methods: Sequence[Method]) -> None:
        self._names = {"prepare", "optimizer", *(method.name for method in methods)}
        self._wrappers = {m.name for m in methods if m.overrides("loss") or m.overrides("gradient")}
        self._unscoped = [m.name for m in methods if m.overrides("rewrite") or m.overrides("optimizer")]
        self._files: dict[str, str] = {}
        for method in methods:
            with contextlib.suppress(OSError, TypeError):  # a notebook's class has no file
                self._files[method.name] = inspect.getfile(type(method))
        self._known: dict[int, set[str]] = {}

    def of(self, operation: Operation) -> set[str]:
        if id(operation) not in self._known:
            self._known[id(operation)] = set(map(self._owner, operation.origins)) or {"model"}
        return self._known[id(operation)]

    def _owner(self, origin: Origin) -> str:
        """A wrapper's scope holds the whole model, and a new layer or optimizer has none. There the stack decides."""
        scopes = [word for word in re.findall(r"\w+", origin.path.rpartition("/")[0]) if word in self._names]
        for name in [*self._unscoped, *reversed(scopes)]:
            file = self._files.get(name)
            if name in scopes and not (name in self._wrappers and file):
                return name
            if file and next((f.file for f in origin.frames if f.file == file or _is_wrapped(f)), None) == file:
                return name
        return "model"


def _is_wrapped(frame: Frame) -> bool:
    return frame.file in _WRAPPED or frame.function.endswith("update_fn")  # as Optax calls its rules


def _recorded(file: Path) -> Iterator[Span]:
    """From the recording itself, since JAX's own JSON ends at a million events."""
    for plane in jax.profiler.ProfileData.from_file(str(file)).planes:
        for index, line in enumerate(plane.lines):
            for event in line.events:
                if not event.name.startswith(_NOISE):
                    args = {name: value for name, value in event.stats if name and not name.startswith("_")}
                    times = event.start_ns / 1000, event.duration_ns / 1000
                    yield Span(plane.name, f"{line.name} #{index}", event.name, *times, args)


def _merged(spans: Sequence[Span]) -> list[list[float]]:
    """Threads and devices work side by side, but spans on one track may not overlap."""
    merged: list[list[float]] = []
    for start, end in sorted((span.start, span.start + span.length) for span in spans):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged
