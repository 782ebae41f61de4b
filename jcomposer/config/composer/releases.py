"""Which release of Composer a file was written for, and what that one assumed."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...utils.errors import ConfigError
from ...utils.validation import validate

__all__ = ["as_release_read", "defaults_of", "release_of", "without_nulls"]

# Those of its defaults that are not today's, with the first and the last release that had them.
_DEFAULTS: list[tuple[str, str, str, dict[str, Any]]] = [
    ("0.2", "0.3", "swa", {"swa_start": 0.8, "swa_end": "1dur", "schedule_swa_lr": True, "anneal_strategy": "cos"}),
    ("0.2", "0.5", "file", {"filename": "stdout"}),
    ("0.2", "0.6", "progressive_resizing", {"delay_fraction": 0, "size_increment": 1}),
    ("0.2", "0.6", "speed_monitor", {"old_keys": True}),
    ("0.2", "0.7", "selective_backprop", {"scale_factor": 0.5}),
    ("0.2", "0.7", "factorize", {"min_channels": 512, "min_features": 512, "latent_features": 0.25}),
    ("0.2", "0.8", "decoupled_adamw", {"betas": [0.9, 0.999], "weight_decay": 0.01}),
    ("0.2", "0.8", "benchmarker", {"epoch_list": [0, 1], "step_list": [0, 50]}),
    ("0.2", "0.8", "glue", {"datadir": "~/datasets/glue"}),  # it downloaded them
    ("0.4", "0.8", "swa", {"schedule_swa_lr": False}),
    ("0.8", "0.8", "gated_linear_units", {"width_scale": 1.0}),
]
# The names that a release brought, and those that it was the last to know.
_BROUGHT = {
    "0.5": "t_warmup decay_period alpha_f num_holes smoothing uniform_sampling load_path_format save_overwrite",
    "0.6": "resnet_cifar loss_name use_ffcv ema agc progress_bar console_log_level python_log_level save_filename",
    "0.7": "eval_interval autoresume profiler early_stopper threshold_stopper poly_decay_with_warmup",
    "0.8": "optimizers deepspeed_config load_ignore_keys gradient_clipping gated_linear_units fused_layernorm",
}
_ENDED = {
    "0.4": "warmup_time min_factor T_max warmup_iters n_holes save_compression",
    "0.5": "tqdm load_path_format resnet9_cifar10 resnet20_cifar10 resnet56_cifar10",
    "0.6": "validate_every_n_epochs validate_every_n_batches",
    "0.7": "deepspeed agc",
}


def release_of(keys: Collection[str], settings: Mapping[str, Any]) -> str | None:
    """The first that could read the file. A name that went out overrules later ones, which are then our own."""
    if "max_epochs" in keys or "total_batch_size" in keys:
        return "0.2"  # 0.3 had the same keys
    if "train_batch_size" not in keys:
        return None
    names = {*keys, *(name for value in settings.values() for name in _names(value, depth=3))}
    brought, ended = ([at for at, words in table.items() if names & {*words.split()}] for table in (_BROUGHT, _ENDED))
    return min([max(brought, default="0.4"), *ended])


def _names(node: Any, depth: int) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif depth and isinstance(node, dict | list):
        for child in [*node, *node.values()] if isinstance(node, dict) else node[:100]:  # a list may be the data
            yield from _names(child, depth - 1)


def defaults_of(release: str, component: str) -> dict[str, Any]:
    return next((args for first, last, name, args in _DEFAULTS if name == component and first <= release <= last), {})


def as_release_read(settings: Mapping[str, Any], release: Any) -> dict[str, Any]:
    """A file's settings, with the release's own defaults."""
    given = without_nulls(settings) | {"composer_version": str(release)}
    with contextlib.suppress(KeyError, ConfigError):  # it also read "10" and 10.0 as 10
        given["max_duration"] = validate(int, given["max_duration"])
    if isinstance(interval := given.get("eval_interval"), int) and interval < 0:
        given["eval_interval"] = None
    return ({"load_strict_model_weights": False} if given["composer_version"] >= "0.4" else {}) | given


def without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A null, or the word None, asked for the default."""
    return {key: x for key, x in settings.items() if not (x is None or (isinstance(x, str) and x == "None"))}
