"""Which release of Composer a file was written for, and what that one assumed."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from ...core.errors import ConfigError
from ...core.validation import validate

__all__ = ["as_release_read", "defaults_of", "release_of", "without_nulls"]

_SINCE_0_2: dict[str, dict[str, Any]] = {
    "decoupled_adamw": {"betas": [0.9, 0.999], "weight_decay": 0.01},
    "progressive_resizing": {"delay_fraction": 0, "size_increment": 1},
    "selective_backprop": {"scale_factor": 0.5},
    "factorize": {"min_channels": 512, "min_features": 512, "latent_features": 0.25},
    "speed_monitor": {"old_keys": True},
    "benchmarker": {"epoch_list": [0, 1], "step_list": [0, 50]},
    "file": {"filename": "stdout"},
    "glue": {"datadir": "~/datasets/glue"},  # it downloaded them
}
_ONLY_0_4: dict[str, dict[str, Any]] = {"swa": {"schedule_swa_lr": False}}
_UNTIL_0_3: dict[str, dict[str, Any]] = {
    "swa": {"swa_start": 0.8, "swa_end": "1dur", "schedule_swa_lr": True, "anneal_strategy": "cos"}
}


def release_of(keys: Collection[str], settings: Mapping[str, Any] | None = None) -> str | None:
    """0.3 had the keys of 0.2."""
    if "max_epochs" in keys or "total_batch_size" in keys:
        return "0.2"
    return "0.4" if "train_batch_size" in keys else None


def defaults_of(release: str | None, component: str) -> dict[str, Any]:
    """Where they are not today's."""
    defaults = {} if release is None else _SINCE_0_2 | (_ONLY_0_4 if release == "0.4" else _UNTIL_0_3)
    return defaults.get(component, {})


def as_release_read(settings: Mapping[str, Any], release: Any) -> dict[str, Any]:
    """A file's settings, with the release's own defaults."""
    given = without_nulls(settings) | {"composer_version": str(release)}
    with contextlib.suppress(KeyError, ConfigError):  # it also read "10" and 10.0 as 10
        given["max_duration"] = validate(int, given["max_duration"])
    return ({"load_strict_model_weights": False} if given["composer_version"] == "0.4" else {}) | given


def without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A null, or the word None, asked for the default."""
    return {key: x for key, x in settings.items() if not (x is None or (isinstance(x, str) and x == "None"))}
