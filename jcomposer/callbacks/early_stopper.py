"""Ends a run that no longer improves."""

import math
from typing import Any

from ..utils.errors import at, require
from ..utils.time import Time
from .run import Run
from .stopper import Comparison, Stopper

__all__ = ["EarlyStopper"]


class EarlyStopper(Stopper):
    """Stops once more than `patience` has passed since the best value.

    Args:
        monitor: A metric's name, `loss`, or a whole key.
        dataloader_label: An evaluator's label, or `train`. Needed where several log `monitor`.
        comp: `greater`, `less`, or `(value, best) -> bool`. By default less for a loss, error, entropy or perplexity.
        min_delta: A value must beat the best by more than this.
        patience: In epochs or batches. A bare number counts epochs.
    """

    name = "early_stopper"

    def __init__(
        self,
        monitor: str,
        dataloader_label: str | None = None,
        comp: Comparison = None,
        min_delta: float = 0.0,
        patience: Time | str | int = 1,
    ) -> None:
        with at("patience"):
            self._patience = Time.parse(patience)
        require(self._patience.unit in ("ep", "ba"), "patience", "must be in ep or ba.")
        super().__init__(monitor, dataloader_label, comp, every_batch=self._patience.unit == "ba")
        self._min_delta = abs(min_delta)

    def init(self, run: Run) -> None:
        super().init(run)
        self._best: float | None = None
        self._best_at: dict[str, int] = {}

    def check(self, run: Run, value: float) -> None:
        best, now, unit = self._best, {"ep": run.clock.epoch, "ba": run.step}, self._patience.unit
        if math.isfinite(value) and (
            best is None or (self.is_better(value, best) and abs(value - best) > self._min_delta)
        ):
            self._best, self._best_at = value, now
        self._best_at = self._best_at or now  # a value that is never finite runs out of patience too
        if now[unit] - self._best_at[unit] > self._patience.value:
            since = "not been finite" if best is None else f"not improved on {best:.5g}"
            run.note(f"Stopping at step {run.step}: {self.key} has {since} since step {self._best_at['ba']}.")
            run.stop()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"best": self._best, "best_at": self._best_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state["key"] == self.key:
            self._best, self._best_at = state["best"], state["best_at"]
