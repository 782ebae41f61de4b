"""Every logged value, as text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..callbacks import Run
from ..utils.keys import is_evaluated
from ..utils.time import Time
from .logger import Logger
from .media import as_records
from .sampling import Sampler, position
from .terminal import Stream, say, shown

__all__ = ["ConsoleLogger"]


class ConsoleLogger(Logger):
    """Prints the hyperparameters, tables, and the values of the steps that the run logs.

    Args:
        log_interval: The least time between printed steps. Evaluations are always printed.
    """

    def __init__(self, log_interval: Time | str | int = "1ba", stream: Stream = "stderr") -> None:
        self._sampler = Sampler(log_interval)
        self._stream: Stream = stream
        self._heading = ""

    def after_load(self, run: Run) -> None:
        self._last_step = run.last_step
        self._sampler.plan(run.timeline, run.last_step)

    def log_hyperparameters(self, hyperparameters: Mapping[str, Any]) -> None:
        say(self._stream, "Config:", *(f"  {key}: {_text(value)}" for key, value in hyperparameters.items()))

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        if metrics := self._sampler.admitted(metrics, self.stamp.clock):
            lines = (f"{'Eval' if is_evaluated(key) else 'Train'} {key}: {shown(x)}" for key, x in metrics.items())
            self._print(step, *lines)

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], step: int) -> None:
        self._print(step, f"{name}:", *(f"  {_text(record)}" for record in as_records(columns, rows)))

    def _print(self, step: int, *lines: str) -> None:
        heading = f"{position(step, self._last_step)}:"
        new_heading = [heading] if heading != self._heading else []
        say(self._stream, *new_heading, *(f"  {line}" for line in lines))
        self._heading = heading


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
