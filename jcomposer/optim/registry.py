"""The optimizers that a config can name."""

from typing import Any

import optax

from ..utils.components import Registry
from ..utils.errors import require
from . import transforms
from .muon import Muon
from .optimizers import SGD, Adam, AdamW, DecoupledAdamW, DecoupledSGDW, Optimizer, RAdam, RMSprop
from .schedule_free import ScheduleFreeAdamW

__all__ = ["OPTIMIZERS", "make_optimizer"]

OPTIMIZERS = Registry(
    "optimizer",
    {
        "sgd": SGD,
        "decoupled_sgdw": DecoupledSGDW,
        "adam": Adam,
        "adamw": AdamW,
        "decoupled_adamw": DecoupledAdamW,
        "radam": RAdam,
        "rmsprop": RMSprop,
        "muon": Muon,
        "schedule_free_adamw": ScheduleFreeAdamW,
    },
)


def make_optimizer(spec: Any, schedule: optax.Schedule | None = None) -> optax.GradientTransformation:
    """An Optax transformation from a spec such as `{"sgd": {"lr": 0.1}}`, an `Optimizer`, or one of Optax's.

    `schedule` maps the number of updates done to a multiplier of the rate.
    """
    is_schedule = schedule is None or callable(schedule)
    require(is_schedule, "schedule", "must be a function of the step. make_schedule turns a scheduler into one.")
    optimizer = OPTIMIZERS.build(spec, Optimizer | optax.GradientTransformation)
    if isinstance(optimizer, Optimizer):
        return optimizer.scheduled(schedule or optax.constant_schedule(1.0))
    return optimizer if schedule is None else transforms.scheduled(optimizer, schedule, None)
