"""All that a run logs, for the script that started it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.timeline.clock import Clock
from ..utils.errors import JComposerError, suggest
from .logger import Logger, Masks
from .media import as_records

__all__ = ["InMemoryLogger"]


class InMemoryLogger(Logger):
    """Up to date at every event. It holds only what this process logged; `Result.history` spans resumes.

    Attributes:
        data: For each key, its `(clock, value)` pairs.
        tables: For each name, the latest table, as a dict for each row.
        images: For each name, the latest images and their masks.
    """

    background = False

    def __init__(self) -> None:
        self.data: dict[str, list[tuple[Clock, float]]] = {}
        self.most_recent_values: dict[str, float] = {}
        self.most_recent_timestamps: dict[str, Clock] = {}
        self.hyperparameters: dict[str, Any] = {}
        self.tables: dict[str, list[dict[str, Any]]] = {}
        self.images: dict[str, tuple[np.ndarray, Masks | None]] = {}

    def log_hyperparameters(self, hyperparameters: Mapping[str, Any]) -> None:
        self.hyperparameters.update(hyperparameters)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        for key, value in metrics.items():
            self.data.setdefault(key, []).append((self.stamp.clock, value))
            self.most_recent_values[key], self.most_recent_timestamps[key] = value, self.stamp.clock

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], step: int) -> None:
        self.tables[name] = as_records(columns, rows)

    def log_images(self, name: str, images: np.ndarray, step: int, masks: Masks | None = None) -> None:
        self.images[name] = (images, masks)

    def get_timeseries(self, key: str) -> dict[str, np.ndarray]:
        """An array of the key's values, and one for each field of the clock."""
        if key not in self.data:
            raise JComposerError(f"{key!r} has not been logged. {suggest(key, self.data)}")
        clocks, values = zip(*self.data[key], strict=True)
        fields = {name: np.array([getattr(clock, name) for clock in clocks]) for name in Clock._fields}
        return fields | {key: np.array(values)}
