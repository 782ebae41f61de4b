"""The few stretches of a run within which every shape is fixed."""

import bisect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from .errors import at
from .job import Job
from .method import Method

__all__ = ["Phase", "Phases"]

Phase = tuple[Hashable, ...]  # one value a method


@dataclass(frozen=True)
class Phases:
    starts: tuple[int, ...]
    values: tuple[Phase, ...]

    @classmethod
    def plan(cls, methods: Sequence[Method], job: Job) -> "Phases":
        """Phases never return, so bisection finds each change without visiting every step."""

        def phase_of(method: Method, step: int) -> Hashable:
            with at("methods", method.name):
                return method.phase(step, job)

        def phase_at(step: int) -> Phase:
            return tuple(phase_of(method, step) for method in methods)

        starts, values = [0], [phase_at(0)]
        if any(method.overrides("phase") for method in methods):
            with at("methods"):
                steps = range(job.timeline.total_steps)
            while phase_at(steps[-1]) != values[-1]:
                starts.append(bisect.bisect(steps, False, starts[-1], key=lambda s: phase_at(s) != values[-1]))
                values.append(phase_at(starts[-1]))
        return cls(tuple(starts), tuple(values))

    def __len__(self) -> int:
        return len(self.starts)

    def at(self, step: int) -> Phase:
        return self.values[bisect.bisect(self.starts, step) - 1]
