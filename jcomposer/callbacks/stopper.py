"""What the stoppers share: which logged value they watch, when they see it, and which way is better."""

import operator
from collections.abc import Callable, Collection
from typing import Any

from ..utils.errors import ConfigError, at, require_choice, suggest
from ..utils.keys import keys_called, label_of, lower_is_better, short_name
from .callback import Callback
from .run import Run

__all__ = ["Comparison", "Stopper"]

Comparison = str | Callable[[float, float], Any] | None

_COMPARISONS = {"greater": operator.gt, "gt": operator.gt, "less": operator.lt, "lt": operator.lt}


class Stopper(Callback):
    """Calls `check` with each result of an evaluator; or with a training value, when logged or as an epoch's mean."""

    name: str

    def __init__(self, monitor: str, label: str | None, comp: Comparison, *, every_batch: bool) -> None:
        if isinstance(comp, str):
            require_choice(comp.lower(), "comp", _COMPARISONS)
        self._monitor, self._label, self._every_batch = monitor, label, every_batch
        self._comp = _COMPARISONS[comp.lower()] if isinstance(comp, str) else comp

    def check(self, run: Run, value: float) -> None:
        raise NotImplementedError

    def init(self, run: Run) -> None:
        with at("callbacks", self.name):
            self.key = _find(self._monitor, self._label, run.keys)
        self.is_better = self._comp or (operator.lt if lower_is_better(self.key) else operator.gt)
        self._source = label_of(self.key)
        self._sum, self._count, self._is_training = 0.0, 0, False

    def fit_start(self, run: Run) -> None:
        self._is_training = True

    def batch_end(self, run: Run) -> None:
        if self._source != "train" or not run.has_logged or self.key not in run.metrics:
            return
        if self._every_batch:
            self.check(run, run.metrics[self.key])
        else:
            self._sum, self._count = self._sum + run.metrics[self.key], self._count + 1

    def epoch_end(self, run: Run) -> None:
        if self._count:
            mean, self._sum, self._count = self._sum / self._count, 0.0, 0
            self.check(run, mean)

    def eval_end(self, run: Run) -> None:
        if self._is_training and run.evaluator == self._source:
            self.check(run, run.metrics[self.key])

    def close(self, run: Run) -> None:
        self._is_training = False

    def state_dict(self) -> dict[str, Any]:
        return {"key": self.key, "sum": self._sum, "count": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["key"] == self.key:
            self._sum, self._count = state["sum"], state["count"]


def _find(monitor: str, label: str | None, keys: Collection[str]) -> str:
    labels = set(map(label_of, keys))
    if label is not None and label not in labels:
        raise ConfigError(f"no evaluator has the label '{label}'. {suggest(label, labels)}", ("dataloader_label",))
    names = {key: short_name(key) for key in keys if label in (None, label_of(key))}
    found = keys_called(monitor, names)
    if len(found) > 1:
        raise ConfigError(f"'{monitor}' could be {' or '.join(found)}. Give a dataloader_label.", ("monitor",))
    if not found:
        hint = suggest(monitor, names if "/" in monitor else set(names.values()))
        if label == "train" or labels == {"train"}:
            hint += " Training logs only its loss, and metrics need an evaluator."
        raise ConfigError(f"{repr(label) if label else 'the run'} logs no '{monitor}'. {hint}", ("monitor",))
    return found[0]
