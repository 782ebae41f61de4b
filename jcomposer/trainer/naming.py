"""The name of a run that was given none, by which the same command finds its checkpoints again."""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from ..config import Config
from ..config.defaults import without_defaults
from ..core.validation import PYTHON_OBJECT
from .continuity import steering_callbacks, without_tuning

__all__ = ["default_name", "is_random", "may_be_the_same_run"]

# These change how a run is watched, stored or placed, but not what it computes.
_NOT_IN_THE_NAME = {
    *("run_name", "run_dir", "autoresume", "allow_changes", "replan", "keep_last", "keep_best", "keep_every"),
    *("save_folder", "save_interval", "save_filename", "save_weights_only", "save_grace_period"),
    *("device", "parallelism", "activation_checkpointing", "scan_layers", "memory_limit", "dist_timeout"),
    *("log_interval", "loggers", "tune_allocator", "compile_cache", "eval_interval", "eval_first", "eval_batch_size"),
}


def default_name(config: Config, written: Mapping[str, Any]) -> str:
    """The same for the same settings. Python objects cannot be compared, so with one it is new each time."""
    kept = {key: value for key, value in written.items() if key not in _NOT_IN_THE_NAME}
    stem, kept["callbacks"] = config.provenance.stem, steering_callbacks(written, config)
    kept |= {key: without_tuning(kept[key]) for key in ("train_dataset", "val_dataset")}
    if PYTHON_OBJECT in json.dumps(kept):
        return f"{stem}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
    settings = json.dumps(without_defaults(kept), sort_keys=True)
    return f"{stem}-{hashlib.sha256(settings.encode()).hexdigest()[:8]}"


def may_be_the_same_run(earlier: str, name: str) -> bool:
    """Whether a default `name` has the settings of an `earlier` one, or is random and so cannot tell."""
    return earlier.rpartition("-")[2] == name.rpartition("-")[2] or is_random(name)


def is_random(default: str) -> bool:
    return bool(re.search(r"-\d{8}-\d{6}-\w{6}$", default))
