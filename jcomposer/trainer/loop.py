"""The host loop: batch, step, callbacks. It reads from the devices only to log, evaluate or save."""

import contextlib
import itertools
import signal
import time
from collections.abc import Iterable, Iterator, Sequence

import jax

from ..callbacks import Run
from ..callbacks.callback import Events
from ..core.model.variables import Arrays
from ..core.task.batch import Batch
from ..core.timeline.clock import Clock
from ..data.pipeline.loader import Item, prefetch
from ..loggers.metrics_log import MetricsLog
from ..storage import Location
from ..utils.errors import PeerError
from .compiling import compile_ahead
from .evaluators import EvalRunner
from .mistakes import MistakesLog
from .plan import Plan
from .saver import GraceExpired, Saver
from .stopwatch import Stopwatch
from .timing_log import TimingLog
from .watchers import BadSteps, Recompiles, Starvation

__all__ = ["Loop"]

_BATCHES_FOR_STATISTICS = 100
_SIGNALS = {number.name: number for number in (signal.SIGTERM, signal.SIGINT)}


class Loop:
    """Acts only on what all processes have agreed on, since each must make the same steps, evaluations and saves."""

    def __init__(
        self,
        plan: Plan,
        run: Run,
        metrics_log: MetricsLog,
        events: Events,
        saver: Saver,
        watch: Stopwatch,
        timing_log: TimingLog,
        mistakes_log: MistakesLog | None,
    ) -> None:
        self.plan, self.saver, self._mistakes_log = plan, saver, mistakes_log
        self._run, self._metrics_log, self._events, self._world = run, metrics_log, events, plan.loader.world
        self._cursor = plan.resume.cursor  # a stream's position
        self._stopped = plan.resume.stopped  # a callback has finished the run
        self._evaluated_at: dict[str, int] = {}
        self._agreed: set[str] = set()
        self._caught: Sequence[signal.Signals] = ()
        self._lap = time.perf_counter()
        self._watch, self._timing_log, self._starvation = watch, timing_log, Starvation(watch)
        self._recompiles, self._bad_steps = Recompiles(plan, watch, metrics_log.note), BadSteps(plan, metrics_log.note)

    @property
    def is_over(self) -> bool:
        return self._stopped or self.plan.resume.is_over(self._run.clock)

    @property
    def stop_signal(self) -> signal.Signals | None:
        """One that any process has caught."""
        return next(
            (number for name, number in _SIGNALS.items() if name in self._agreed or number in self._caught), None
        )

    def train(self, caught: Sequence[signal.Signals]) -> None:
        """Until the run is over, is stopped or paused, or a signal appears in `caught`. Then its save is complete."""
        self._agreed, self._caught = set(), caught
        try:
            with self._watch("compiling"):
                compile_ahead(self.plan)
            if self.plan.config.eval_first and self._run.step == 0:
                self.evaluate(self.plan.eval_runners)
            self._train()
        except (KeyboardInterrupt, GraceExpired, PeerError):
            raise
        except BaseException:
            with contextlib.suppress(GraceExpired):
                self.saver.wait()
            raise
        with self._watch("saving"):
            self.saver.wait()
        if self._mistakes_log:
            self._mistakes_log.flush()

    def evaluate(
        self, eval_runners: Sequence[EvalRunner], *, standalone: bool = False, logged: bool = True
    ) -> dict[str, float]:
        run, fire = self._run, self._events.fire
        results: dict[str, float] = {}
        if not eval_runners:
            return results
        self._check_weights()
        began = time.perf_counter()
        fire("eval_standalone_start" if standalone else "eval_before_all")
        variables, seed = self.plan.step.eval_variables(run.state), run.state.seed
        for runner in eval_runners:
            run.evaluator, preview = runner.label, getattr(runner.evaluation, "preview", None)
            run.preview = preview and (lambda rows, preview=preview: preview(variables, seed, run.batch, rows))
            fire("eval_start")
            log_table = run.log_table if logged else None
            with self._watch("evaluating"):
                review = runner.new_review() if logged and self._mistakes_log else None
                scores = runner(variables, seed, lambda batches: self.announced(batches, "eval"), log_table, review)
                if review and self._mistakes_log:
                    self._mistakes_log.add(runner.label, run.step, review, at_once=standalone)
            results |= scores
            if logged:
                run.log(scores)
                self._evaluated_at[runner.label] = run.step
            fire("eval_end")
        run.evaluator = run.preview = None
        fire("eval_standalone_end" if standalone else "eval_after_all")
        self._lap += time.perf_counter() - began  # the clock counts only training
        return results

    def save_now(self, name: str | None, *, weights_only: bool) -> Location:
        """Between fits. Returns once it is safe."""
        self._check_weights()
        if name:
            return self.saver.save_copy(name, self._cursor, weights_only=weights_only)
        self.saver.save(self._cursor, stopped=self._stopped, weights_only=weights_only)
        self.saver.wait()
        return self.saver.place

    def announced(self, batches: Iterable[Batch], kind: str) -> Iterator[Batch]:
        for self._run.batch in batches:
            self._events.fire(f"{kind}_batch_start")
            self._world.exchange()  # a peer that is stuck shows here, and not as a wait inside the devices
            yield self._run.batch
            self._events.fire(f"{kind}_batch_end")

    def _train(self) -> None:
        plan, run = self.plan, self._run
        place = run.clock, self._cursor
        items = plan.reads.noting(plan.loader, *place) if plan.reads else plan.loader.epochs(*place)
        items = prefetch(plan.loader.padded(items), plan.step.layout.put)
        metrics, self._lap = None, time.perf_counter()
        self._agree()
        while not plan.resume.is_over(run.clock) and self._agreed.isdisjoint({"stop", "pause", *_SIGNALS}):
            metrics = self._train_batch(items)
        if metrics is None or plan.resume.is_over(run.clock):
            return
        self._stopped = "stop" in self._agreed
        if self._stopped:
            self._finish(run.clock, stopped=True)
        if plan.save_interval and not self._stopped:
            self._save()  # first: a resumed run's record must not hold what only this early end logs
        if self._stopped or self._agreed.isdisjoint(_SIGNALS):
            self._log(metrics, run.clock)
            self._evaluate_due(runner for runner in plan.eval_runners if runner.interval)
        if plan.save_interval and self._stopped:
            self._save()

    def _train_batch(self, items: Iterator[Item]) -> Arrays:
        plan, run, fire = self.plan, self._run, self._events.fire
        before = run.clock
        if before.batch_in_epoch == 0:
            fire("epoch_start")
        fire("before_dataloader")
        item = self._starvation.next(items)
        run.batch, self._cursor = item.batch, item.cursor
        fire("after_dataloader")
        fire("batch_start")
        seconds = self._world.first(self._take_lap)  # one clock for all; and no step starts that a peer cannot join
        state, metrics = plan.step(run.state, run.batch)
        run.adopt(state)
        self._starvation.dispatched(metrics["loss/train/total"])
        self._recompiles.after_step(before.batch + 1, run.batch, ends_epoch=item.ends_epoch)
        self._bad_steps.after_step(before.batch + 1, plan.step.findings.diagnosis)

        run.clock = within = before.after_batch(item.samples, item.tokens, seconds)
        after = within.after_epoch() if item.ends_epoch else within
        is_last = plan.resume.is_over(after)
        if is_last or plan.log_interval.fires(before, after):
            self._log(metrics, after)
        elif "check" in run.requests or self._bad_steps.is_overdue or plan.step.has_reading(after.batch):
            self._check_finite()
        run.requests.discard("check")
        if is_last:
            self._finish(after, stopped=False)
        try:
            fire("batch_end")
            self._evaluate_on(before, within, is_last=is_last and not item.ends_epoch)
            fire("batch_checkpoint")
            if item.ends_epoch:
                run.clock = after
                fire("epoch_end")
                self._evaluate_on(within, after, is_last=is_last)
                fire("epoch_checkpoint")
        except Exception as error:
            if is_last and plan.save_interval and not isinstance(error, PeerError):
                run.clock = after
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    self._save()  # a fault in the last evaluation must not cost the training
            raise
        self._metrics_log.commit()
        self._timing_log.update()
        self._agree()
        if self.saver.is_due(before, after, is_last=is_last) or "save" in self._agreed:
            self._save()
        return metrics

    def _take_lap(self) -> float:
        began, self._lap = self._lap, time.perf_counter()
        return self._lap - began

    def _agree(self) -> None:
        requests = self._run.requests
        own = [*requests, *(number.name for number in self._caught), *["failure"] * self.saver.has_failed]
        requests.clear()
        self._agreed.update(*filter(None, self._world.exchange(own or None)))
        if "failure" in self._agreed:
            self.saver.wait()

    def _finish(self, clock: Clock, *, stopped: bool) -> None:
        step, run, trained = self.plan.step, self._run, self._run.state
        run.adopt(step.finish(trained))
        if step.leaves_stale_statistics(stopped=stopped):
            items = itertools.islice(self.plan.loader.epoch(clock.after_epoch()), _BATCHES_FOR_STATISTICS)
            batches = (item.batch for item in prefetch(self.plan.loader.padded(items), step.layout.put))
            run.adopt(step.with_fresh_statistics(run.state, batches))
        if run.state is not trained:
            self._evaluated_at.clear()
        self._check_weights()

    def _log(self, metrics: Arrays, clock: Clock) -> None:
        if self._run.metrics.get("time/batch") != clock.batch:
            self._check_finite()
            self._run.log({**metrics, **clock.as_metrics()})

    def _evaluate_on(self, before: Clock, after: Clock, *, is_last: bool) -> None:
        if not self.plan.eval_runners:
            return
        if self.plan.config.callbacks:  # only they can ask
            self._agree()
        requested = "eval" in self._agreed
        self._agreed.discard("eval")
        self._evaluate_due(
            runner
            for runner in self.plan.eval_runners
            if requested or runner.interval.fires(before, after) or (is_last and runner.interval)
        )

    def _evaluate_due(self, eval_runners: Iterable[EvalRunner]) -> None:
        self.evaluate([each for each in eval_runners if self._evaluated_at.get(each.label) != self._run.step])

    def _save(self) -> None:
        self._agreed.discard("save")
        self._check_weights()
        with self._watch("saving"):
            self.saver.save(self._cursor, stopped=self._stopped)

    def _check_finite(self) -> None:
        self._bad_steps.check(self._run.state)

    def _check_weights(self) -> None:
        self._check_finite()
        self._bad_steps.check_weights(self._run.state, self._run.step)
