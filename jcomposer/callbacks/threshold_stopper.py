"""Ends a run that is good enough."""

from ..utils.errors import ConfigError
from .run import Run
from .stopper import Comparison, Stopper

__all__ = ["ThresholdStopper"]


class ThresholdStopper(Stopper):
    """Stops once `comp(value, threshold)` holds. The first two arguments and `comp` are as for `EarlyStopper`.

    Args:
        stop_on_batch: Whether to check each logged training value, and not each epoch's mean.
    """

    name = "threshold_stopper"

    def __init__(
        self,
        monitor: str,
        dataloader_label: str | None = None,
        threshold: float | None = None,
        comp: Comparison = None,
        stop_on_batch: bool = False,
    ) -> None:
        if threshold is None:  # it has a default only so that the label before it can have one
            raise ConfigError("is required.", ("threshold",))
        super().__init__(monitor, dataloader_label, comp, every_batch=stop_on_batch)
        self._threshold = threshold

    def check(self, run: Run, value: float) -> None:
        if self.is_better(value, self._threshold):
            run.note(f"Stopping at step {run.step}: {self.key} is {value:.5g}, past {self._threshold:g}.")
            run.stop()
