"""When a run saves, what goes into the manifest, and how long a run that must stop waits for its save."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..callbacks import Run
from ..callbacks.callback import Events
from ..checkpoint import CheckpointDirectory
from ..checkpoint.archives import DECLARATION, check_packable
from ..checkpoint.filenames import filename_pattern, format_filename, placeholders
from ..checkpoint.lease import Lease
from ..checkpoint.retention import Retention
from ..checkpoint.writer import Writer
from ..core.timeline.clock import Clock
from ..loggers.metrics_log import MetricsLog, finite_or_none
from ..parallel.memory import bytes_a_device
from ..storage import Location, locate
from ..storage.compression import unpacked_head
from ..storage.ownership import check_replaceable, in_the_way
from ..utils.errors import ConfigError, JComposerError, require
from .folder import RunFolder
from .plan import Plan

__all__ = ["GraceExpired", "Saver"]

_MOST_COPIED = 2**28  # bytes; a CPU's copy of a larger state would set the run's peak memory, so it waits instead
_COPY = ".copy"  # a folder among the checkpoints, which all processes can reach


class GraceExpired(Exception):
    """An upload outlasted `save_grace_period`."""


class Saver:
    def __init__(self, plan: Plan, run: Run, metrics_log: MetricsLog, events: Events, folder: RunFolder) -> None:
        self._plan, self._run, self._metrics_log, self._events, self._folder = plan, run, metrics_log, events, folder
        self._leases: Sequence[Lease] = ()
        self._must_stop: Callable[[], bool] = bool
        self._deadline: float | None = None
        self._is_new = False  # the writer also reports the checkpoint that a run goes on from
        own = plan.source.resumed and plan.source.resumed.manifest
        self._number = own.number if own else 0
        self._saved = (own.step, own.stopped, own.weights_only) if own else None
        self._kept_step = own.step if own and own.kept else None
        retention = Retention(plan.config.keep_last, plan.best)
        on_cpu = plan.step.layout.device.platform == "cpu"
        self._borrows = on_cpu and bytes_a_device(plan.step.abstract_state) > _MOST_COPIED
        self._scratch = folder.path / f".uploading-{folder.world.rank}"
        self._writer = Writer(
            folder.directory,
            retention,
            folder.world,
            self._scratch,
            self._check_leases,
            self._on_commit,
            own.step if own else None,
        )

    @property
    def committed(self) -> int | None:
        """The last step that is safe."""
        return self._writer.committed

    @property
    def has_failed(self) -> bool:
        """Whether `wait` would raise. It costs nothing."""
        return self._writer.failure is not None or any(lease.is_lost for lease in self._leases)

    def begin(self, leases: Sequence[Lease], must_stop: Callable[[], bool] = bool) -> None:
        """Before any save. `must_stop` says whether a signal has come."""
        self._leases, self._must_stop, self._deadline = leases, must_stop, None
        if leases:
            self._metrics_log.guard = leases[0].check_if_stalled
        directory, own, config = self._folder.directory, self._plan.source.resumed, self._plan.config
        if self._plan.save_interval or config.keep_best or config.keep_every:
            self._folder.world.first(directory.check_renaming)
        if self._folder.world.first(lambda: max(directory.steps(), default=None)) != self.committed:
            raise JComposerError(
                f"Another run has changed {directory.folder} since this Trainer was made. Make a new one."
            )
        if config.save_filename and self.committed is None:
            self._folder.world.first(self._check_archives)
        if own and own.manifest.step == self.committed:
            self._writer.tidy(own)

    def is_due(self, before: Clock, after: Clock, *, is_last: bool) -> bool:
        plan = self._plan
        if plan.keep_interval.fires(before, after):
            self._kept_step = after.batch
        periodic = plan.save_interval.fires(before, after) or (is_last and bool(plan.save_interval))
        return periodic or self._kept_step == after.batch or self._is_among_the_best()

    @property
    def place(self) -> Location:
        """Of the last checkpoint."""
        return self._folder.directory.folder / str(self.committed)

    def save(self, cursor: Any, *, stopped: bool, weights_only: bool | None = None) -> None:
        plan, run, metrics_log = self._plan, self._run, self._metrics_log
        if weights_only is None:
            weights_only = plan.manifest.weights_only and not self._must_stop()  # a run that is cut short must go on
        if self._saved == (run.step, stopped, weights_only):
            return
        self.wait()
        self._number += not self._saved or self._saved[0] != run.step
        every, pattern = plan.config.keep_every, plan.config.save_filename
        self._is_new = True
        self._write(
            self._writer,
            cursor=cursor,
            stopped=stopped,
            weights_only=weights_only,
            kept=self._kept_step == run.step or (type(every) is int and self._number % every == 0),
            archive=pattern and format_filename(pattern, self._folder.file_name, run.clock, self._folder.world.size),
        )
        self._saved = (run.step, stopped, weights_only)
        if self._borrows:
            self.wait()
        has_evaluated = all(f"loss/{runner.label}/total" in metrics_log.latest for runner in plan.eval_runners)
        if plan.best and has_evaluated and "loss/train/total" in metrics_log.latest:
            plan.best.among(metrics_log.latest)  # after the save, so that a misspelt key costs no training

    def save_copy(self, name: str, cursor: Any, *, weights_only: bool) -> Location:
        """One file, which is none of the run's own checkpoints. `name` may hold placeholders."""
        world, directory = self._folder.world, CheckpointDirectory(self._folder.directory.folder / _COPY)
        fields = placeholders(self._folder.file_name, self._run.clock, world.size)
        target = locate(name, "name", **{key: str(value) for key, value in fields.items()})
        check_packable(target.name)
        require(
            str(target) != self._plan.manifest.start["load_path"],
            "name",
            "is the same file as load_path. Choose another.",
        )
        world.first(lambda: check_replaceable(target, DECLARATION, unpacked_head))
        self.wait()
        writer = Writer(directory, Retention(None, None), world, self._scratch, self._check_leases, lambda step: None)
        self._write(writer, cursor=cursor, weights_only=weights_only)
        writer.wait()
        world.first(lambda: writer.move_out(target))
        return target

    def wait(self) -> None:
        """For the save in progress, whose failure it raises."""
        grace = self._plan.config.save_grace_period.value
        while not self._writer.wait(0.1):
            if self._deadline is None and self._must_stop() and not self._folder.directory.folder.local:
                self._deadline = time.monotonic() + grace
                self._metrics_log.note(f"Waiting up to {grace} seconds for the upload. {self.describe_committed()}")
            if self._deadline is not None and time.monotonic() > self._deadline:
                raise GraceExpired
        for lease in self._leases:
            if lease.is_lost:
                lease.check()

    def describe_committed(self) -> str:
        return (
            "No checkpoint has been saved." if self.committed is None else f"The last saved step is {self.committed}."
        )

    def _write(self, writer: Writer, **details: Any) -> None:
        run, metrics_log = self._run, self._metrics_log
        metrics_log.commit()
        scores = {key: pairs[-1][1] for key, pairs in metrics_log.history.items() if pairs[-1][0] == run.step}
        manifest = dataclasses.replace(
            self._plan.manifest,
            clock=run.clock._asdict(),
            callbacks=self._events.state_dicts(),
            metrics=finite_or_none(metrics_log.latest),
            scores=finite_or_none(scores),
            number=self._number,
            reads=dataclasses.asdict(self._plan.reads) if self._plan.reads else None,
            **details,
        )
        writer.save(
            run.state, self._plan.step.eval_variables(run.state), manifest, metrics_log.text, borrow=self._borrows
        )

    def _check_archives(self) -> None:
        folder = self._folder.directory.folder
        pattern = filename_pattern(self._plan.config.save_filename or "", self._folder.file_name)
        if taken := next(filter(pattern.fullmatch, folder.files()), None):
            raise ConfigError(str(in_the_way(folder / taken)), ("save_filename",))

    def _on_commit(self, step: int) -> None:
        self._folder.note_saved(step)
        if self._is_new:
            self._is_new = False
            self._metrics_log.loggers.send_checkpoint(lambda: self._folder.directory.open(step))

    def _check_leases(self) -> None:
        for lease in self._leases:
            lease.check()

    def _is_among_the_best(self) -> bool:
        best, step, since = self._plan.best, self._run.step, self._plan.manifest.start.get("scores_from", 0)
        scores = self._metrics_log.history.get(best.metric) if best else None
        return bool(
            best and scores and scores[-1][0] == step and step in best.choose({s: x for s, x in scores if s >= since})
        )
