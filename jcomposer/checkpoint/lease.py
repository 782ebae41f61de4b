"""One live run to a folder. The holder rewrites a file every few seconds, and one that has stopped is taken over.

No lock of the file system is used: a store has none, and over NFS they outlive a lost host. Nor are clocks compared.
"""

import contextlib
import json
import os
import secrets
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

from ..storage import Location, StorageError
from ..storage.threads import within
from ..utils.errors import JComposerError, RunError, printable

__all__ = ["Lease"]

SECONDS_BETWEEN_BEATS = 5.0
SECONDS_UNTIL_STALE = 30.0

SECONDS_TO_RELEASE = 5.0
_OWNER = ".owner.json"
_held: set[str] = set()  # the tokens of this process's leases


class Lease:
    """A context manager. A holder that stalled and was taken over learns so from `check`, before it writes again."""

    def __init__(self, folder: Location) -> None:
        self.is_lost = False
        self._folder, self._file = folder, folder / _OWNER
        self._token = secrets.token_hex(8)
        self._released, self._writing = threading.Event(), threading.Lock()

    def __enter__(self) -> "Lease":
        local = self._folder.local
        self._created = [path for path in (local, *local.parents) if not os.path.lexists(path)] if local else []
        try:
            self._file.write(self._claim(), exclusive=True)
        except FileExistsError:
            self._wait_out_owner()
            self._file.write(self._claim())
            time.sleep(SECONDS_BETWEEN_BEATS / 50)  # of two that take over at once, the later writer stays
            self.check()
        _held.add(self._token)
        self._beaten = time.time()
        threading.Thread(target=self._beat, name="lease", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        _held.discard(self._token)
        with contextlib.suppress(TimeoutError):  # a store that has stalled must not hold up the exit
            within(SECONDS_TO_RELEASE, self._release)

    def check_if_stalled(self) -> None:
        """`check`, if this process has been silent for long enough to be taken over. Otherwise it costs nothing."""
        if self.is_lost or (time.time() - self._beaten > SECONDS_UNTIL_STALE and not self._released.is_set()):
            self.check()

    def _release(self) -> None:
        with self._writing, contextlib.suppress(JComposerError, OSError):
            self.check()
            self._file.delete()
            for folder in self._created:  # a run that was refused leaves nothing
                folder.rmdir()

    def check(self) -> None:
        if self.is_lost or self._owner().get("token", self._token) != self._token:
            self.is_lost = True
            raise RunError(f"Another run has taken over {self._folder}, so this one stops.")

    def _wait_out_owner(self) -> None:
        owner = self._owner()
        if owner.get("machine") == _machine():
            is_live = owner["token"] in _held if owner["pid"] == os.getpid() else _birth(owner["pid"]) == owner["born"]
        else:
            is_live = bool(owner) and self._is_beating(owner)
        if is_live:
            raise JComposerError(
                f"{self._folder} is in use by a live run (process {owner.get('pid')} on {owner.get('host')}). "
                "Stop that, or choose another run_name."
            )

    def _is_beating(self, owner: dict[str, Any]) -> bool:
        holder = f"{self._folder} was held by {owner.get('host')}."
        print(
            printable(f"{holder} Waiting up to {SECONDS_UNTIL_STALE:g} seconds to see whether it is still running."),
            file=sys.stderr,
        )
        deadline = time.monotonic() + SECONDS_UNTIL_STALE
        while (now := self._owner()) == owner and time.monotonic() < deadline:
            time.sleep(SECONDS_BETWEEN_BEATS / 5)
        return bool(now) and now != owner

    def _beat(self) -> None:
        while not self._released.wait(SECONDS_BETWEEN_BEATS) and not self.is_lost:
            with self._writing, contextlib.suppress(StorageError, RunError):  # a save reports a lasting fault
                self.check()
                if not self._released.is_set():
                    self._file.write(self._claim())
                    self._beaten = time.time()

    def _claim(self) -> bytes:
        process = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid(), "born": _birth(os.getpid())}
        return json.dumps({"token": self._token, "time": time.time(), **process}).encode()

    def _owner(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._file.read()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}


def _machine() -> str:
    """The same only where process ids mean the same. Without /proc, that is only sure within this process."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return f"{socket.gethostname()} {os.getpid()}"


def _birth(pid: int) -> str | None:
    """When a live process started, which tells it from a later one of the same id."""
    try:
        state, *fields = Path(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state in "ZX" else fields[18]
