"""Where a run's time goes. Each second counts for one kind, and a compile for `compiling` wherever it happens."""

import contextlib
import textwrap
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax

__all__ = ["KINDS", "Stopwatch", "summarize"]

KINDS = ("starting", "compiling", "steps", "waiting for data", "evaluating", "saving", "callbacks")

_WORTH_A_HINT = 5.0  # seconds
_HINTS = {
    "compiling": (0.3, "The compiled programs are cached, so the next run starts faster."),
    "waiting for data": (0.1, "If the data set reads files, raise its num_workers or move them to a local disk."),
    "evaluating": (0.25, "Raise eval_interval, or give val_dataset a limit."),
    "saving": (0.1, "Raise save_interval, or save to a faster disk."),
    "callbacks": (0.15, "Run them on fewer steps, and avoid reading device arrays on the other steps."),
}


class Stopwatch:
    """It runs only inside `running`. Call it with a kind, as a context, to count a part for that instead.

    Attributes:
        step_compiles: How often the training step has been compiled.
    """

    def __init__(self) -> None:
        self.spent = dict.fromkeys(KINDS, 0.0)
        self.step_compiles = 0
        self._open: list[tuple[str, Any]] = []
        self._since = 0.0
        self._compiles: list[tuple[float, float]] = []

    @contextlib.contextmanager
    def running(self, kind: str) -> Iterator[None]:
        thread = threading.get_ident()

        def listen(event: str, start: float, end: float, fun_name: str | int = "", **_: Any) -> None:
            if event.startswith("/jax/core/compile/") and threading.get_ident() == thread:
                self.step_compiles += "backend_compile" in event and "train_step" in str(fun_name)
                self._count_compile(start, end)

        jax.monitoring.register_event_time_span_listener(listen)  # type: ignore[arg-type]
        try:
            with self(kind):
                yield
        finally:
            jax.monitoring.unregister_event_time_span_listener(listen)  # type: ignore[arg-type]

    def __call__(self, kind: str) -> "Stopwatch":
        self._lap()
        self._open.append((kind, jax.profiler.TraceAnnotation(kind)))
        return self

    def __enter__(self) -> None:
        self._open[-1][1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._lap()
        self._open.pop()[1].__exit__(*error)

    def move(self, seconds: float, source: str, target: str) -> None:
        self.spent[source] -= seconds
        self.spent[target] += seconds

    def _lap(self) -> None:
        began, self._since = self._since, time.perf_counter()
        if self._open:
            self.spent[self._open[-1][0]] += self._since - began

    def _count_compile(self, start: float, end: float) -> None:
        """Tracing nests, and what lies inside ends first."""
        seconds = end - start
        while self._compiles and self._compiles[-1][0] >= start:
            inner_start, inner_end = self._compiles.pop()
            seconds -= inner_end - inner_start
        self._compiles.append((start, end))
        self._lap()
        self.move(seconds, self._open[-1][0], "compiling")


def summarize(spent: Mapping[str, float]) -> str:
    """A few lines, with a hint for each kind that is out of line."""
    total = sum(spent.values()) or 1.0
    shown = {kind: max(seconds, 0) for kind, seconds in spent.items() if kind != "callbacks" or seconds > total / 100}
    parts = (f"{kind} {_duration(seconds)} ({seconds / total:.0%})" for kind, seconds in shown.items())
    # Lines break between the parts only.
    lines = [f"Took {_duration(total)}: " + ", ".join(part.replace(" ", "\0") for part in parts) + "."]
    for kind, (share, advice) in _HINTS.items():
        if spent[kind] > max(share * total, _WORTH_A_HINT):
            lines.append(f"Hint: {kind} took {spent[kind] / total:.0%} of the time. {advice}")
    return "\n".join(textwrap.fill(line, 79, subsequent_indent="  ") for line in lines).replace("\0", " ")


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f}s"
    return f"{seconds / 60:.1f}m" if seconds < 6000 else f"{seconds / 3600:.1f}h"
