"""A run in a process of its own, and what it leaves in its folder."""

import contextlib
import dataclasses
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import cloudpickle

from ..checkpoint import Best
from ..config import Config
from ..storage.disk import replacing
from ..utils.errors import JComposerError, RunError, first_line

__all__ = ["OUTCOME", "Abandoned", "Launch", "Outcome"]

OUTCOME = "outcome.json"

_STOPS = (signal.SIGINT, signal.SIGTERM)
_POLL_SECONDS = 0.05


class Abandoned(Exception):
    """A callback raises it, with the reason, to end a trial that is not worth finishing."""


@dataclass(frozen=True)
class Outcome:
    """What a trial found. One that has a `fault` has no metrics.

    Attributes:
        seconds: Without starting Python and saving, which `process` includes.
        steps: The seconds that grow with its length.
    """

    seconds: float
    compiling: float
    metrics: dict[str, float | None]
    devices: str
    inputs: str = ""  # from `digest_of_inputs`
    process: float = 0
    steps: float = 0
    fault: str = ""

    @classmethod
    def read(cls, folder: Path) -> "Outcome | None":
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            return cls(**json.loads((folder / OUTCOME).read_bytes()))
        return None

    def write(self, folder: Path) -> None:
        with replacing(folder / OUTCOME) as file:
            file.write(json.dumps(dataclasses.asdict(self)).encode())


@dataclass(frozen=True)
class Launch:
    """What the process is to do. It goes through a pipe, since it may hold credentials.

    Attributes:
        resumable: Whether a signal makes it save, and ends this process too.
        cache: For compiled programs. Without one it pays for all its compiles.
        best: Picks the evaluation that counts, in place of the last.
    """

    config: Config
    folder: Path
    inputs: str = ""
    restart: bool = True
    resumable: bool = False
    cache: Path | None = None
    best: Best | None = None
    began: float = dataclasses.field(default_factory=time.time)

    def run(self, gpus: Sequence[str] = (), is_overdue: Callable[[], bool] = bool) -> Outcome:
        """Raises `TimeoutError` once it `is_overdue`. Without `gpus` it sees all."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            log = (self.folder / "output.txt").open("w+", errors="replace")
        except OSError as error:
            raise JComposerError(f"Cannot write to {self.folder}: {error.strerror}. Choose another --out.") from None
        with log:
            status = self._wait(log, gpus, is_overdue)
            log.seek(0)
            said = log.read()
        if self.resumable and (status - 128 in _STOPS or -status in _STOPS):
            print(": stopped. To resume, run the same command again, without --restart.", end="", file=sys.stderr)
            raise SystemExit(status if status > 0 else 128 - status)
        if status == 2:
            raise JComposerError(f"{self.config.run_name}: {said.rpartition('Error: ')[2].strip()}")
        if status or not (outcome := Outcome.read(self.folder)):
            raise RunError(f"{self.config.run_name} failed. The end of {log.name}:\n{said[-1500:]}")
        return outcome

    def _wait(self, log: IO[str], gpus: Sequence[str], is_overdue: Callable[[], bool]) -> int:
        try:
            message = pickle.dumps(sys.path) + cloudpickle.dumps(self)
        except (pickle.PicklingError, TypeError) as error:
            problem = f"The job cannot be sent to a trial's process: {first_line(error)}."
            raise JComposerError(f"{problem} Name a factory for that object, as package.module:factory.") from None
        command = [sys.executable, "-m", "jcomposer.compare.worker"]
        env = os.environ | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env, start_new_session=True
        )
        with process, _passing_on(_STOPS if self.resumable else (), process.pid):
            assert process.stdin
            process.stdin.write(message)
            process.stdin.flush()  # and left open: the worker stops when it closes
            while process.poll() is None:
                if is_overdue():
                    process.kill()
                    raise TimeoutError
                time.sleep(_POLL_SECONDS)
        return process.returncode


@contextlib.contextmanager
def _passing_on(signals: Sequence[signal.Signals], pid: int) -> Iterator[None]:
    previous = {number: signal.signal(number, lambda number, frame: os.kill(pid, number)) for number in signals}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
