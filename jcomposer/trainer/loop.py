"""The host loop: batch, step, callbacks. It reads from the devices only to log, evaluate or save."""

import dataclasses
import itertools
import signal
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from ..callbacks import Run
from ..callbacks.callback import Events
from ..checkpoint import Writer
from ..core.batch import Batch
from ..core.clock import Clock
from ..core.errors import DivergenceError
from ..core.variables import Arrays
from ..data.loader import Item, prefetch
from ..loggers.journal import Journal, finite_or_none
from .evaluators import Examiner
from .plan import Plan
from .process import catching_signals

__all__ = ["Loop", "Terminated"]

_BATCHES_FOR_STATISTICS = 100


class Terminated(SystemExit):
    """The run saved and stopped on SIGTERM. Left uncaught, it ends the process with status 143."""


class Loop:
    def __init__(self, plan: Plan, run: Run, journal: Journal, events: Events) -> None:
        self._plan, self._run, self._journal, self._events = plan, run, journal, events
        self._writer = Writer(plan.folder.checkpoints, plan.config.keep_last)
        self.cursor: Any = None  # a stream's position
        self.stopped = False  # a callback has finished the run
        self._evaluated_at: dict[str, int] = {}
        self._saved_at: int | None = None

    @property
    def is_over(self) -> bool:
        return self.stopped or self._plan.is_over(self._run.clock)

    def fit(self) -> None:
        run, fire = self._run, self._events.fire
        run.requests.clear()
        try:
            with catching_signals() as signals:
                fire("fit_start")
                if self._plan.config.eval_first and run.step == 0:
                    self.evaluate(self._plan.examiners)
                self._train(signals)
                self._writer.wait()
            if signals and not self.is_over:
                saved = "Saved it; the same command goes on." if self._saved_at == run.step else "It is not saved."
                self._journal.note(f"Stopped by {signals[0].name} at step {run.step}. {saved}")
                raise KeyboardInterrupt if signals[0] == signal.SIGINT else Terminated(128 + signals[0])
            fire("fit_end")
        finally:
            self._journal.commit()
            fire("close")
            self._writer.wait()

    def evaluate(
        self, examiners: Sequence[Examiner], *, standalone: bool = False, logged: bool = True
    ) -> dict[str, float]:
        run, fire = self._run, self._events.fire
        results: dict[str, float] = {}
        if not examiners:
            return results
        self._check_finite()
        fire("eval_standalone_start" if standalone else "eval_before_all")
        variables = self._plan.step.eval_variables(run.state)
        for examiner in examiners:
            run.evaluator = examiner.label
            fire("eval_start")
            scores = examiner(variables, run.state.seed, lambda batches: self.announced(batches, "eval"))
            results |= scores
            if logged:
                run.log(scores)
                self._evaluated_at[examiner.label] = run.step
            fire("eval_end")
        run.evaluator = None
        fire("eval_standalone_end" if standalone else "eval_after_all")
        return results

    def announced(self, batches: Iterable[Batch], kind: str) -> Iterator[Batch]:
        for self._run.batch in batches:
            self._events.fire(f"{kind}_batch_start")
            yield self._run.batch
            self._events.fire(f"{kind}_batch_end")

    def _train(self, signals: list[signal.Signals]) -> None:
        plan, run = self._plan, self._run
        items = plan.loader.epochs(run.clock, self.cursor)
        items = prefetch(items, plan.step.program.layout.put)
        metrics = None
        while not (plan.is_over(run.clock) or signals or run.requests & {"stop", "pause"}):
            metrics = self._train_batch(items)
        if metrics is None or plan.is_over(run.clock):
            return
        self.stopped = "stop" in run.requests
        if plan.save_interval and not self.stopped:
            self._save()  # first: a resumed run's record must not hold what only this early end logs
        if self.stopped or not signals:
            self._log(metrics, run.clock)
            self._evaluate_due(examiner for examiner in plan.examiners if examiner.interval)
        if plan.save_interval and self.stopped:
            self._saved_at = None
            self._save()

    def _train_batch(self, items: Iterator[Item]) -> Arrays:
        plan, run, fire = self._plan, self._run, self._events.fire
        before = run.clock
        if before.batch_in_epoch == 0:
            fire("epoch_start")
        began = time.perf_counter()
        fire("before_dataloader")
        item = next(items)
        run.batch, self.cursor = item.batch, item.cursor
        fire("after_dataloader")
        fire("batch_start")
        state, metrics = plan.step(run.state, run.batch)
        run.adopt(state)

        run.clock = within = before.after_batch(item.samples, item.tokens, time.perf_counter() - began)
        after = within.after_epoch() if item.ends_epoch else within
        is_last = plan.is_over(after)
        if is_last or plan.log_interval.fires(before, after):
            self._log(metrics, after)
        if is_last and plan.step.leaves_stale_statistics():
            self._refresh_statistics(after.after_epoch())
        save_is_due = plan.save_interval.fires(before, after) or (is_last and bool(plan.save_interval))
        try:
            fire("batch_end")
            self._evaluate_on(before, within, is_last=is_last and not item.ends_epoch)
            fire("batch_checkpoint")
            if item.ends_epoch:
                run.clock = after
                fire("epoch_end")
                self._evaluate_on(within, after, is_last=is_last)
                fire("epoch_checkpoint")
        except Exception:
            if is_last and save_is_due:  # a fault in the last evaluation must not cost the training
                run.clock = after
                self._save()
            raise
        self._journal.commit()
        if save_is_due or "save" in run.requests:
            self._save()
        return metrics

    def _refresh_statistics(self, start: Clock) -> None:
        step = self._plan.step
        items = itertools.islice(self._plan.loader.epoch(start), _BATCHES_FOR_STATISTICS)
        batches = (item.batch for item in prefetch(items, step.program.layout.put))
        self._run.adopt(step.with_fresh_statistics(self._run.state, batches))

    def _log(self, metrics: Arrays, clock: Clock) -> None:
        if self._run.metrics.get("time/batch") != clock.batch:
            self._check_finite()
            self._run.log({**metrics, **clock.as_metrics()})

    def _evaluate_on(self, before: Clock, after: Clock, *, is_last: bool) -> None:
        requested = "eval" in self._run.requests
        self._run.requests.discard("eval")
        self._evaluate_due(
            examiner
            for examiner in self._plan.examiners
            if requested or examiner.interval.fires(before, after) or (is_last and examiner.interval)
        )

    def _evaluate_due(self, examiners: Iterable[Examiner]) -> None:
        self.evaluate([each for each in examiners if self._evaluated_at.get(each.label) != self._run.step])

    def _save(self) -> None:
        run = self._run
        run.requests.discard("save")
        if self._saved_at == run.step:
            return
        self._check_finite()
        self._journal.commit()
        manifest = dataclasses.replace(
            self._plan.manifest,
            clock=run.clock._asdict(),
            cursor=self.cursor,
            stopped=self.stopped,
            callbacks=self._events.state_dicts(),
            metrics=finite_or_none(self._journal.latest),
            logged_lines=self._journal.lines,
        )
        self._writer.save(run.state, self._plan.step.eval_variables(run.state), manifest)
        self._saved_at = run.step

    def _check_finite(self) -> None:
        if step := int(jax.device_get(self._run.state.diverged_at)):
            raise DivergenceError(
                f"The loss or a gradient was not finite at step {step}, and the weights were left as before it. "
                "Look for NaN in the data, or lower the learning rate."
            )
