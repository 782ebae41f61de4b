"""A text file for each process, with what it logs and prints."""

import contextlib
import functools
import json
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import jax

from ..callbacks import Run
from ..storage.credentials import scrub
from ..storage.urls import is_url
from ..utils.errors import at, one_line, require
from ..utils.validation import expand_path
from .logger import Logger, Outcome, RunInfo
from .media import as_records, safe_name
from .terminal import Stream, shown, tapped

__all__ = ["FileLogger"]

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_LINE = 2**16


class FileLogger(Logger):
    """Writes on the training thread, so that values and printed lines keep their order.

    Args:
        filename: A path, with `{run_dir}`, `{run_name}` and `{rank}`.
        remote_file_name: The name under which trackers get the file at the end. By default they do not.
        buffer_size: As for `open`. With 1, each line is written at once.
        flush_interval: With a larger buffer, the most batches between two writes.
        overwrite: Whether a run that starts at step 0 empties the file. A resumed run always appends.
    """

    every_process = True

    def __init__(
        self,
        filename: str | Path = "{run_dir}/logs/rank{rank}.txt",
        remote_file_name: str | None = None,
        capture_stdout: bool = True,
        capture_stderr: bool = True,
        buffer_size: int = 1,
        flush_interval: int = 100,
        overwrite: bool = False,
    ) -> None:
        expand_path(filename, "filename", run_dir="run", run_name="run", rank="0")
        problem = "must be a file name. To upload the file to a URL, add the callback run_directory_uploader."
        require(not is_url(remote_file_name), "remote_file_name", problem)
        require(buffer_size, "buffer_size", "must be 1 or more, or -1 for the system's choice.")
        require(flush_interval >= 1, "flush_interval", "must be 1 or more.")
        self._filename, self._remote_name, self._overwrite = str(filename), remote_file_name, overwrite
        self._buffer_size, self._flush_interval = buffer_size, flush_interval
        self._captured: dict[Stream, bool] = {"stdout": capture_stdout, "stderr": capture_stderr}
        self._file: TextIO | None = None
        self._unfinished: dict[Stream, str] = {}
        self._lock, self._taps = threading.RLock(), contextlib.ExitStack()

    def init(self, run: Run) -> None:
        names = {"run_name": safe_name(run.name), "rank": str(jax.process_index())}
        with at("loggers", "file"):
            is_own = jax.process_count() == 1 or "{rank}" in self._filename
            require(is_own, "filename", "needs {rank}, since each process writes a file.")
            self._path = expand_path(self._filename, "filename", run_dir=str(run.folder), **names)
        remote_name = self._remote_name and re.sub(r"\{(run_name|rank)\}", lambda m: names[m[1]], self._remote_name)
        self._upload = remote_name and functools.partial(run.log_file, self._path, remote_name)

    def begin(self, run: RunInfo) -> None:
        self._complain = run.complain
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if self._overwrite and run.step == 0:
            self._path.write_bytes(b"")
        self._file = self._path.open("a", self._buffer_size, encoding="utf-8")
        for stream in (stream for stream, is_wanted in self._captured.items() if is_wanted):
            self._taps.enter_context(tapped(stream, functools.partial(self._hear, stream)))

    def batch_end(self, run: Run) -> None:
        if run.step % self._flush_interval == 0:
            self.flush()

    def log_hyperparameters(self, hyperparameters: Mapping[str, Any]) -> None:
        self._write(*(f"[hyperparameter]: {key}: {json.dumps(value)}" for key, value in hyperparameters.items()))

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        self._write(*(f"[metric][batch={step}]: {key}: {shown(value)}" for key, value in metrics.items()))

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], step: int) -> None:
        self._write(f"[table][batch={step}]: {name}: {json.dumps(as_records(columns, rows), ensure_ascii=False)}")

    def flush(self) -> None:
        try:
            with self._lock:
                if self._file:
                    self._file.flush()
        except OSError as error:
            self._complain(f"Cannot write {self._path}: {error.strerror}")

    def end(self, outcome: Outcome) -> None:
        self._taps.close()
        with self._lock:
            for stream in [stream for stream, text in self._unfinished.items() if text]:
                self._hear(stream, "\n")
            file, self._file = self._file, None
        if file:
            file.close()
            if self._upload:
                self._upload()

    def _hear(self, stream: Stream, text: str) -> None:
        with self._lock:
            *lines, rest = (self._unfinished.get(stream, "") + text).split("\n")
            lines, self._unfinished[stream] = ([*lines, rest], "") if len(rest) > _LONGEST_LINE else (lines, rest)
            # Of a line that was drawn over, such as a bar, the last state.
            states = (_COLOUR.sub("", line).rstrip("\r").rpartition("\r")[2] for line in lines)
            try:
                self._write(*(f"[{stream}]: {scrub(state, {})}" for state in states))
            except OSError as error:
                self._complain(f"Cannot write {self._path}: {error.strerror}")

    def _write(self, *lines: str) -> None:
        with self._lock:
            if self._file and lines:
                self._file.write("".join(f"{one_line(line.expandtabs())}\n" for line in lines))
