"""A copy of the run folder that outlives the machine."""

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import jax

from ..core.paths import as_file_name
from ..storage import Location, locate
from ..storage.ownership import Ledger, in_the_way
from ..utils.errors import ConfigError, JComposerError, at, require, warn
from ..utils.run_files import CHECKPOINTS, CONFIG, CONFIG_HEADER, ENVIRONMENT, LOG, METRICS
from ..utils.time import Time
from .callback import Callback
from .run import Run

__all__ = ["RunDirectoryUploader"]


class RunDirectoryUploader(Callback):
    """Mirrors the run folder in the background, but for `checkpoints/` and hidden files. It deletes nothing,
    and replaces only its own copies.

    Args:
        destination: A folder or a URL, which may hold `{run_name}`.
        interval: The wall-clock time between uploads.
        timeout: How long the end of the run waits for the last upload.
    """

    steers = False

    def __init__(
        self, destination: str | os.PathLike[str], interval: Time | str = "5m", timeout: Time | str = "5m"
    ) -> None:
        self._interval, self._timeout = _seconds(interval, "interval"), _seconds(timeout, "timeout")
        self._destination = destination
        locate(destination, "destination", run_name="run")  # so that a mistake shows with the config's others
        self._mirror: _Mirror | None = None
        self._worker: threading.Thread | None = None
        self._closing = threading.Event()
        self._warned = False

    def init(self, run: Run) -> None:
        if jax.process_index() != 0:
            return
        with at("callbacks", "run_directory_uploader"):
            target = locate(self._destination, "destination", run_name=as_file_name(run.name))
            inside = target.local and target.local.resolve().is_relative_to(run.folder.resolve())
            require(not inside, "destination", f"{target} lies in the run folder. Choose another.")
            try:
                self._mirror = _Mirror(run.folder, target, run.name)
                self._mirror.claim([CONFIG, METRICS, ENVIRONMENT, LOG, *self._mirror.names()])
            except JComposerError as error:
                raise ConfigError(str(error), ("destination",)) from None

    def fit_start(self, run: Run) -> None:
        if self._mirror:
            self._closing = threading.Event()
            arguments = (self._mirror, self._closing)
            self._worker = threading.Thread(target=self._work, args=arguments, name="jcomposer-mirror", daemon=True)
            self._worker.start()

    def batch_end(self, run: Run) -> None:
        # Warned of here, since the worker would die of a warning that is set to raise.
        if self._mirror and (failure := self._mirror.failure) and not self._warned:
            self._warned = True
            warn(f"The copy of the run folder is out of date, but training continues. {failure}")

    def close(self, run: Run) -> None:
        if not self._mirror:
            return
        if not self._worker:  # another callback failed in `fit_start`
            self.fit_start(run)
        assert self._worker
        worker, self._worker = self._worker, None
        self._closing.set()
        worker.join(self._timeout)
        # Not an error, which would cost the caller its result, or hide the error that ended the run.
        late = f"The upload took over {self._timeout:g} seconds. Raise the uploader's timeout."
        if failure := late if worker.is_alive() else self._mirror.failure:
            warn(f"{self._mirror.target} is not a full copy of {run.folder}. {failure}")

    def _work(self, mirror: "_Mirror", closing: threading.Event) -> None:
        while not closing.wait(self._interval):
            mirror.update()
        mirror.update()


class _Mirror:
    def __init__(self, folder: Path, target: Location, run_name: str) -> None:
        self.folder, self.target, self._run_name = folder, target, run_name
        self.failure: str | None = None  # of the latest update
        self._sent: dict[str, tuple[int, int, int]] = {}
        self._claimed: set[str] = set()
        self._lock = threading.Lock()  # an update that outlasted one `fit` must not overwrite the next one's

    def claim(self, names: Collection[str]) -> None:
        """Enters them in the ledger before they are sent. Refuses one that is there, and not this run's."""
        if new := set(names) - self._claimed:
            ledger = Ledger(self.target)
            owners = ledger.read() or dict.fromkeys(new if self._has_own_config() else (), self._run_name)
            for name in sorted(new):
                if owners.get(name) != self._run_name and (self.target / name).exists():
                    raise in_the_way(self.target / name)
            ledger.add(dict.fromkeys(sorted(new), self._run_name))
            self._claimed |= new

    def update(self) -> None:
        with self._lock:
            failures, names = [], list(self.names())
            with suppress(JComposerError):  # one write for all; a fault shows below, file by file
                self.claim(names)
            for name in names:
                try:
                    self._send(name)
                except FileNotFoundError:
                    continue  # deleted meanwhile
                except (OSError, JComposerError) as error:
                    failures.append(str(error))
                    if len(failures) == 3:  # one file may be to blame for one, but by now it is the store
                        break
            self.failure = failures[0] if failures else None

    def names(self) -> Iterator[str]:
        for parent, folders, names in os.walk(self.folder):
            skipped = {CHECKPOINTS} if Path(parent) == self.folder else set()
            folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in skipped)
            files = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
            yield from (file.relative_to(self.folder).as_posix() for file in files)

    def _has_own_config(self) -> bool:
        """A mirror may have been copied without its hidden ledger."""
        text = (self.target / CONFIG).read().decode(errors="replace") if (self.target / CONFIG).exists() else ""
        return text.startswith(CONFIG_HEADER) and bool(
            re.search(rf"(?m)^run_name: (['\"]?){re.escape(self._run_name)}\1$", text)
        )

    def _send(self, name: str) -> None:
        status = (file := self.folder / name).stat()  # before the copy, so that a write during it counts as a change
        version = (status.st_ino, status.st_size, status.st_mtime_ns)
        if self._sent.get(name) == version or not file.is_file():
            return
        self.claim([name])
        with tempfile.TemporaryDirectory() as folder:
            still = shutil.copyfile(file, Path(folder, file.name))  # logs grow while they are sent
            (self.target / name).upload(still)
        self._sent[name] = version


def _seconds(time: Time | str, key: str) -> float:
    with at(key):
        time = Time.parse(time)
    require(time.unit == "sec" and time.value > 0, key, f"must be a wall-clock time, such as 30s or 5m, not {time}.")
    return min(time.value, threading.TIMEOUT_MAX)
