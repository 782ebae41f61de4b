"""Which keys of a config hold components, and of what kind."""

import importlib
from collections.abc import Mapping
from typing import Any

from ..core.components import Registry

__all__ = ["KINDS", "LISTS", "SINGLES", "name_of", "registry_of"]

SINGLES = {
    "model": "models.MODELS",
    "task": "models.TASKS",
    "train_dataset": "data.DATASETS",
    "val_dataset": "data.DATASETS",
    "optimizer": "optim.OPTIMIZERS",
}
LISTS = {
    "schedulers": "optim.SCHEDULERS",
    "methods": "methods.METHODS",
    "callbacks": "callbacks.CALLBACKS",
    "loggers": "loggers.LOGGERS",
}
KINDS = SINGLES | LISTS


def registry_of(key: str) -> Registry:
    """Imported on use, since it brings JAX, and a mistake in a file or a key is told without that wait."""
    package, _, name = KINDS[key].partition(".")
    return getattr(importlib.import_module(f"..{package}", __package__), name)


def name_of(spec: Any) -> str | None:
    """The name under which a component is written, or is built in."""
    if isinstance(spec, Mapping):
        return str(next(iter(spec))) if len(spec) == 1 else None
    if isinstance(spec, str):
        return spec
    registries = map(registry_of, [*LISTS, *SINGLES])
    return next((name for kind in registries for name, cls in kind.entries.items() if type(spec) is cls), None)
