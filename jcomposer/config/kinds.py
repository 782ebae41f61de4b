"""Which keys of a config hold components, and of what kind."""

from collections.abc import Mapping
from typing import Any

from ..utils.components import Registry

__all__ = ["KINDS", "LISTS", "SINGLES", "name_of", "registry_of"]

SINGLES = ("model", "task", "train_dataset", "val_dataset", "optimizer")
LISTS = ("schedulers", "methods", "callbacks", "loggers")
KINDS = (*SINGLES, *LISTS)


def registry_of(key: str) -> Registry:
    """Imported on use, since it brings JAX, and a mistake in a file or a key is told without that wait."""
    from .. import callbacks, data, loggers, methods, models, optim

    singles = models.MODELS, models.TASKS, data.DATASETS, data.DATASETS, optim.OPTIMIZERS
    lists = optim.SCHEDULERS, methods.METHODS, callbacks.CALLBACKS, loggers.LOGGERS
    return dict(zip(KINDS, (*singles, *lists), strict=True))[key]


def name_of(spec: Any) -> str | None:
    """The name under which a component is written, or is built in."""
    if isinstance(spec, Mapping):
        return str(next(iter(spec))) if len(spec) == 1 else None
    if isinstance(spec, str):
        return spec
    registries = map(registry_of, [*LISTS, *SINGLES])
    return next((name for kind in registries for name, cls in kind.entries.items() if type(spec) is cls), None)
