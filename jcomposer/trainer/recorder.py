"""Joins a run to its log of metrics and its loggers."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ..callbacks import Run
from ..core.timeline.clock import Clock
from ..loggers import Logger, RunInfo
from ..loggers.dispatcher import Dispatcher
from ..loggers.environment import hyperparameters
from ..loggers.metrics_log import MetricsLog
from ..storage import StorageError
from ..storage.urls import local
from ..utils.run_files import AT_WORK, ENVIRONMENT, MISTAKES
from .folder import RunFolder
from .mistakes import MistakesLog
from .plan import Plan
from .showing import Viewer

__all__ = ["Recorder"]


class Recorder:
    def __init__(self, folder: RunFolder, loggers: Sequence[Logger]) -> None:
        self._folder, self._is_first = folder, folder.world.rank == 0
        self.loggers = [logger for logger in loggers if self._is_first or logger.every_process]
        self._dispatcher = Dispatcher(self.loggers, folder.path, self._clock)
        self.metrics_log = MetricsLog(folder.path if self._is_first else None, self._dispatcher, self._clock)

    def new_run(self, plan: Plan, spent: Mapping[str, float]) -> Run:
        metrics_log = self.metrics_log
        self._run = run = Run(
            self._folder.name,
            self._folder.path,
            plan.step,
            plan.last_step,
            metrics_log.latest,
            log=lambda metrics: metrics_log.log(metrics, run.step),
            log_table=lambda name, columns, rows: metrics_log.log_table(name, columns, rows, run.step),
            log_images=lambda name, images, masks=None: metrics_log.log_images(name, images, run.step, masks),
            log_file=lambda path, name=None: self._dispatcher.send_file(Path(path), name, run.step),
            note=metrics_log.note,
            config=plan.manifest.config,
            world=self._folder.world,
            spent=spent,
            sample=plan.loader.sample,
            keys=plan.keys,
            tokenizer=plan.manifest.tokenizer,
            conventions=plan.manifest.conventions,
        )
        return run

    def identified(self, plan: Plan, *, resuming: bool) -> Plan:
        """Trackers know a run by the id in its checkpoints. One that was killed before the first left it in a file."""

        def left_behind() -> str | None:
            with contextlib.suppress(OSError, ValueError):
                text = (self._folder.path / AT_WORK).read_text()
                return text if resuming and re.fullmatch(r"[0-9a-f]+", text) else None
            return None

        if plan.source.resumed or not (earlier := self._folder.world.first(left_behind)):
            return plan
        manifest = dataclasses.replace(plan.manifest, start=plan.manifest.start | {"id": earlier})
        return dataclasses.replace(plan, manifest=manifest)

    def new_mistakes_log(self, plan: Plan) -> MistakesLog | None:
        def write(text: str) -> None:
            self.metrics_log.guard()
            self._write(MISTAKES, text)

        return MistakesLog(Viewer.of(plan.step.job, plan.manifest), write) if self._is_first else None

    @contextlib.contextmanager
    def recording(self, plan: Plan, is_over: Callable[[], bool], *, training: bool = False) -> Iterator[None]:
        """The loggers begin at once for training, and otherwise only if something is logged."""
        run, metrics_log, run_id = self._run, self.metrics_log, plan.manifest.start["id"]

        def describe(complain: Callable[[str], None]) -> RunInfo:
            where = (run.name, run.folder, run.step, run.last_step, dict(run.metrics), self._folder.world.rank)
            return RunInfo(run_id, *where, metrics_log.note, complain)

        with self._dispatcher.working(
            describe, metrics_log.history, lambda: "finished" if is_over() else "paused", metrics_log.note
        ):
            if not training:
                yield
                return
            settings = hyperparameters(plan.manifest.config, plan.config.methods, plan.step.layout.mesh)
            if self._is_first:
                self._dispatcher.clear_scratch()
                self._write(ENVIRONMENT, json.dumps(settings, indent=1) + "\n")
                self._write(AT_WORK, run_id)
            try:
                self._dispatcher.send("log_hyperparameters", settings)
                yield
            finally:
                if self._is_first:
                    with contextlib.suppress(OSError):
                        (run.folder / AT_WORK).unlink()

    def _write(self, name: str, text: str) -> None:
        try:
            local(self._folder.path / name).write(text.encode())
        except StorageError as error:
            self.metrics_log.note(str(error))

    def _clock(self) -> Clock:
        return self._run.clock
