"""The files from which a report shows where the time went, and where the methods' phases begin."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..core.step.method import Method
from ..core.step.step import Step
from ..utils.run_files import PHASES, TIME

__all__ = ["TimingLog"]


_SECONDS_BETWEEN_WRITES = 10.0
_MOST_PHASES = 200  # of one method; one that alternates has no phases worth marking
_SAMPLED_STEPS = 2000


class TimingLog:
    """With no folder it writes nothing. Neither file is worth stopping a run for."""

    def __init__(self, folder: Path | None, spent: Mapping[str, float]) -> None:
        self._folder, self._spent, self._due = folder, spent, 0.0
        self._earlier: dict[str, float] | None = None

    def begin(self, step: Step, *, resuming: bool) -> None:
        if self._earlier is None:
            self._earlier = {}
            with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
                saved = json.loads((self._folder / TIME).read_bytes()) if self._folder and resuming else {}
                self._earlier = {kind: float(seconds) for kind, seconds in saved.items()}
        methods = [method for method in step.program.methods if method.overrides("phase")]
        changes = ([*_changes(method, step)][: _MOST_PHASES + 1] for method in methods)
        self._write(PHASES, [change for own in changes if len(own) <= _MOST_PHASES for change in own])

    def update(self, *, at_once: bool = False) -> None:
        if (now := time.monotonic()) >= self._due or at_once:
            self._due, earlier = now + _SECONDS_BETWEEN_WRITES, self._earlier or {}
            self._write(TIME, {kind: round(max(0, x) + earlier.get(kind, 0), 3) for kind, x in self._spent.items()})

    def _write(self, name: str, content: Any) -> None:
        if self._folder:
            with contextlib.suppress(OSError):
                (draft := self._folder / ".jcomposer-draft").write_text(json.dumps(content) + "\n")
                draft.replace(self._folder / name)


def _changes(method: Method, step: Step) -> Iterator[dict[str, Any]]:
    """A long run is sampled, and each change between two samples found by halving."""
    job, current = step.job, 0
    last = (job.timeline.planned_steps or 1) - 1
    yield {"step": 0, "method": method.name, "value": str(phase := method.phase(0, job))}
    for end in [*range(0, last, last // _SAMPLED_STEPS + 1), last]:
        while method.phase(end, job) != phase:
            later = end
            while later - current > 1:
                middle = (current + later) // 2
                current, later = (middle, later) if method.phase(middle, job) == phase else (current, middle)
            current, phase = later, method.phase(later, job)
            yield {"step": current, "method": method.name, "value": str(phase)}
        current = end
