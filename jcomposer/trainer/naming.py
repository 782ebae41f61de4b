"""The name of a run that was given none, by which the same command finds its checkpoints again."""

import hashlib
import json
import re
import secrets
from datetime import datetime

from ..config.defaults import without_defaults
from ..config.resolve import RunConfig
from ..config.schema import Role, keys_with
from ..utils.validation import PYTHON_OBJECT
from .identity import steering_callbacks, without_tuning

__all__ = ["default_name", "is_random", "may_be_the_same_run"]


def default_name(config: RunConfig) -> str:
    """The same for the same settings. Python objects cannot be compared, so with one it is new each time."""
    kept = {key: value for key, value in config.settings.items() if key in keys_with(Role.NAME)}
    stem, kept["callbacks"] = config.provenance.stem, steering_callbacks(config.settings, config)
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
