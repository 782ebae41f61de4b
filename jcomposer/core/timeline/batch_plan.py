"""How many examples each step takes, and where that makes epochs end."""

import bisect
import functools
import math
from dataclasses import dataclass

__all__ = ["BatchPlan"]


@dataclass(frozen=True)
class BatchPlan:
    """Batches of `size`, after a ramp of smaller ones.

    Attributes:
        examples: The length of the data set, if it is known.
        ramp: Pairs of a step and the size of the batches before it, both rising.
    """

    size: int
    examples: int | None = None
    drop_last: bool = True
    ramp: tuple[tuple[int, int], ...] = ()

    @property
    def samples_per_epoch(self) -> int | None:
        """At the full size."""
        return self.examples - self.examples % self.size if self.examples and self.drop_last else self.examples

    @property
    def batches_per_epoch(self) -> int | None:
        """At the full size."""
        return self.samples_per_epoch and math.ceil(self.samples_per_epoch / self.size)

    def size_at(self, step: int) -> int:
        return next((size for end, size in self.ramp if step < end), self.size)

    def batch(self, step: int, position: int) -> tuple[int, bool]:
        """The rows of the batch that starts at `position` in its epoch, and whether it is the epoch's last."""
        if self.examples is None:
            return self.size_at(step), False
        rows = min(self.size_at(step), self.examples - position)
        return rows, self.examples - position - rows < (self.size_at(step + 1) if self.drop_last else 1)

    def steps_for_epochs(self, epochs: int) -> int:
        _, ends = self._through_the_ramp
        return (
            ends[epochs] if epochs < len(ends) else ends[-1] + (epochs - len(ends) + 1) * (self.batches_per_epoch or 0)
        )

    def steps_for_samples(self, samples: int) -> int:
        seen, _ = self._through_the_ramp
        if samples <= seen[-1]:
            return bisect.bisect_left(seen, samples)
        epochs, rest = divmod(samples - seen[-1], self.samples_per_epoch or samples + 1)
        return len(seen) - 1 + epochs * (self.batches_per_epoch or 0) + math.ceil(rest / self.size)

    @functools.cached_property
    def _through_the_ramp(self) -> tuple[list[int], list[int]]:
        """Until epochs are all alike: the samples seen after each step, and the step that ends each epoch."""
        seen, ends, position = [0], [0], 0
        while (step := len(seen) - 1) < max((end for end, _ in self.ramp), default=0) or (position and self.examples):
            rows, is_last = self.batch(step, position)
            seen.append(seen[-1] + rows)
            position = 0 if is_last else position + rows
            ends += [step + 1] * is_last
        return seen, ends
