"""The run folder: its name, its files, and setting an old run aside."""

import hashlib
import itertools
import json
import os
import re
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from ..checkpoint import Checkpoint, saved_steps
from ..checkpoint.reader import POINTER
from ..config import Config
from ..config.files import dump_yaml
from ..core.errors import ConfigError, require
from ..core.validation import PYTHON_OBJECT, expand_path
from ..loggers.journal import METRICS

__all__ = ["RunFolder"]

_CONFIG = "config.yaml"
_HEADER = "# The resolved config of this run, written by jcomposer.\n"

# These change how a run is watched, stored or placed, but not what it computes.
_NOT_IN_THE_NAME = {
    *("run_name", "run_dir", "save_folder", "save_interval", "keep_last", "autoresume", "replan"),
    *("log_interval", "loggers", "parallelism", "tune_allocator", "compile_cache"),
    *("eval_interval", "eval_first", "eval_batch_size"),
}


@dataclass(frozen=True)
class RunFolder:
    name: str
    path: Path
    checkpoints: Path

    @classmethod
    def of(cls, config: Config, written: Mapping[str, Any]) -> "RunFolder":
        """Where the run lives. Nothing is created yet."""
        name = _default_name(config.provenance.stem, written) if config.run_name is None else config.run_name
        safe = re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", name)
        require(safe.strip(". ") and len(safe.encode()) < 240, "run_name", "cannot name a folder. Choose another.")
        path = expand_path(config.run_dir or "runs/{run_name}", "run_dir", run_name=safe)
        save_folder = config.save_folder and expand_path(config.save_folder, "save_folder", run_name=safe)
        return cls(name, path, save_folder or path / "checkpoints")

    def latest(self, *, resuming: bool, named: bool) -> Checkpoint | None:
        """The checkpoint to go on from. A shared `save_folder` may hold another run's, which is not ours to take."""
        steps, is_shared = saved_steps(self.checkpoints), not self.checkpoints.is_relative_to(self.path)
        latest = Checkpoint.open(steps[-1]) if steps and (resuming or is_shared) else None
        if latest and is_shared and (owner := latest.manifest.config["run_name"]) != self.name:
            problem = f"holds the checkpoints of the run {owner}. End it in /{{run_name}}, or choose another."
            require(resuming and not named, "save_folder", problem)
        return latest if resuming else None

    def create(self, written: Mapping[str, Any], *, resuming: bool) -> Path | None:
        """Makes the folder ready. Returns where an earlier run's files went, if they were in the way."""
        text, file = _HEADER + dump_yaml(written), self.path / _CONFIG
        try:
            old = file.read_text(encoding="utf-8", errors="replace") if file.exists() else None
            if (old is None and (self.path / METRICS).exists() and not resuming) or not (old or text).startswith(
                _HEADER
            ):
                raise ConfigError(f"{self.path} has files that the run would overwrite. Choose another.", ("run_dir",))
            has_results = saved_steps(self.checkpoints) or ((self.path / METRICS).exists() and old != text)
            aside = self._set_aside() if has_results and not resuming else None
            for folder in (self.path / "logs", self.checkpoints):
                folder.mkdir(parents=True, exist_ok=True)
                require(os.access(folder, os.W_OK), "run_dir", f"{folder} is not writable. Choose another.")
            (draft := self.path / f".{_CONFIG}").write_text(text, encoding="utf-8")
            draft.replace(file)
            (self.path / POINTER).unlink(missing_ok=True)
            if self.checkpoints != self.path / "checkpoints":
                inside = self.checkpoints.is_relative_to(self.path)
                target = self.checkpoints.relative_to(self.path) if inside else self.checkpoints
                (self.path / POINTER).write_text(str(target), encoding="utf-8")
        except OSError as error:
            key = (
                "run_dir"
                if self.path.is_relative_to(error.filename or "") or not written["save_folder"]
                else "save_folder"
            )
            raise ConfigError(f"cannot write to {error.filename}: {error.strerror}.", (key,)) from None
        return aside

    def _set_aside(self) -> Path:
        """Moves only what a run writes, since the folder may hold the user's files too."""
        names = (self.path.with_name(f"{self.path.name}.old{count}") for count in itertools.count(1))
        aside = next(path for path in names if not path.exists())
        for folder in ("checkpoints", "logs"):
            (aside / folder).mkdir(parents=True)
        for checkpoint in saved_steps(self.checkpoints):
            shutil.move(checkpoint, aside / "checkpoints")
        for name in (_CONFIG, METRICS, "logs/run.log"):
            if (self.path / name).exists():
                shutil.move(self.path / name, aside / name)
        return aside


def _default_name(stem: str, written: Mapping[str, Any]) -> str:
    """The same for the same settings. Python objects cannot be compared, so with one it is new each time."""
    kept = {key: value for key, value in written.items() if key not in _NOT_IN_THE_NAME}
    kept["callbacks"] = [spec for spec in kept["callbacks"] if "speed_monitor" not in spec]  # others may steer
    settings = json.dumps(kept, sort_keys=True)
    if PYTHON_OBJECT in settings:
        return f"{stem}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
    return f"{stem}-{hashlib.sha256(settings.encode()).hexdigest()[:8]}"
