"""`train` and `Trainer`."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from ..callbacks import Run
from ..callbacks.callback import Events
from ..config import Config, Evaluator, load, with_overrides
from ..config.resolve import resolve
from ..core.batch import Batch, find_input
from ..core.clock import Clock
from ..core.errors import ConfigError, JComposerError
from ..core.state import TrainState
from ..core.variables import Variables
from ..data import as_dataset
from ..loggers.journal import Journal
from .continuity import has_own_code
from .evaluators import examiner_for
from .loop import Loop
from .plan import plan_run
from .process import keep_freed_memory, use_compile_cache

__all__ = ["Result", "Trainer", "train"]

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config


@dataclass(frozen=True, eq=False)
class Result:
    """A finished run.

    Attributes:
        model: The model in eval mode, with the weights to evaluate: the averaged ones under EMA.
        metrics: The last value of every key.
        history: Every key's `(step, value)` pairs, from the run's first step, across resumes.
    """

    model: nnx.Module = field(repr=False)
    metrics: dict[str, float]
    history: dict[str, list[tuple[int, float]]] = field(repr=False)
    state: TrainState = field(repr=False)
    run_dir: Path


def train(config: ConfigLike | None = None, *, restart: bool = False, **overrides: Any) -> Result:
    """Trains, or goes on with a run that was cut short.

    Args:
        config: A recipe's name, a path, a dict or a `Config`.
        restart: Whether to set an earlier run in the same folder aside, and start afresh.
        **overrides: Config keys. A dotted path, passed as `**{"optimizer.lr": 0.1}`, changes one argument.
    """
    return Trainer(config, restart=restart, **overrides).fit()


class Trainer:
    """Checks the whole run, then creates or restores its state. It takes the arguments of `train`."""

    def __init__(self, config: ConfigLike | None = None, *, restart: bool = False, **overrides: Any) -> None:
        self.config = with_overrides(load({} if config is None else config), overrides)
        resolved = resolve(self.config)
        if resolved.config.tune_allocator:
            keep_freed_memory()
        if resolved.config.compile_cache:
            use_compile_cache()
        with self.config.locating_errors():
            self._plan = plan = plan_run(resolved, restart=restart)
            self._journal = journal = Journal(plan.folder.path, plan.config.loggers)
            self._run = run = Run(
                plan.folder.name,
                plan.folder.path,
                plan.step,
                plan.last_step,
                journal.latest,
                log=lambda metrics: journal.log(metrics, run.step),
            )
            self._events = Events([*plan.config.callbacks, *plan.config.loggers], run)
            self._loop = Loop(plan, run, journal, self._events)
            self._start()

    @property
    def state(self) -> TrainState:
        return self._run.state

    @property
    def model(self) -> nnx.Module:
        """A copy of the model in eval mode, with the weights to evaluate."""
        return self._run.model

    @property
    def run_dir(self) -> Path:
        return self._run.folder

    def fit(self) -> Result:
        """Trains to `max_duration`, or until a callback stops the run."""
        journal = self._journal
        with self.config.locating_errors():
            if self._loop.is_over:
                self._report_finished()
            else:
                self._loop.fit()
        history = {key: list(series) for key, series in journal.history.items()}
        state = self.state if self._loop.is_over else jax.device_put(self.state, may_alias=False)  # or it is donated
        return Result(self.model, dict(journal.latest), history, state, self.run_dir)

    def eval(self, dataset: Any = None) -> dict[str, float]:
        """The results of the run's evaluators, or on another data set, which stay out of the run's record."""
        examiners = self._plan.examiners
        if dataset is not None:
            config = resolve(dataclasses.replace(self.config, val_dataset=dataset), ("val_dataset",)).config
            examiners = [examiner_for(each, self._plan.config, self._plan.step.program) for each in config.val_dataset]
        if not examiners:
            raise ConfigError("is not set, so there is nothing to evaluate on.", ("val_dataset",))
        results = self._loop.evaluate(examiners, standalone=True, logged=dataset is None)
        self._journal.commit()
        return results

    def predict(self, dataset: Any = None) -> Any:
        """The model's outputs for every example, in order: of a data set, an array of inputs, or `val_dataset`."""
        plan = self._plan
        if dataset is None and not plan.examiners:
            raise ConfigError("is not set, so predict needs the data as its argument.", ("val_dataset",))
        if hasattr(dataset, "__array__"):
            dataset = self._as_inputs(dataset)
        evaluator = plan.config.val_dataset[0] if dataset is None else Evaluator(as_dataset(dataset))
        examiner = examiner_for(evaluator, plan.config, plan.step.program, scored=False)
        self._events.fire("predict_start")
        batches = self._loop.announced(examiner.batches(), "predict")
        outputs = list(examiner.evaluation.predict(plan.step.eval_variables(self.state), self.state.seed, batches))
        self._events.fire("predict_end")
        return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)

    def _as_inputs(self, array: Any) -> Batch:
        job = self._plan.step.program.job
        key = find_input(job.batch, job.task.input_key)
        if job.normalization and np.asarray(array).dtype.kind != "f":
            raise JComposerError(f"The model takes images scaled to [0, 1], then normalised by {job.normalization}.")
        return {key: array} if isinstance(job.batch, Mapping) else (array,) * len(job.batch)

    def _start(self) -> None:
        plan, run, journal = self._plan, self._run, self._journal
        self._events.fire("init")
        self._events.fire("before_load")
        run.adopt(self._first_state())  # before the folder changes, since load_path may lie in it
        if aside := plan.folder.create(plan.manifest.config, resuming=plan.own is not None):
            journal.note(f"Moved the earlier run to {aside}.")
        for notice in filter(None, (method.notice for method in plan.config.methods)):
            journal.note(notice)
        if continued := plan.continued:
            saved = continued.manifest
            run.clock, self._loop.cursor = Clock(**saved.clock), saved.cursor
            self._events.load_state_dicts(saved.callbacks)
            if plan.own:
                journal.restore(saved.logged_lines, run.step, saved.metrics)
                same_length = saved.config["max_duration"] == plan.manifest.config["max_duration"]
                self._loop.stopped = saved.stopped and same_length
            if not self._loop.is_over:
                journal.note(f"Resuming from {continued.folder}.")
        self._events.fire("after_load")

    def _first_state(self) -> TrainState:
        plan, like = self._plan, self._plan.step.abstract_state
        if plan.own:
            return plan.own.state(like)
        if plan.loaded and not plan.config.load_weights_only:
            seed = jax.device_put(np.uint32(plan.config.seed), like.seed.sharding)
            return plan.loaded.state(like).replace(seed=seed)
        weights: Variables | None = plan.loaded.variables(like.variables) if plan.loaded else None
        return plan.step.init(plan.config.seed, weights)

    def _report_finished(self) -> None:
        plan, journal = self._plan, self._journal
        journal.note(
            f"{self.run_dir} has already ended, at step {self._run.step}, so this trained nothing. "
            "Pass --restart (restart=True in Python) to train afresh."
        )
        evaluators = json.loads(json.dumps(plan.manifest.identity["val_dataset"]))
        unchanged = plan.own and plan.own.manifest.identity["val_dataset"] == evaluators
        own_metrics = has_own_code([plan.manifest.config["task"], [each.get("metrics") for each in evaluators[0]]])
        if own_metrics or not unchanged or not self._has_final_results():
            scores = self._loop.evaluate(plan.examiners, standalone=True, logged=False)
            old = {
                k: v for k, v in journal.latest.items() if k.startswith(("metrics/", "loss/")) and "/train/" not in k
            }
            if scores != old:
                for key in old:
                    del journal.latest[key]
                self._run.log(scores)
                journal.commit()

    def _has_final_results(self) -> bool:
        series = (self._journal.history.get(f"loss/{each.label}/total") for each in self._plan.examiners)
        return all(pairs and pairs[-1][0] == self._run.step for pairs in series)
