"""Hands what a run logs to each of its loggers, and tells the user of their faults."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from ..checkpoint import Checkpoint
from ..core.timeline.clock import Clock
from ..utils.errors import JComposerError, printable, warn
from .background import BackgroundCourier, works_in_background
from .copies import Copy
from .courier import Courier, Entry, History
from .logger import Logger, Outcome, RunInfo, Stamp
from .media import safe_name

__all__ = ["Dispatcher"]

_SCRATCH = ".logging"

Describe = Callable[[Callable[[str], None]], RunInfo]  # takes the logger's own `complain`


class Dispatcher:
    """Loggers are at work only within `working`. What is logged outside waits for the next."""

    def __init__(self, loggers: Sequence[Logger], folder: Path, clock: Callable[[], Clock]) -> None:
        self._folder, self._clock = folder, clock
        self._couriers = [BackgroundCourier(each) if works_in_background(each) else Courier(each) for each in loggers]
        self._warned: set[Courier] = set()
        self._held: list[Entry] = []
        self._begin: Callable[[], None] | None = None
        self._has_begun = False

    def send(self, method: str, *args: Any, files: Copy | None = None) -> None:
        if not self._couriers:
            return
        entry = Entry(method, args, Stamp(time.time(), self._clock()), files)
        if not self._has_begun and not self._begin:
            self._held.append(entry)
            return
        self.begin()
        self._put(entry)
        self._warn()

    def send_file(self, path: Path, name: str | None, step: int) -> None:
        if not path.is_file():
            raise JComposerError(printable(f"Cannot log {path}, which is not a file."))
        name = "/".join(map(safe_name, PurePosixPath((name or path.name).lstrip("/")).parts)) or safe_name(path.name)
        if self._takers("log_file"):
            try:
                copy = Copy.of_file(path, PurePosixPath(name).name)
            except OSError as error:
                self._could_not_copy("log_file", error)
            else:
                self.send("log_file", copy.path, name, step, files=copy)

    def send_checkpoint(self, checkpoint: Callable[[], Checkpoint]) -> None:
        """Called by the thread that saves, before it deletes any."""
        if self._takers("log_checkpoint"):
            try:
                saved = checkpoint()
                copy = Copy.of_checkpoint(saved, self._folder / _SCRATCH)
            except (OSError, JComposerError) as error:
                self._could_not_copy("log_checkpoint", error)
            else:
                stamp = Stamp(time.time(), Clock(**saved.manifest.clock))
                self._put(Entry("log_checkpoint", (copy.path, saved.manifest.step), stamp, copy))
        for courier in self._couriers:
            if isinstance(courier, BackgroundCourier):
                courier.hurry()  # a resumed run will not log these steps again

    @contextlib.contextmanager
    def working(
        self, describe: Describe, history: History, outcome: Callable[[], Outcome], note: Callable[[str], None]
    ) -> Iterator[None]:
        """The loggers begin with the first entry, so a run with nothing to say contacts no tracker."""
        if self._begin or self._has_begun:  # a callback has called the Trainer
            yield
            return
        past = {key: list(series) for key, series in history.items()} if self._couriers else {}

        def begin() -> None:
            for courier in self._couriers:
                object.__setattr__(courier.logger, "stamp", Stamp(time.time(), self._clock()))
                courier.begin(describe(courier.complain), past)

        self._begin = begin
        try:
            yield
        except BaseException as error:
            self._end("failed" if isinstance(error, Exception) else "paused", note)
            raise
        else:
            self._end(outcome(), note)

    def begin(self) -> None:
        if begin := self._begin:
            self._begin, self._has_begun = None, True
            begin()
            while self._held:
                self._put(self._held.pop(0))

    def clear_scratch(self) -> None:
        """What a killed run was uploading."""
        shutil.rmtree(self._folder / _SCRATCH, ignore_errors=True)

    def _end(self, outcome: Outcome, note: Callable[[str], None]) -> None:
        self._begin = None
        if not self._has_begun:
            return
        at_once = [courier for courier in self._couriers if not isinstance(courier, BackgroundCourier)]
        behind = [courier for courier in self._couriers if courier not in at_once]
        try:
            for courier in [*at_once, *behind]:  # those may still hand a file to these
                courier.finish(Entry("end", (outcome,), Stamp(time.time(), self._clock())))
            for courier in behind:
                courier.wait()
            self._warn(running=False)
        finally:
            for courier in self._couriers:
                if losses := courier.losses():
                    note(f"{type(courier.logger).__name__} did not get {losses}.")
            self._has_begun = False
            self._warned.clear()
            self._couriers = [
                BackgroundCourier(each.logger, each) if each in behind else Courier(each.logger)
                for each in self._couriers
            ]
            with contextlib.suppress(OSError):
                (self._folder / _SCRATCH).rmdir()

    def _takers(self, method: str) -> list[Courier]:
        return [courier for courier in self._couriers if courier.logger.takes(method)]

    def _put(self, entry: Entry) -> None:
        for courier in self._takers(entry.method):
            courier.put(entry)

    def _could_not_copy(self, method: str, error: Exception) -> None:
        for courier in self._takers(method):
            courier.dropped[method] += 1
            courier.complain(f"A copy to upload could not be made: {error}")

    def _warn(self, *, running: bool = True) -> None:
        """On the training thread, since a logger's would die of a warning that is set to raise."""
        for courier in self._couriers:
            if courier not in self._warned and (fault := courier.check()):
                self._warned.add(courier)
                name, then = type(courier.logger).__name__, ", but training continues" if running else ""
                warn(printable(f"{name} has a problem{then}. {fault.rstrip('.:')}."))
