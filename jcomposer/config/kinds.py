"""Which keys of a config hold components, and of what kind."""

from ..callbacks import CALLBACKS
from ..data import DATASETS
from ..loggers import LOGGERS
from ..methods import METHODS
from ..models import MODELS, TASKS
from ..optim import OPTIMIZERS, SCHEDULERS

__all__ = ["LISTS", "SINGLES"]

SINGLES = {
    "model": MODELS,
    "task": TASKS,
    "train_dataset": DATASETS,
    "val_dataset": DATASETS,
    "optimizer": OPTIMIZERS,
}
LISTS = {"schedulers": SCHEDULERS, "methods": METHODS, "callbacks": CALLBACKS, "loggers": LOGGERS}
