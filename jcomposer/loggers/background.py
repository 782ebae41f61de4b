"""A bounded queue and a thread between the run and a logger."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from ..callbacks import EVENTS
from ..storage.faults import diagnose
from .courier import KINDS, MOST_SECONDS_BETWEEN_ATTEMPTS, Courier, Entry, History
from .logger import Logger, RunInfo

__all__ = ["THREAD", "BackgroundCourier", "works_in_background"]

THREAD = "jcomposer-logger"

_ATTEMPTS = 10  # for one entry, which may itself be what the server fails on
_BYTES_A_SECOND = 1e6


def works_in_background(logger: Logger) -> bool:
    if logger.background is not None:
        return logger.background
    return not any(map(logger.takes, (*EVENTS, "state_dict")))


class BackgroundCourier(Courier):
    """Queues the entries for a thread, which wakes seldom, since whenever it runs it holds up the training thread.

    Args:
        after: The logger's last courier, which may still be stuck in it.
    """

    def __init__(self, logger: Logger, after: Courier | None = None) -> None:
        super().__init__(logger)
        self._earlier = after._thread if isinstance(after, BackgroundCourier) else None
        self._thread: threading.Thread | None = None
        self._queue, self._lock, self._wake = deque[Entry](), threading.Lock(), threading.Event()
        self._waiting, self._unflushed = Counter[str](), Counter[str]()
        self._current: Entry | None = None
        self._attempts = 0
        self._due: float | None = None  # when the call at work counts as stalled
        self._end: Entry | None = None
        self._hurried_at = 0
        self._deadline = 0.0

    def begin(self, run: RunInfo, history: History) -> None:
        # A daemon, since a stalled call cannot be stopped.
        self._thread = threading.Thread(target=self._work, args=(run, history), name=THREAD, daemon=True)
        self._thread.start()

    def put(self, entry: Entry) -> None:
        method, queue = entry.method, self._queue
        with self._lock:
            if method == "log_metrics" and queue and queue[-1].method == method and queue[-1].args[1] == entry.args[1]:
                queue[-1] = Entry(method, (queue[-1].args[0] | entry.args[0], entry.args[1]), entry.stamp)
                return
            if self._waiting[method] >= KINDS[method][1]:
                del queue[next(index for index, old in enumerate(queue) if old.method == method)]
                self._waiting[method] -= 1
                self.dropped[method] += 1
                self.complain("It is slower than the run, so its oldest entries are dropped")
            queue.append(entry)
            self._waiting[method] += 1
            is_due = entry.stamp.clock.batch - self._hurried_at >= (self.logger.flush_batches or math.inf)
            if is_due or entry.files or self._waiting[method] == KINDS[method][1] // 2:
                self._hurried_at = entry.stamp.clock.batch
                self.hurry()

    def hurry(self) -> None:
        if not self._attempts:
            self._wake.set()

    def finish(self, end: Entry) -> None:
        with self._lock:
            # A run that was told to stop has no time for uploads.
            uploads = sum(map(_upload_seconds, [self._current, *self._queue])) if end.args != ("paused",) else 0
            self._end, self._deadline = end, time.monotonic() + self.logger.timeout + uploads
        self._wake.set()

    def wait(self) -> None:
        assert self._thread
        try:
            self._thread.join(min(max(self._deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
        finally:
            if self._thread.is_alive():
                self.complain(f"It had not finished {self.logger.timeout:g} seconds after the run")
            with self._lock:
                at_work = Counter([self._current.method] if self._current else [])
                self.dropped += self._waiting + self._unflushed + at_work
                self._queue.clear()
                self._waiting.clear()

    def check(self) -> str | None:
        if (due := self._due) and time.monotonic() > due:
            self.complain(f"It has not answered for {self.logger.timeout:g} seconds")
        return self.fault

    def _work(self, run: RunInfo, history: History) -> None:
        if self._earlier:
            self._due = time.monotonic() + self.logger.timeout
            self._earlier.join()
        missed: list[Entry] = []
        while True:
            is_last = self._end is not None
            if self._call(lambda: self._begin(run, history, missed.append)) is None:
                break
            if is_last:
                return
            self._pause()
        with self._lock:
            self._queue.extendleft(reversed(missed))
            self._waiting["log_metrics"] += len(missed)
        while not self._end:
            self._round()
            self._pause()
        self._round()
        end = self._current = self._end
        assert end
        self.dropped[end.method] += bool(self._call(lambda: self._deliver(end)))
        self._current = None

    def _pause(self) -> None:
        backoff = min(2 ** min(self._attempts, 10) / 2, MOST_SECONDS_BETWEEN_ATTEMPTS)
        self._wake.wait(backoff if self._attempts else self.logger.flush_seconds)
        self._wake.clear()

    def _round(self) -> None:
        """Stops at a fault that may pass, and takes up there the next time. The last round gives each call one try."""
        is_last = self._end is not None
        if self._unflushed and not self._flush() and not is_last:  # or the logger's own buffer would grow unbounded
            return
        for _ in range(len(self._queue)):
            if not (entry := self._take()):
                break
            if entry.files and self._unflushed:
                self._flush()  # so that no value waits for an upload
            error = self._call(lambda: self._deliver(entry), _upload_seconds(entry))
            again = bool(error and diagnose(error).transient and not is_last and self._attempts < _ATTEMPTS)
            with self._lock:
                self._current = None
                if again:
                    self._queue.appendleft(entry)
                    self._waiting[entry.method] += 1
                    return
                if error:
                    self.dropped[entry.method] += 1
                elif self.logger.takes("flush") and not entry.files:
                    self._unflushed[entry.method] += 1
            self._attempts = 0
        self._flush()

    def _take(self) -> Entry | None:
        with self._lock:
            self._current = self._queue.popleft() if self._queue else None
            if self._current:
                self._waiting[self._current.method] -= 1
            return self._current

    def _flush(self) -> bool:
        error = self._call(self.logger.flush)
        if error and diagnose(error).transient:
            return False
        with self._lock:
            self.dropped.update(self._unflushed if error else {})
            self._unflushed.clear()
        self._attempts = 0
        return True

    def _call(self, action: Callable[[], object], extra_seconds: float = 0) -> BaseException | None:
        self._due = time.monotonic() + self.logger.timeout + extra_seconds
        try:
            action()
        except BaseException as error:  # some clients exit
            self._attempts += 1
            self._failed(error)
            return error.with_traceback(None)
        finally:
            self._due = None
        return None


def _upload_seconds(entry: Entry | None) -> float:
    return entry.files.size / _BYTES_A_SECOND if entry and entry.files else 0
