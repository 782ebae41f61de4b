"""Schedule-free AdamW (Defazio et al. 2024, arXiv:2405.15682), on Optax's."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import optax

from ..core.arguments import NonNegativeInt, Range
from ..core.timeline.timeline import Timeline
from ..utils.errors import require
from . import transforms
from .optimizers import Optimizer
from .schedules import check_warmup

__all__ = ["ScheduleFreeAdamW"]


@dataclass(frozen=True)
class ScheduleFreeAdamW(Optimizer):
    """AdamW that averages its own iterates, and so needs no decay of the rate."""

    lr: Annotated[float, Range(0, ends="(]", advice="To freeze a group, use another optimizer.")] = 0.0025
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    _: KW_ONLY
    warmup_steps: NonNegativeInt = 0

    def __post_init__(self) -> None:
        require(0 < self.betas[0] < 1 and 0 <= self.betas[1] < 1, "betas", "must lie between 0 and 1.")
        super().__post_init__()
        for _, group in self.groups():
            assert isinstance(group, ScheduleFreeAdamW)
            alike = group.betas[0] == self.betas[0] and group.warmup_steps == self.warmup_steps
            require(alike, "param_groups", "cannot differ in warmup_steps or the first beta.")

    def check(self, timeline: Timeline) -> None:
        check_warmup(self.warmup_steps, timeline, "warmup_steps")

    def rule(self) -> optax.GradientTransformation:
        return self._with_decay(optax.scale_by_rms(self.betas[1], self.eps, eps_in_sqrt=False, bias_correction=True))

    def scheduled(self, schedule: optax.Schedule) -> optax.GradientTransformation:
        """The schedule acts inside: it also weighs the iterates in their average."""
        ramp = optax.warmup_constant_schedule(0.0, 1.0, self.warmup_steps) if self.warmup_steps else lambda step: 1.0

        def multiplier(step: Any) -> Any:
            return ramp(step) * schedule(step)

        inner = transforms.scheduled(self.transformation(), multiplier, self.lr)
        return optax.contrib.schedule_free(inner, lambda step: self.lr * multiplier(step), b1=self.betas[0])
