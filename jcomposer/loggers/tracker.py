"""What the loggers that talk to a service have in common."""

import importlib
import json
import logging
import os
import re
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from ..callbacks import Run
from ..storage.credentials import redact
from ..utils.errors import ConfigError, require
from .background import THREAD
from .logger import Logger, RunInfo

__all__ = ["Tracker", "as_parameters", "files_in", "git_remote_has_login", "overhear"]


class Tracker(Logger):
    """Imports its client before its thread starts: etils swaps the process's importer whenever it loads a part.

    Attributes:
        module: The client.
        also_imports: What the client would otherwise load on that thread.
        extra: The extra that installs it, which is also the logger's name.
        variables: Defaults for the environment, where the client takes a setting in no other way.
    """

    background = True
    module: ClassVar[str]
    also_imports: ClassVar[tuple[str, ...]] = ()
    extra: ClassVar[str]
    variables: ClassVar[Mapping[str, str]] = {}
    _upload_checkpoints = False

    def __init__(self, rank_zero_only: bool, timeout: float) -> None:
        require(timeout > 0, "timeout", "must be above 0.")
        self.every_process, self.timeout = not rank_zero_only, timeout

    def takes(self, method: str) -> bool:
        return super().takes(method) and (self._upload_checkpoints or method != "log_checkpoint")

    def init(self, run: Run) -> None:
        for name, value in self.variables.items():
            os.environ.setdefault(name, value)
        for library in ("urllib3.connectionpool", "matplotlib.font_manager"):
            logging.getLogger(library).addFilter(_is_no_noise)
        try:
            for module in (self.module, *self.also_imports):
                importlib.import_module(module)
        except ImportError as error:
            problem = f"needs {error.name or self.module}. Run: pip install 'jcomposer[{self.extra}]'"
            raise ConfigError(problem, ("loggers", self.extra)) from None

    def ranked(self, name: str, run: RunInfo) -> str:
        return f"{name}-rank{run.rank}" if self.every_process else name

    def run_id(self, run: RunInfo) -> str:
        return f"{run.id}-rank{run.rank}" if run.rank else run.id


def as_parameters(hyperparameters: Mapping[str, Any]) -> dict[str, str | float]:
    """For a client that takes only text and numbers."""
    return {key: x if isinstance(x, str | int | float) else json.dumps(x) for key, x in hyperparameters.items()}


def files_in(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def git_remote_has_login() -> bool:
    """Clients send the address that the working folder was cloned from, in which many keep a token."""
    command = ["git", "config", "--get-regexp", r"^remote\..*\.url$"]
    try:
        remotes = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return True  # unknown, and Comet reads the repository without git
    return redact(remotes) != remotes


def overhear(library: str, hear: Callable[[str], None], *, level: int = logging.WARNING, also: str = "") -> None:
    """Keeps a client's log off the terminal. `hear` gets the records from `level` up, and any that match `also`."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno >= level or (also and re.search(also, str(record.msg))):
                hear(record.getMessage())

    logger = logging.getLogger(library)
    logger.handlers = [Handler(), *(each for each in logger.handlers if isinstance(each, logging.FileHandler))]
    logger.propagate = False


def _is_no_noise(record: logging.LogRecord) -> bool:
    """Neither a client's retries, nor the remark on its first import of Matplotlib."""
    return record.threadName not in (THREAD, "SystemMetricsMonitor") and "font cache" not in str(record.msg)
