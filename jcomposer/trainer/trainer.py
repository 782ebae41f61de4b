"""`train` and `Trainer`."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import nnx

from ..config import Config, load, with_overrides
from ..config.resolve import resolve
from ..config.schema import KEYS
from ..core.step.state import TrainState
from ..core.step.step import Step
from ..core.timeline.clock import Clock
from ..utils.errors import ConfigError, at, require
from ..utils.time import Time
from .plan import plan_run
from .process import set_up_process
from .results import Result
from .session import Session
from .stand_in import stand_in

__all__ = ["Trainer", "train"]

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config

_COUNTERS = {"ep": "epoch", "ba": "batch", "sp": "sample", "tok": "token"}


def train(config: ConfigLike | None = None, *, restart: bool = False, **overrides: Any) -> Result:
    """Trains a model, or resumes a run that was interrupted.

    Args:
        config: A recipe's name, a path, a dict or a `Config`.
        restart: Whether to set an earlier run in the same folder aside, and start afresh.
        **overrides: Config keys, or Composer's names for them. A dotted path, passed as `**{"optimizer.lr": 0.1}`,
            changes one argument.
    """
    return Trainer(config, restart=restart, **overrides).fit()


class Trainer:
    """Checks the whole run, then creates or restores its state. It takes the arguments of `train`.

    The training data and the duration may be left for `fit`, or left out to evaluate or predict.
    """

    def __init__(self, config: ConfigLike | None = None, *, restart: bool = False, **overrides: Any) -> None:
        self.config = with_overrides(load({} if config is None else config), overrides)
        self._restart, self._applied = restart, load(self.config)
        self._own: Session | None = None
        self._stand_in: Session | None = None
        if self._is_complete:
            self._begin(self.config)

    @classmethod
    def create_from_hparams(cls, hparams: Config) -> "Trainer":
        """Composer's spelling of `Trainer(config)`."""
        return cls(hparams)

    @property
    def state(self) -> TrainState:
        return self._session().run.state

    @property
    def model(self) -> nnx.Module:
        """A copy of the model in eval mode, with the weights to evaluate."""
        return self._session().run.model

    @property
    def train_step(self) -> Step:
        return self._session().run.train_step

    @property
    def run_dir(self) -> Path:
        return self._session().run.folder

    @property
    def resolved_config(self) -> Mapping[str, Any]:
        """As plain data with every default spelled out, as in `config.yaml`."""
        return self._session().run.config

    def fit(self, duration: Time | str | int | None = None, *, reset_time: bool = False, **overrides: Any) -> Result:
        """Trains to `max_duration`, or until a callback stops the run.

        With any argument, a run that has begun saves a checkpoint and goes on from it.

        Args:
            duration: So much more, in its place. Schedules and methods are planned anew, for the new end.
            reset_time: Whether to start a new run from the present weights. The old one is set aside.
            **overrides: Settings that hold from here on.
        """
        if duration is not None or reset_time or overrides or _changed(self._applied, self.config):
            self._change(duration, reset_time, overrides)
        return (self._own or self._begin(self.config)).fit()

    def eval(self, eval_dataloader: Any = None, subset_num_batches: int = -1) -> dict[str, float]:
        """The results of the run's evaluators, or on another data set, which stay out of the run's record."""
        return self._session(eval_dataloader).eval(eval_dataloader, subset_num_batches)

    def predict(self, dataloader: Any = None, subset_num_batches: int = -1) -> Any:
        """The model's outputs for every example, in order: of a data set, an array of inputs, or `val_dataset`."""
        return self._session(dataloader).predict(dataloader, subset_num_batches)

    def save_checkpoint(self, name: str | os.PathLike[str] | None = None, *, weights_only: bool = False) -> str:
        """Saves now, and says where: among the run's checkpoints, or as the one file `name`, for `load_path`."""
        require(
            name or not weights_only,
            "weights_only",
            "needs a file name, since the run cannot resume from weights alone.",
        )
        session = self._session()
        require(name or session is self._own, "name", "is needed, since this Trainer has no run folder to save in.")
        return str(session.save(name, weights_only=weights_only))

    def close(self) -> None:
        """Frees the state's memory. Loggers and callbacks have been closed by `fit`."""
        self._own = self._stand_in = None

    @property
    def _is_complete(self) -> bool:
        return self.config.train_dataset is not None and self.config.max_duration is not None

    def _session(self, data: Any = None) -> Session:
        if self._is_complete or self._own:
            return self._own or self._begin(self.config)
        if hasattr(data, "__array__") and not self._stand_in:  # bare inputs, on which nothing else can be done
            return stand_in(self.config, data)
        self._stand_in = self._stand_in or stand_in(self.config, data)
        return self._stand_in

    def _begin(self, config: Config) -> Session:
        self._own = Session(config, restart=self._restart)
        self._restart, self._stand_in = False, None
        return self._own

    def _change(self, duration: Time | str | int | None, reset_time: bool, overrides: Mapping[str, Any]) -> None:
        config, earlier = with_overrides(self.config, overrides), self._own
        begun = earlier if earlier and earlier.run.step else None
        if duration is not None:
            require("max_duration" not in overrides, "duration", "and max_duration both set the end. Give one.")
            clock = Clock() if reset_time else earlier.run.clock if earlier else _loaded_clock(config)
            is_scaled = config.scale_schedule_ratio != 1 or bool(begun and begun.run.timeline.scale_schedule_ratio != 1)
            config.max_duration = _end(duration, clock, is_scaled=is_scaled)
        if earlier:
            config = dataclasses.replace(config, run_name=config.run_name or earlier.run.name)
        start: dict[str, Any] = {}
        if begun and reset_time:
            config = dataclasses.replace(config, load_path=None, load_weights_only=False, load_ignore_keys=[])
            start = {"load_path": str(begun.save()), "load_weights_only": True, "autoresume": False}
        elif begun:
            begun.save()
            start = {"autoresume": True, "allow_changes": _changed(self._applied, config)}
            start["replan"] = config.replan or duration is not None
        try:
            self._begin(dataclasses.replace(config, **start))
        except ConfigError as error:
            error.path = ("duration",) if duration is not None and error.path == ("max_duration",) else error.path
            raise
        self.config, self._applied = config, load(config)


def _changed(old: Config, new: Config) -> list[str]:
    return [key for key in KEYS if getattr(old, key) is not getattr(new, key)]


def _loaded_clock(config: Config) -> Clock:
    """Where `load_path` makes the run start. Only a plan can tell for every kind of file."""
    if not config.load_path or config.load_weights_only:
        return Clock()
    endless, world = dataclasses.replace(config, max_duration="1e9ba"), set_up_process(config)
    with config.locating_errors():
        return plan_run(resolve(endless), "run", world=world).resume.clock


def _end(duration: Time | str | int, clock: Clock, *, is_scaled: bool) -> str:
    with at("duration"):
        time = Time.parse(duration)
        if time.unit not in _COUNTERS or not time.value:
            raise ConfigError(f"{time} is not an amount to train for. Give it in ep, ba, sp or tok.")
        if clock.batch and is_scaled:
            raise ConfigError("cannot be added to a run whose schedule is scaled. Pass a new max_duration.")
    return str(time + Time(getattr(clock, _COUNTERS[time.unit]), time.unit))
