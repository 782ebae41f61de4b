"""Runs one host's processes, and sees that they end together."""

import ctypes
import math
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ..utils.errors import JComposerError, printable

__all__ = ["Rank", "say", "supervise"]

_SAVED_AND_STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_PR_SET_PDEATHSIG = 1
_TAIL_LINES, _TAIL_BYTES = 40, 1 << 14


@dataclass(frozen=True)
class Rank:
    """A process to start. Without a `stdout` it keeps the terminal; without a `stderr` the two go together."""

    number: int
    variables: Mapping[str, str]
    stdout: Path | None = None
    stderr: Path | None = None


def supervise(command: Sequence[str], ranks: Sequence[Rank], grace: float) -> int:
    """Runs `command` once for each rank. The status is the first failure's, else 128 + a signal, else 0."""
    events: _Events = queue.SimpleQueue()
    processes: list[_Process] = []
    status = None
    with _signals_into(events):
        try:
            for rank in ranks:
                processes.append(_Process(command, rank))
            # Threads come after the last fork. One for each process tells who ended first, which polling cannot.
            for process in processes:
                threading.Thread(target=process.watch, args=(events,), daemon=True).start()
            status, failed = _wait(processes, events, grace)
        finally:
            if status != 0:
                for process in processes:
                    process.signal_group(signal.SIGKILL)
            for process in processes:
                process.popen.wait()
    if failed:
        say(failed.report())  # last, so that the errors it caused in the others do not bury it
    return status


def say(message: str) -> None:
    with suppress(OSError):  # A closed terminal must not keep the ranks from saving.
        print(printable(message), file=sys.stderr, flush=True)


class _Process:
    def __init__(self, command: Sequence[str], rank: Rank) -> None:
        self.rank = rank
        with ExitStack() as stack:
            logs = {path: stack.enter_context(_open_log(path)) for path in (rank.stdout, rank.stderr) if path}
            self._log_starts = {path: log.tell() for path, log in logs.items() if path.is_file()}
            stdout = logs[rank.stdout] if rank.stdout else None
            try:
                self.popen = subprocess.Popen(
                    command,
                    env={**os.environ, **rank.variables},
                    stdin=subprocess.DEVNULL if stdout else None,
                    stdout=stdout,
                    stderr=logs[rank.stderr] if rank.stderr else stdout,
                    start_new_session=True,  # so that Ctrl-C reaches it only through the launcher
                    preexec_fn=_dying_with_this_process(),
                )
            except OSError as error:
                raise JComposerError(f"Cannot run {shlex.quote(command[0])}: {error.strerror}.") from error
        self._has_group = True

    def watch(self, events: "_Events") -> None:
        self.popen.wait()
        self.signal_group(0)
        events.put(self)

    def signal_group(self, number: int) -> None:
        """Signals the process and its children. An empty group is forgotten, since its id may be used again."""
        if self._has_group:
            try:
                os.killpg(self.popen.pid, number)
            except (ProcessLookupError, PermissionError):
                self._has_group = False

    def report(self) -> str:
        code = self.popen.returncode
        how = f"exited with status {code}" if code > 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
        lines = [f"Rank {self.rank.number} {how}."]
        if code == -signal.SIGKILL:
            lines[0] += " The host may have run out of memory."
        for path, start in self._log_starts.items():
            if tail := _tail(path, start):
                lines += [f"The end of {path}:", *(f"  {line}" for line in tail)]
        return "\n".join(lines)


_Events = queue.SimpleQueue[_Process | signal.Signals]


def _wait(processes: Sequence[_Process], events: _Events, grace: float) -> tuple[int, _Process | None]:
    """The status and the first to fail, once all have ended or the rest are to be killed."""
    running = list(processes)
    status, failed, received = 0, None, None  # any other status means that the ranks know they are to stop
    deadline = math.inf
    while running:
        try:
            event = events.get(timeout=min(max(deadline - time.monotonic(), 0), 1))
        except queue.Empty:
            if time.monotonic() < deadline:
                continue
            numbers = ", ".join(str(process.rank.number) for process in running)
            say(f"Killing rank {numbers}: still running after {grace:g} s (--grace).")
            break
        if isinstance(event, signal.Signals):
            if received or failed:
                if event == signal.SIGHUP:  # A closing terminal often sends two.
                    continue
                break
            received = signal.SIGTERM if event == signal.SIGHUP else event
            if not status:
                for process in running:
                    process.popen.send_signal(received)  # not its data workers, which it needs until it has saved
            status, deadline = 128 + event, math.inf
            say("Waiting for the ranks to save and stop. A second signal kills them.")
            continue
        running.remove(event)
        code = event.popen.returncode
        if code == 0 or failed or (received and code in (*_SAVED_AND_STOPPED, -received)):
            continue
        if code in _SAVED_AND_STOPPED:
            status = status or code
        else:
            if not status:  # A second signal would make a rank stop without saving.
                for process in processes:
                    process.signal_group(signal.SIGTERM)
            status, failed = code if code > 0 else 128 - code, event
            if running:
                say(f"Rank {event.rank.number} failed. Stopping the others.")
        deadline = min(deadline, time.monotonic() + grace)
    return status, failed


@contextmanager
def _signals_into(events: _Events) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    with ExitStack() as stack:
        for number in numbers:
            previous = signal.signal(number, lambda caught, _: events.put(signal.Signals(caught)))
            stack.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)
        yield


def _dying_with_this_process() -> Callable[[], None] | None:
    """What a child runs so that it does not outlive a launcher that is killed outright."""
    if sys.platform != "linux":
        return None
    prctl, launcher = ctypes.CDLL(None).prctl, os.getpid()

    def arrange() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != launcher:  # It died before that.
            os._exit(1)

    return arrange


def _open_log(path: Path) -> BinaryIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab")
    except OSError as error:
        raise JComposerError(
            f"Cannot write {path}: {error.strerror}. Choose another place with --log-dir, --stdout or --stderr."
        ) from error


def _tail(path: Path, start: int) -> list[str]:
    """The last lines of what was added to the file after `start`."""
    try:
        with path.open("rb") as log:
            log.seek(max(start, path.stat().st_size - _TAIL_BYTES))
            return log.read(_TAIL_BYTES).decode(errors="replace").splitlines()[-_TAIL_LINES:]
    except OSError:
        return []
