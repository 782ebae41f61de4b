"""Layer freezing: early layers stop training first (Brock et al. 2017, arXiv:1706.04983)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from ..core.arguments import BelowOne, Range, Share, checked
from ..core.model.job import Job
from ..core.step.method import Context, Method
from ..utils.errors import warn

__all__ = ["LayerFreezing", "freeze_layers"]

Layer = TypeVar("Layer")


@checked
def freeze_layers(
    layers: Sequence[Layer], current_duration: float, freeze_start: float = 0.5, freeze_level: float = 1.0
) -> tuple[Sequence[Layer], float]:
    """Which of `layers`, given in call order, are frozen by now; and the fraction that was aimed for.

    The last layer always trains. Leave the frozen ones out of what you differentiate: masking their
    gradients saves no time, and does not stop weight decay.
    """
    fraction = freeze_level * max(0.0, current_duration - freeze_start) / (1 - freeze_start)
    return layers[: int(fraction * (len(layers) - 1))], fraction


@dataclass(frozen=True)
class LayerFreezing(Method):
    """Stops differentiating more and more of the early layers."""

    freeze_start: BelowOne = 0.5
    freeze_level: Share = 1.0
    buckets: Annotated[int, Range(2, advice="Or give null, for every depth.")] | None = 4

    def check(self, job: Job) -> None:
        if not self.phase(job.timeline.total_steps - 1, job):
            warn(
                f"layer_freezing would freeze none of this model's {len(job.layers)} layers. "
                "It needs three or more; try freeze_level: 1.0 and an earlier freeze_start."
            )

    def phase(self, step: int, job: Job) -> int:
        """How many layers are frozen."""
        progress, span = job.timeline.progress(step), 1 - self.freeze_start
        if self.buckets:
            bucket = math.floor(round((progress - self.freeze_start) / span * self.buckets, 9))
            progress = self.freeze_start + span * bucket / self.buckets
        return len(freeze_layers(list(job.layers), progress, self.freeze_start, self.freeze_level)[0])

    def trainable(self, context: Context, names: frozenset[str]) -> frozenset[str]:
        context.log("layer_freezing/layers_frozen", context.phase)
        return names.difference(*list(context.job.layers.values())[: context.phase])
