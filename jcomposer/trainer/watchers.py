"""What the loop looks out for around each step: a device that starves, a compile too many, and bad steps."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ..checkpoint.pieces import named_leaves, signature
from ..core.model.abstract_model import shapes_of
from ..core.step.health import Diagnosis, are_finite
from ..core.step.state import TrainState
from ..core.task.batch import Batch
from ..data.pipeline.loader import Item
from ..utils.errors import DivergenceError
from .plan import Plan
from .stopwatch import Stopwatch

__all__ = ["BadSteps", "Recompiles", "Starvation"]

Note = Callable[[str], None]

_STEPS_BETWEEN_TIMINGS = 64
_MOST_RECOMPILES_TOLD = 5
_MOST_UNCHECKED_STEPS = 1000


class Starvation:
    """Reading a batch costs time only where the devices have nothing left to do meanwhile."""

    def __init__(self, watch: Stopwatch) -> None:
        self._watch = watch
        self._running: Any = None  # an output of the last step
        self._step_seconds = 0.0  # for which a step runs on once it is dispatched
        self._has_starved, self._untimed = False, _STEPS_BETWEEN_TIMINGS

    def next(self, items: Iterator[Item]) -> Item:
        watch, was_busy = self._watch, self._is_busy
        before = watch.spent["waiting for data"]
        with watch("waiting for data"):
            item = next(items)
        waited, self._has_starved = watch.spent["waiting for data"] - before, not self._is_busy
        if was_busy:
            watch.move(min(waited, self._step_seconds) if self._has_starved else waited, "waiting for data", "steps")
        return item

    def dispatched(self, output: jax.Array) -> None:
        self._running, self._untimed = output, self._untimed + 1
        if self._has_starved and self._untimed > _STEPS_BETWEEN_TIMINGS:  # nothing else is queued, so this is one step
            began = time.perf_counter()
            output.block_until_ready()
            self._step_seconds, self._untimed = time.perf_counter() - began, 0

    @property
    def _is_busy(self) -> bool:
        return self._running is not None and not self._running.is_ready()


class Recompiles:
    """Each phase compiles once for each shape that the loader has. Any other compile is told."""

    def __init__(self, plan: Plan, watch: Stopwatch, note: Note) -> None:
        self._plan, self._watch, self._note = plan, watch, note
        self._counted, self._told = watch.step_compiles, 0
        self._seen: list[tuple[Any, str]] = []

    def after_step(self, step: int, batch: Batch, *, ends_epoch: bool) -> None:
        if self._counted == self._watch.step_compiles:
            return
        self._counted, loader = self._watch.step_compiles, self._plan.loader
        program = self._plan.step.phase_at(step - 1), (shapes := _described(batch))
        is_ragged_end = ends_epoch and loader.source.size is None
        if program in self._seen:
            self._tell(f"Step {step} compiled again for {shapes}, since the batch or the state moved to other devices.")
        elif not (is_ragged_end or loader.padding) and shapes not in map(_described, loader.shapes()):
            self._tell(f"Step {step} compiled again, for {shapes}. Expected {_described(loader.sample(step - 1))}.")
        self._seen.append(program)

    def _tell(self, problem: str) -> None:
        self._told += 1
        if self._told <= _MOST_RECOMPILES_TOLD:
            last = " Later recompilations are not logged." if self._told == _MOST_RECOMPILES_TOLD else ""
            self._note(f"{problem} Keep the batches' shapes and types the same.{last}")


def _described(batch: Batch) -> str:
    return ", ".join(f"{name}: {signature(x)}" for name, x in named_leaves(shapes_of(batch)).items())


class BadSteps:
    """Keeps each step's diagnosis on the device, until the host looks anyway."""

    def __init__(self, plan: Plan, note: Note) -> None:
        self._note = note
        self._may_skip = any(method.overrides("judge") for method in plan.step.program.methods)
        self._unchecked: dict[int, Diagnosis] = {}
        self._statistics = plan.step.job.skeleton.statistics

    @property
    def is_overdue(self) -> bool:
        return len(self._unchecked) >= _MOST_UNCHECKED_STEPS

    def after_step(self, step: int, diagnosis: Diagnosis) -> None:
        self._unchecked[step] = diagnosis

    def check(self, state: TrainState) -> None:
        """Tells of the steps that were skipped, and raises for one that was not."""
        end = int(jax.device_get(state.diverged_at))
        found = jax.device_get(self._unchecked) if end or self._may_skip else {}
        faults = {step: each.faults[each.code - 1] for step, each in found.items() if each.code}
        self._unchecked = {step: found[step] for step in found.keys() & {end}}
        for step in (step for step in sorted(faults) if not end or step < end):
            self._note(f"Skipped step {step}: {faults[step]}.")
        if end:
            advice = (
                "Raise max_skips if that is safe" if self._may_skip else "To skip it, add the method skip_bad_steps"
            )
            raise DivergenceError(
                f"At step {end}, {faults.get(end, 'a value was not finite')}. That step did not change the weights. "
                f"Look for NaN in the data, or lower the learning rate. {advice}."
            )

    def check_weights(self, state: TrainState, step: int) -> None:
        """A finite gradient may still give weights that are not, which only the next step's loss would show."""
        weights = state.params | {name: state.buffers[name] for name in self._statistics}
        for name, is_finite in zip(weights, jax.device_get(jax.jit(are_finite)([*weights.values()])), strict=True):
            if not is_finite:
                advice = "Look at the learning rate, its schedule and the optimizer's settings."
                advice = advice if name in state.params else "Look for huge values in the data."
                raise DivergenceError(
                    f"After step {step}, {name} is not finite, so the run stops without saving. {advice}"
                )
