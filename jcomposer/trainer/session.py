"""One config at work: its plan, its state and its folder."""

import contextlib
import copy
import functools
import gc
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from ..callbacks.callback import Events
from ..checkpoint import DamageError
from ..checkpoint.lease import Lease
from ..config import Config, Evaluator, with_overrides
from ..config.resolve import resolve
from ..core.model.variables import copy_of
from ..core.step.state import TrainState
from ..core.task.batch import Batch, find_input
from ..parallel.memory import describe_out_of_memory, is_out_of_memory
from ..storage import Location, StorageError
from ..utils.errors import ConfigError, JComposerError, RunError, warn
from ..utils.keys import is_evaluated
from .evaluators import EvalRunner, eval_runner_for
from .folder import RunFolder
from .identity import has_other_held_out, through_json
from .loop import Loop
from .naming import default_name, is_random
from .out_of_memory import note_out_of_memory, ran_out_with
from .own_code import has_own_code
from .plan import Plan, plan_run
from .process import Terminated, catching_signals, set_up_process
from .recorder import Recorder
from .results import Result, joined, whole_here
from .saver import GraceExpired, Saver
from .sizing import Size, fit_to_memory, is_automatic, memory_budget, microbatch_size
from .stopwatch import Stopwatch, summarize
from .timing_log import TimingLog

__all__ = ["Session"]


class Session:
    """Checks the whole run, then creates or restores its state."""

    def __init__(self, config: Config, *, restart: bool = False, trains: bool = True) -> None:
        self.config = config
        self._world = world = set_up_process(config)
        self._watch = watch = Stopwatch()
        with self._reporting(), watch.running("starting"):
            self._given = config = resolve(config)
            name = world.first(lambda: default_name(self._given) if config.run_name is None else config.run_name)
            self._folder = folder = RunFolder.of(config, name, world)
            self._resuming, self._trains = config.autoresume and not restart, trains
            self._damaged: dict[int, DamageError] = {}
            self._recorder = recorder = Recorder(folder, config.loggers)
            self._metrics_log = recorder.metrics_log
            self._timing_log = TimingLog(folder.path if world.rank == 0 else None, watch.spent)
            with folder.claimed():
                plan = self._new_plan()
                self.run = recorder.new_run(plan, watch.spent)
                self._events = Events([*config.callbacks, *recorder.loggers], self.run, watch)
                self._events.fire("init")
                self._fresh_callbacks = self._events.state_dicts()
                self._load(plan)

    def fit(self) -> Result:
        """Trains to `max_duration`, or until a callback stops the run."""
        metrics_log = self._metrics_log
        with self._reporting(), self._folder.claimed() as leases, self._recording(training=not self._loop.is_over):
            if self._loop.is_over:
                self._loop.saver.begin(leases)
                self._loop.saver.wait()
                self._report_finished()
                self._end_again_if_cut_short()
            else:
                self._fit(leases)
        history = {key: list(series) for key, series in metrics_log.history.items()}
        run = self.run
        state = run.state if self._loop.is_over else copy_of(run.state)
        return Result(
            whole_here(run.model), dict(metrics_log.latest), history, state, run.folder, run.train_step, run.config
        )

    def eval(self, dataset: Any = None, batches: int = -1) -> dict[str, float]:
        """The results of the run's evaluators, or on another data set, which stay out of the run's record."""
        self._refuse_a_misspelt_name()
        eval_runners, is_own = self._plan.eval_runners, dataset is None and batches == -1
        if not is_own:
            eval_runners = list(map(self._eval_runner_for, self._evaluators(dataset, batches)))
        if not eval_runners:
            raise ConfigError("is not set, so there is nothing to evaluate on.", ("val_dataset",))
        with self._reporting(), self._recording():
            results = self._loop.evaluate(eval_runners, standalone=True, logged=is_own)
        self._metrics_log.commit()
        return results

    def predict(self, dataset: Any = None, batches: int = -1) -> Any:
        """The model's outputs for every example, in order: of a data set, an array of inputs, or `val_dataset`."""
        plan = self._plan
        self._refuse_a_misspelt_name()
        if dataset is None and not plan.eval_runners:
            raise ConfigError("is not set, so predict needs the data as its argument.", ("val_dataset",))
        if hasattr(dataset, "__array__"):
            dataset = self._as_inputs(dataset)
        runner = self._eval_runner_for(self._evaluators(dataset, batches)[0], scored=False)
        with self._recording():
            self._events.fire("predict_start")
            announced = self._loop.announced(runner.batches(), "predict")
            variables = plan.step.eval_variables(self.run.state)
            outputs = list(runner.evaluation.predict(variables, self.run.state.seed, announced))
            self._events.fire("predict_end")
        return jax.tree.map(joined, *outputs)

    def save(self, name: str | os.PathLike[str] | None = None, *, weights_only: bool = False) -> Location:
        """The present step, among the run's checkpoints or else as the file `name`."""
        with self._reporting(), self._folder.claimed() as leases, self._recording():
            self._loop.saver.begin(leases)
            return self._loop.save_now(str(name) if name else None, weights_only=weights_only)

    def _refuse_a_misspelt_name(self) -> None:
        """Before an untrained model stands in for the run that was meant."""
        is_named = self._given.autoresume and (self._given.run_name or self._given.run_dir)
        if is_named and self._trains and not self.run.step and (meant := self._world.first(self._folder.similar_run)):
            problem = f"names a run with no checkpoint. Did you mean {meant!r}?"
            raise ConfigError(f"{problem} To use the untrained model, set autoresume: false.", ("run_name",))

    def _eval_runner_for(self, evaluator: Evaluator, *, scored: bool = True) -> EvalRunner:
        plan = self._plan
        training = plan.manifest.conventions, plan.loader.source if plan.trains else None
        return eval_runner_for(evaluator, plan.config, plan.step.abstract_model, self._world, *training, scored=scored)

    def _evaluators(self, dataset: Any, batches: int) -> list[Evaluator]:
        changes = {} if dataset is None else {"eval_dataloader": dataset}
        config = with_overrides(self.config, changes | ({} if batches == -1 else {"eval_subset_num_batches": batches}))
        return resolve(config, ("val_dataset",)).val_dataset

    def _as_inputs(self, array: Any) -> Batch:
        job = self._plan.step.job
        key = find_input(job.batch, job.task.input_key)
        if job.normalization and np.asarray(array).dtype.kind != "f":
            raise JComposerError(f"The model takes images scaled to [0, 1], then normalised by {job.normalization}.")
        return {key: array} if isinstance(job.batch, Mapping) else (array,) * len(job.batch)

    @property
    def _plan(self) -> Plan:
        return self._loop.plan

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        with self._world.failing_together(), self.config.locating_errors():
            yield

    @contextlib.contextmanager
    def _recording(self, *, training: bool = False) -> Iterator[None]:
        with self._recorder.recording(self._plan, lambda: self._loop.is_over, training=training):
            yield
        self._world.wait_for_all()  # the first may still be uploading to its trackers

    def _new_plan(self) -> Plan:
        """From the newest checkpoint that is not known to be damaged."""
        folder, named = self._folder, self._given.run_name is not None
        resumed = folder.newest(self._damaged, resuming=self._resuming, named=named)
        return plan_run(self._given, folder.name, resumed, self._world, trains=self._trains)

    def _fitted(self, plan: Plan) -> Plan:
        def ran_out() -> Size | None:
            if not self._resuming:
                self._out_of_memory.delete()
            return ran_out_with(plan, self._out_of_memory)

        if plan.resume.is_finished:
            return plan
        budget, failed = memory_budget(plan, self._world), self._world.first(ran_out)
        return fit_to_memory(plan, budget, self._world, Size(*failed) if failed else None)

    @property
    def _out_of_memory(self) -> Location:
        """Among the checkpoints, where the next start finds it on whichever host."""
        return self._folder.directory.folder / ".out-of-memory"

    def _restore(self, plan: Plan) -> tuple[Plan, TrainState, bytes]:
        """Damage shows only as a file is read. Then the run is planned again, from an earlier checkpoint."""
        while resumed := plan.source.resumed:
            problem = None
            try:
                state, history = plan.source.train_state(plan.config, plan.step, plan.resume), resumed.history()
            except DamageError as error:
                problem = error.problem
            if not (problem := next(filter(None, self._world.exchange(problem)), None)):  # each reads other files
                return plan, state, history
            self._damaged[resumed.manifest.step] = DamageError(resumed.source, problem)
            plan = self._fitted(self._new_plan())
        return plan, plan.source.train_state(plan.config, plan.step, plan.resume), b""

    def _load(self, plan: Plan) -> None:
        run, metrics_log, events, folder = self.run, self._metrics_log, self._events, self._folder
        plan = self._fitted(plan)
        events.fire("before_load")
        plan, state, history = self._restore(plan)  # before the folder changes, since load_path may lie in it
        resume, resumed, resuming = plan.resume, plan.source.resumed, self._resuming
        for step, error in self._damaged.items() if resuming else ():
            warn(f"{error.summary} It is set aside, and the run resumes from step {resume.clock.batch}.")
            self._world.first(functools.partial(folder.directory.set_aside, step))
        self._damaged, self._resuming = {}, True
        if resume.saved and (before := resume.saved.microbatches) != (now := plan.manifest.microbatches):
            warn(f"The run had {before} microbatches, and now has {now}. Batch norm and dropout will differ.")
        run.train_step, run.last_step = plan.step, plan.last_step
        run.adopt(state)
        if self._world.rank == 0 and (aside := folder.create(plan.manifest.config, resuming=bool(resumed))):
            metrics_log.note(f"Moved the earlier run to {aside}.")
        plan = self._recorder.identified(plan, resuming=resuming)
        run.clock = resume.clock
        events.load_state_dicts(resume.saved.callbacks if resume.saved else {})
        metrics_log.restore(history, resumed.manifest.metrics if resumed else {}, run.step if resumed else None)
        saver = Saver(plan, run, metrics_log, events, folder)
        mistakes_log = self._recorder.new_mistakes_log(plan)
        self._loop = Loop(plan, run, metrics_log, events, saver, self._watch, self._timing_log, mistakes_log)
        for note in [] if self._loop.is_over else _opening_notes(plan):
            metrics_log.note(note)
        events.fire("after_load")

    def _fit(self, leases: Sequence[Lease]) -> None:
        run, fire = self.run, self._events.fire
        run.requests.clear()
        self._timing_log.begin(self._plan.step, resuming=bool(self._plan.source.resumed))
        try:
            with catching_signals() as caught, self._watch.running("steps"):
                fire("fit_start")
                while problem := self._train_until_out_of_memory(leases, caught):
                    self._go_on_in_less_memory(problem)
            if (number := self._loop.stop_signal) and not self._loop.is_over:
                saver = self._loop.saver
                is_found = self.config.run_dir or self.config.run_name or not is_random(run.name)
                way = "run the same command again" if is_found else f"pass run_name={run.name!r}"
                self._stop(
                    number,
                    f"Saved a checkpoint. To resume, {way}."
                    if saver.committed == run.step
                    else saver.describe_committed(),
                )
            if not run.is_rehearsal:
                fire("fit_end")
        except StorageError as error:
            raise RunError(f"{error} {self._loop.saver.describe_committed()}") from None
        except GraceExpired:
            outcome = f"Its upload outlasted save_grace_period. {self._loop.saver.describe_committed()}"
            self._stop(self._loop.stop_signal or signal.SIGTERM, outcome)
        finally:
            with contextlib.suppress(JComposerError) if sys.exception() else contextlib.nullcontext():
                self._metrics_log.commit()
            fire("close")
            self._timing_log.update(at_once=True)
            if not isinstance(sys.exception(), Exception):  # an error's message says what matters
                self._metrics_log.note(summarize(self._watch.spent))
        if self._loop.is_over and self._loop.saver.committed == run.step:
            self._folder.note_saved(run.step, ended=True)

    def _end_again_if_cut_short(self) -> None:
        """A kill after the last save would otherwise cost what callbacks do at the end, such as an export."""
        step = self.run.step
        if self._loop.saver.committed == step and not self._folder.has_ended(step):
            for event in ("fit_start", "fit_end", "close"):
                self._events.fire(event)
            self._metrics_log.commit()
            self._folder.note_saved(step, ended=True)

    def _train_until_out_of_memory(self, leases: Sequence[Lease], caught: Sequence[signal.Signals]) -> str | None:
        """Returns only the error's text, since its traceback holds on to the arrays."""
        loop = self._loop
        loop.saver.begin(leases, lambda: loop.stop_signal is not None)
        try:
            loop.train(caught)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.run.error = error
            try:
                self._events.fire("out_of_memory")
            finally:
                self.run.error = None
            return describe_out_of_memory(error, f"near step {self.run.step}")
        return None

    def _go_on_in_less_memory(self, problem: str) -> None:
        remedy = note_out_of_memory(self._plan, self._out_of_memory, problem)
        if self._world.size > 1:  # its peers may be waiting inside the step, where nothing reaches them
            raise RunError(f"{problem} Run the same command again to resume, with {remedy}.")
        warn(f"{problem} Going back to step {self._loop.saver.committed or 0}, with {remedy}.")
        self.run.adopt(None)
        self.run.batch = None
        self._events.load_state_dicts(copy.deepcopy(self._fresh_callbacks))
        gc.collect()
        self._load(self._new_plan())

    def _stop(self, number: signal.Signals, outcome: str) -> NoReturn:
        self._metrics_log.note(f"Stopped by {number.name} at step {self.run.step}. {outcome}")
        raise (KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)) from None

    def _report_finished(self) -> None:
        plan, metrics_log = self._plan, self._metrics_log
        metrics_log.note(
            f"{self.run.folder} has already ended, at step {self.run.step}, so this trained nothing. "
            "Pass --restart (restart=True in Python) to start over."
        )
        identity, saved = plan.manifest.identity, plan.resume.saved
        evaluators = through_json(identity["val_dataset"][0])
        unchanged = saved and saved.identity["val_dataset"][0] == evaluators and not has_other_held_out(saved, identity)
        # Such code and data can change unseen.
        is_opaque = has_own_code([identity["model"], identity["task"], [each.get("metrics") for each in evaluators]])
        is_opaque |= any(each.loader.source.is_sampled for each in plan.eval_runners)
        if is_opaque or not unchanged or not self._has_final_results():
            scores = self._loop.evaluate(plan.eval_runners, standalone=True, logged=False)
            old = {key: value for key, value in metrics_log.latest.items() if is_evaluated(key)}
            if scores != old:
                for key in old:
                    del metrics_log.latest[key]
                self.run.log(scores)
                metrics_log.commit()

    def _has_final_results(self) -> bool:
        series = (self._metrics_log.history.get(f"loss/{each.label}/total") for each in self._plan.eval_runners)
        return all(pairs and pairs[-1][0] == self.run.step for pairs in series)


def _opening_notes(plan: Plan) -> list[str]:
    notes = [method.notice for method in plan.config.methods if method.notice]
    notes += filter(None, [plan.source.describe(plan.resume, plan.manifest)])
    if parts := plan.step.job.eval_parts:
        named = ", ".join(parts[:3]) + (f" and {len(parts) - 3} more" if len(parts) > 3 else "")
        notes.append(
            f"{named} came in eval mode, and will stay in it. To train the whole model, call its train() first."
        )
    if is_automatic(plan.config) and (count := plan.manifest.microbatches) > 1:
        notes.append(f"A step takes {count} microbatches, of {microbatch_size(plan)} example(s) per device.")
    if policy := plan.manifest.recomputation:
        notes.append(f"To fit in memory, this run uses activation_checkpointing: {policy}.")
    return notes
