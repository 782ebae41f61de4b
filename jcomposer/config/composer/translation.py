"""The last step of the translation, which comes after all overrides since it sets one key by another."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ...data import DATASETS
from ...data.datasets import as_dataset
from ...interop.torch_models import as_task
from ...interop.torch_optimizers import from_torch_optimizer, is_torch_optimizer
from ...optim import OPTIMIZERS, SCHEDULERS
from ...utils.components import as_list
from ...utils.errors import ConfigError, at, require
from ...utils.validation import arguments_of, validate
from ..kinds import KINDS, LISTS, name_of, registry_of
from ..overrides import with_overrides
from ..schema import Config, Evaluator, dataset_key
from .batches import own_batch_size
from .components import native_entry
from .keys import OPTIONS, no_effect
from .parallelism import with_native_parallelism
from .schedulers import native_schedulers

__all__ = ["FOLDED_KEYS", "translated"]

# These live on in other keys.
FOLDED_KEYS = (
    *("composer_version", "grad_clip_norm", "train_subset_num_batches", "eval_subset_num_batches", "freeze"),
    *("parallelism_config", "fsdp_config", "tp_config"),
)
_LEFT_OUT = object()
_NULL_IS_DEFAULT = ("seed", "optimizer", "precision", "device", "microbatch_size", "step_schedulers_every_batch")


def translated(config: Config, keys: Collection[str]) -> Config:
    """With nothing of Composer's left in these keys."""
    folded = {}
    for key in FOLDED_KEYS[:5]:
        with at(key):
            folded[key] = validate(arguments_of(Config)[key].annotation, getattr(config, key))
    release, defaults = folded["composer_version"], Config()
    changes = folded | {key: getattr(defaults, key) for key in _NULL_IS_DEFAULT if getattr(config, key) is None}
    config = _with(config, **changes)
    for key in (key for key in KINDS if key in keys):
        with at(key):
            config = _with_native_components(config, key)
    steps = {
        "device": _with_device,
        "precision": _with_precision,
        "load_path": _with_loading,
        "batch_size": _with_batch_size,
        "microbatches": lambda config: _with(config, microbatches=None) if config.microbatches == "auto" else config,
        "train_dataset": lambda config: _with_subset(config, "train_dataset", "train_subset_num_batches"),
        "val_dataset": lambda config: _with_subset(
            _with_eval_batch_sizes(config), "val_dataset", "eval_subset_num_batches"
        ),
        "keep_last": _with_retention,
        "task": lambda config: _with(config, task=as_task(config.task, config.model)),
        "optimizer": _with_native_optimizer,
        "methods": lambda config: _with_freezing(_with_clipping(config)),
        "schedulers": _with_schedulers,
        "parallelism": with_native_parallelism,
    }
    for key in (key for key in steps if key in keys):
        config = steps[key](config)
    return _with(config, **dict.fromkeys(FOLDED_KEYS)) if release or any(folded.values()) else config


def _with(config: Config, /, **changes: Any) -> Config:
    """The keys stay where the file had them, for errors."""
    return dataclasses.replace(config, **changes)


def _with_native_components(config: Config, key: str) -> Config:
    settings: dict[str, Any] = {}

    def native(spec: Any) -> Any:
        if key == "val_dataset" and (name := dataset_key(spec)):
            with at(name):
                return {**spec, name: native(spec[name])}
        entry = native_entry(key, spec, registry_of(key), config.composer_version)
        settings.update(entry.settings if entry else {})
        return spec if not entry else _LEFT_OUT if entry.is_left_out else {entry.name: entry.args}

    def each(specs: list[Any]) -> list[Any]:
        entries = []
        for index, spec in enumerate(specs):
            with at(index):
                entries.append(native(spec))
        return [entry for entry in entries if entry is not _LEFT_OUT]

    value = getattr(config, key)
    if key == "optimizer" and type(value) in (list, tuple) and len(value) == 1:  # Composer's `optimizers`
        value = value[0]
    is_several = key in LISTS or (key == "val_dataset" and isinstance(value, list))
    value = each(as_list(value)) if is_several else native(value)
    settings = {name: setting for name, setting in settings.items() if getattr(config, name) == getattr(Config, name)}
    return _with(config, **{key: value}, **settings)


def _with_device(config: Config) -> Config:
    device: Any = config.device
    if isinstance(device, Mapping) and len(device) == 1:
        ((device, options),) = device.items()
        known = OPTIONS["device.gpu"] | OPTIONS["device.cpu"]
        is_known = options is None or (isinstance(options, Mapping) and options.keys() <= known)
        require(is_known, "device", f"takes no options but {', '.join(sorted(known))}.")
        if options:
            no_effect(f"device.{device}.{' and '.join(options)}", "one process drives the devices of parallelism")
    return _with(config, device=device.lower() if isinstance(device, str) else device)


def _with_precision(config: Config) -> Config:
    """An old file's `amp` asked for mixed precision of the kind that the device has."""
    precision: Any = config.precision.lower() if isinstance(config.precision, str) else config.precision
    return _with(config, precision="auto" if config.composer_version and precision == "amp" else precision)


def _with_loading(config: Config) -> Config:
    """Old files list these whether they load or not, and were strict whenever they resumed."""
    if not config.composer_version or (config.load_path and config.load_weights_only):
        return config
    return _with(config, load_weights_only=False, load_strict_model_weights=True)


def _with_retention(config: Config) -> Config:
    """An old file that saved kept every checkpoint."""
    is_default = config.keep_last == Config.keep_last and ("keep_last",) not in config.provenance.places
    return _with(config, keep_last=None) if config.composer_version and config.save_folder and is_default else config


def _with_batch_size(config: Config) -> Config:
    size = own_batch_size(config.train_dataset) if config.batch_size is None else config.batch_size
    return _with(config, batch_size=size)


def _with_eval_batch_sizes(config: Config) -> Config:
    def sized(spec: Any) -> Any:
        if isinstance(spec, list):
            return list(map(sized, spec))
        if (name := dataset_key(spec)) and (size := own_batch_size(spec[name])):
            return spec if {"eval_batch_size", "batch_size"} & spec.keys() else {**spec, "eval_batch_size": size}
        if isinstance(spec, Evaluator):
            return dataclasses.replace(spec, eval_batch_size=spec.eval_batch_size or own_batch_size(spec.dataset))
        return Evaluator(spec, eval_batch_size=size) if (size := own_batch_size(spec)) else spec

    return config if config.eval_batch_size else _with(config, val_dataset=sized(config.val_dataset))


def _with_subset(config: Config, key: str, subset: str) -> Config:
    def limited(spec: Any, batches: Any, size: Any, setting: str = subset) -> Any:
        if type(spec) is list and key == "val_dataset" and not any(hasattr(entry, "__array__") for entry in spec):
            return [limited(entry, batches, size) for entry in spec]
        if isinstance(spec, Evaluator):
            return dataclasses.replace(spec, dataset=limited(spec.dataset, batches, spec.eval_batch_size or size))
        if key == "val_dataset" and (name := dataset_key(spec)):
            rest = {**spec}
            if (own := rest.pop("subset_num_batches", None)) is not None:
                batches, setting = own, "subset_num_batches"
            size = spec.get("eval_batch_size") or spec.get("batch_size") or size
            return rest | {name: limited(spec[name], batches, size, setting)}
        if spec is None or batches in (None, -1):
            return spec
        with at(setting):
            if validate(int, batches) < 1:
                raise ConfigError("must be 1 or more, or -1 for all.")
            limit = validate(int, batches) * validate(int, size)
            if isinstance(spec, str | Mapping) and ((name := name_of(spec) or "") in DATASETS.entries or ":" in name):
                return with_overrides(Config(train_dataset=spec), {"train_dataset.limit": limit}).train_dataset
            return dataclasses.replace(as_dataset(spec), limit=limit)

    size = (
        (key == "val_dataset" and config.eval_batch_size) or config.batch_size or own_batch_size(config.train_dataset)
    )
    return _with(config, **{key: limited(getattr(config, key), getattr(config, subset), size)})


def _with_clipping(config: Config) -> Config:
    """It has a key of its own so that a new list of methods does not take it away."""
    if config.grad_clip_norm is None or config.grad_clip_norm < 0:  # Composer's -1 is off
        return config
    require(config.grad_clip_norm > 0, "grad_clip_norm", "must be above 0, or null for no clipping.")
    is_listed = "gradient_clipping" in map(name_of, config.methods)
    require(not is_listed, "grad_clip_norm", "and the method gradient_clipping are both set. Make this null.")
    clipping = {"gradient_clipping": {"clipping_threshold": config.grad_clip_norm}}
    return _with(config, methods=[*config.methods, clipping])


def _with_native_optimizer(config: Config) -> Config:
    """The weights that a PyTorch optimizer was not given do not train."""
    if not is_torch_optimizer(config.optimizer):
        return config
    with at("optimizer"):
        optimizer, left_out = from_torch_optimizer(config.optimizer, config.model)
    return _with(config, optimizer=optimizer, freeze=[*as_list(config.freeze), *left_out])


def _with_freezing(config: Config) -> Config:
    if not config.freeze:
        return config
    require("freeze" not in map(name_of, config.methods), "freeze", "is also among the methods. Keep one.")
    return _with(config, methods=[*config.methods, {"freeze": {"weights": as_list(config.freeze)}}])


def _with_schedulers(config: Config) -> Config:
    def rate() -> float | None:
        with contextlib.suppress(ConfigError):  # it is reported under its own key
            return getattr(OPTIMIZERS.build(config.optimizer), "lr", None)
        return 1.0

    with at("schedulers"):
        for each in (each for each in config.schedulers if type(each).__module__.startswith(("torch.", "composer."))):
            fix = f"Name one of ours: {', '.join(SCHEDULERS.entries)}."
            raise ConfigError(f"has a {type(each).__name__}, which cannot run in a compiled step. {fix}")
        return _with(config, schedulers=native_schedulers(config.schedulers, config.composer_version, rate))
