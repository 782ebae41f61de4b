"""The events of a run."""

import json
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from ..utils.errors import ConfigError, at
from ..utils.hooks import check_hooks
from .run import Run

__all__ = ["EVENTS", "Callback", "Events"]


class Callback:
    """Override the events you need. They are listed in the order that they fire.

    Attributes:
        steers: Whether it may change the run's result. One that only watches stays out of a default `run_name`.
    """

    steers: ClassVar[bool] = True

    def init(self, run: Run) -> None:
        """The run is planned. It has no state yet."""

    def before_load(self, run: Run) -> None: ...

    def after_load(self, run: Run) -> None:
        """The state has been created or restored."""

    def fit_start(self, run: Run) -> None: ...

    def epoch_start(self, run: Run) -> None:
        """Not fired for an epoch that is resumed in its middle."""

    def before_dataloader(self, run: Run) -> None: ...

    def after_dataloader(self, run: Run) -> None: ...

    def batch_start(self, run: Run) -> None:
        """`run.batch` is about to be trained on, and may be replaced."""

    def batch_end(self, run: Run) -> None:
        """The step has been dispatched, and the clock counts it."""

    def batch_checkpoint(self, run: Run) -> None: ...

    def epoch_end(self, run: Run) -> None: ...

    def epoch_checkpoint(self, run: Run) -> None: ...

    def fit_end(self, run: Run) -> None: ...

    def eval_before_all(self, run: Run) -> None: ...

    def eval_standalone_start(self, run: Run) -> None:
        """In place of `eval_before_all`, for `Trainer.eval`."""

    def eval_start(self, run: Run) -> None:
        """`run.evaluator` is the label of the evaluator that starts."""

    def eval_batch_start(self, run: Run) -> None: ...

    def eval_batch_end(self, run: Run) -> None: ...

    def eval_end(self, run: Run) -> None:
        """The evaluator's results are in `run.metrics`."""

    def eval_after_all(self, run: Run) -> None: ...

    def eval_standalone_end(self, run: Run) -> None: ...

    def predict_start(self, run: Run) -> None: ...

    def predict_batch_start(self, run: Run) -> None: ...

    def predict_batch_end(self, run: Run) -> None: ...

    def predict_end(self, run: Run) -> None: ...

    def out_of_memory(self, run: Run) -> None:
        """`run.error` says that a device ran out. The arrays are still held, but the state may be unusable."""

    def close(self, run: Run) -> None:
        """`fit` is returning or raising."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep in checkpoints. It must fit in JSON."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


EVENTS = tuple(
    name for name in vars(Callback) if not name.startswith("_") and not name.endswith(("state_dict", "steers"))
)

_INSIDE_THE_STEP = [
    f"{when}_{what}"
    for when in ("before", "after", "eval_before", "eval_after", "predict_before", "predict_after")
    for what in ("train_batch", "forward", "loss", "backward")
]


class Events:
    """Sends each event to the callbacks that override it."""

    def __init__(
        self, callbacks: Iterable[Callback], run: Run, timed: Callable[[str], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        self._run, self._timed = run, timed
        self._named: dict[str, Callback] = {}
        for callback in callbacks:
            name = type(callback).__name__
            if unreachable := next((event for event in _INSIDE_THE_STEP if hasattr(callback, event)), None):
                problem = f"{name}.{unreachable} lies inside the compiled step. Write a Method for it."
                raise ConfigError(problem, ("callbacks",))
            with at("callbacks"):
                check_hooks(callback, Callback, (*EVENTS, "state_dict", "load_state_dict"))
            twins = sum(type(other).__name__ == name for other in self._named.values())
            self._named[f"{name}#{twins + 1}" if twins else name] = callback
        self._handlers = {
            event: [
                handler
                for callback in self._named.values()
                if getattr(handler := getattr(callback, event), "__func__", None) is not getattr(Callback, event)
            ]
            for event in EVENTS
        }

    def fire(self, event: str) -> None:
        for handler in self._handlers[event]:
            with self._timed("callbacks"):
                handler(self._run)

    def state_dicts(self) -> dict[str, Any]:
        states = {name: state for name, callback in self._named.items() if (state := callback.state_dict())}
        try:
            return json.loads(json.dumps(states))  # a copy, since it is saved while the callbacks go on
        except (TypeError, ValueError) as error:
            raise ConfigError(f"a state_dict must fit in JSON: {error}.", ("callbacks",)) from None

    def load_state_dicts(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self._named.keys():
            self._named[name].load_state_dict(states[name])
