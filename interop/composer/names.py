"""What Composer and PyTorch call the parts of a run's state."""

import re
from collections.abc import Iterable

__all__ = ["COUNTERS", "MOMENT", "SHARED_OPTIMIZERS", "moment_names", "moments_among"]

SHARED_OPTIMIZERS = ("SGD", "DecoupledSGDW", "Adam", "AdamW", "DecoupledAdamW", "RAdam", "RMSprop")
MOMENT = re.compile(r"opt_state\.(?:\w+\.)*?(trace|mu|nu|nu_max)\.(.+)")
COUNTERS = ("epoch", "batch", "sample", "token", "batch_in_epoch", "sample_in_epoch", "token_in_epoch")


def moments_among(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """For each of Optax's moments, the array of each variable."""
    moments: dict[str, dict[str, str]] = {}
    for found in filter(None, map(MOMENT.fullmatch, names)):
        moments.setdefault(found[1], {})[found[2]] = found[0]
    return moments


def moment_names(optimizer: str) -> dict[str, str]:
    """PyTorch's for Optax's."""
    means = {"mu": "grad_avg", "nu": "square_avg"} if optimizer == "RMSprop" else {"mu": "exp_avg", "nu": "exp_avg_sq"}
    return means | {"trace": "momentum_buffer", "nu_max": "max_exp_avg_sq"}
