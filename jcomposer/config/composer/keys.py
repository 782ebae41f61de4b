"""The top-level keys of Composer's YAML files and of its `Trainer`, as changes to native ones."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from ...utils.components import as_list
from ...utils.errors import ConfigError, suggest, warn
from ...utils.time import Time
from ...utils.validation import validate

if TYPE_CHECKING:
    from ..schema import Config
from ..kinds import name_of

__all__ = ["OPTIONS", "RENAMED", "TRANSLATED", "bucket_url", "no_effect", "turn_of"]

Changes = dict[str, Any]  # by dotted path
Translator = Callable[["Config", str, Any], Changes]

RENAMED = {
    "algorithms": "methods",
    "max_epochs": "max_duration",
    "grad_accum": "microbatches",
    "device_train_microbatch_size": "microbatch_size",
    "deterministic_mode": "deterministic",
    **dict.fromkeys(("checkpoint_filepath", "load_path_format"), "load_path"),
    "save_name_format": "save_filename",
    "checkpoint_folder": "save_folder",
    "save_num_checkpoints_to_keep": "keep_last",
    "schedulers_hparams": "schedulers",
    "log_destinations": "loggers",
    "train_dataloader_spec": "train_dataset",
    **dict.fromkeys(("total_batch_size", "train_batch_size"), "batch_size"),
    **dict.fromkeys(("optimizers", "optimizer_hparams"), "optimizer"),
    "eval_dataloader_spec": "val_dataset",
}

_XLA_COMMUNICATES = "XLA places the communication, and the key parallelism sets the layout"
_WITHOUT_EFFECT = {
    "dataloader": "Grain reads the data, and an image data set has its own num_workers",
    "ddp ddp_sync_strategy": _XLA_COMMUNICATES,
    "log_level python_log_level console_log_level": "loggers decide what is shown",
    "compute_training_metrics": "for metrics on the training data, add it to val_dataset",
    "load_chunk_size load_progress_bar": "a download shows a bar on a terminal",
    "spin_dataloaders": "a resumed run goes straight to its place in the data",
    "algorithm_passes": "methods are ordered automatically",
    "log_traces auto_log_hparams": "every run logs its settings, and the phases of its methods",
    "train_dataloader_label": "training keys are always labelled train",
    "save_latest_filename save_latest_format": "a run's folder stands for its newest checkpoint",
    "save_artifact_name save_latest_artifact_name": "a logger names its own uploads",
    "save_overwrite": "an earlier run is resumed, or moved aside by --restart",
    "save_metrics": "every checkpoint holds the run's metrics",
    "save_ignore_keys": "use save_weights_only, or load_ignore_keys when loading",
    "load_exclude_algorithms": "only the methods in this config are applied",
    "accumulate_train_batch_on_tokens": "every target token always weighs the same",
    "compile_config": "the step is always compiled",
    "precision_config": "it configures Transformer Engine",
    "prof_event_handlers sys_prof_stats_thread_interval_seconds": "the profiler writes one Perfetto trace a cycle",
    "prof_trace_handlers torch_prof_artifact_name": "the profiler writes one Perfetto trace a cycle",
}
OPTIONS = {
    "dataloader": {"num_workers", "prefetch_factor", "persistent_workers", "pin_memory", "timeout"},
    "ddp": {"store", "node_rank", "num_nodes", "fork_rank_0", "sync_strategy", "timeout"},
    "device.gpu": {"n_gpus", "prefetch_in_cuda_stream"},
    "device.cpu": {"n_cpus"},
}
_PROFILER = {
    **{f"prof_{name}": name for name in ("skip_first", "wait", "warmup", "active", "repeat")},
    **{f"sys_prof_{name}": f"sys_prof_{name}" for name in ("cpu", "memory", "disk", "net")},
    **{
        f"torch_prof_{name}": name
        for name in (
            *("use_gzip", "record_shapes", "profile_memory", "with_stack", "with_flops"),
            *("folder", "filename", "overwrite", "num_traces_to_keep"),
        )
    },
}
_SCHEMES = {"s3": "s3://", "google_storage": "gs://", "azure_blobs": "azure://", "local": ""}


def no_effect(key: str, reason: str) -> None:
    warn(f"{key} has no effect here: {reason}.")


def bucket_url(store: Mapping[str, Any], name: str, *, key: str) -> str:
    """An object's URL, from the settings of a store as Composer gave them to Libcloud, or to S3."""
    known = {"key_environ", "secret_environ", "region", "host", "port", "extra_init_kwargs"}
    known |= {"region_name", "endpoint_url", "client_config", "transfer_config"}
    if store.keys() == {"libcloud"}:
        store = validate(Mapping[str, Any], store["libcloud"])
    elif store.keys() == {"s3"}:
        s3 = dict(validate(Mapping[str, Any], store["s3"]))
        name = f"{str(s3.pop('prefix', None) or '').strip('/')}/{name}"
        store = {"provider": "s3", "container": s3.pop("bucket", None), **s3}
    provider = str(store.get("provider")).lower()
    if provider not in _SCHEMES or not store.get("container") or store.keys() - {"provider", "container", *known}:
        raise ConfigError(f"expected a container, and one of the providers {', '.join(_SCHEMES)}. Or give a URL.")
    if given := sorted(setting for setting in known if store.get(setting)):
        no_effect(f"{key}.{{{', '.join(given)}}}", "see docs/storage.md for the variables that each store reads")
    return f"{_SCHEMES[provider]}{store['container']}/{name.lstrip('/')}"


def _without_effect(reason: str, config: "Config", key: str, value: Any) -> Changes:
    if isinstance(value, Mapping) and key in OPTIONS and (unknown := value.keys() - OPTIONS[key]):
        raise ConfigError(f"is not a known key. {suggest(option := unknown.pop(), OPTIONS[key])}", (option,))
    if value is not None:
        no_effect(key, reason)
    return {}


def _validate_every(unit: str, config: "Config", key: str, value: Any) -> Changes:
    """The two units are independent, and a count below 1 is off."""
    others = [time for time in as_list(config.eval_interval) if Time.parse(time).unit != unit]
    count = validate(int, value)
    return {"eval_interval": [*others, f"{count}{unit}"] if count > 0 else others}


def _checkpoint_interval(config: "Config", key: str, value: Any) -> Changes:
    if value is None:
        return {}
    time = Time.parse(next(iter(as_list(config.save_interval)), "1ep"))
    if key == "checkpoint_interval":
        time = Time(validate(int, value), time.unit)
    else:
        time = Time(time.value, "ep" if validate(Literal["ep", "it", "ba"], value) == "ep" else "ba")
    keeps_all = config.keep_last == type(config).keep_last  # as Composer did, unless it was changed
    return {"save_interval": str(time)} | ({"keep_last": None} if keeps_all else {})


def _save_compression(config: "Config", key: str, value: Any) -> Changes:
    suffixes = {"gzip": "gz", "bzip2": "bz2", "lzma": "lzma"}
    if value is None:
        return {}
    return {"save_filename": "ep{epoch}-ba{batch}.tar." + suffixes[validate(Literal["gzip", "bzip2", "lzma"], value)]}


def _load_object_store(config: "Config", key: str, value: Any) -> Changes:
    if value is None or config.load_path is None:
        return _without_effect("there is no load_path", config, key, value)
    return {"load_path": bucket_url(validate(Mapping[str, Any], value), str(config.load_path), key=key)}


def _load_logger_destination(config: "Config", key: str, value: Any) -> Changes:
    if value is not None and config.load_path is not None:
        raise ConfigError("is not implemented. Give the checkpoint's URL as load_path, or download it.")
    return _without_effect("there is no load_path", config, key, value)


def _deepspeed(config: "Config", key: str, value: Any) -> Changes:
    """Of its settings, only the clipping changes what is learnt."""
    if isinstance(value, Mapping) and (norm := value.get("gradient_clipping")):
        no_effect(f"{key}, apart from its gradient_clipping,", _XLA_COMMUNICATES)
        return {"grad_clip_norm": norm}
    return _without_effect(_XLA_COMMUNICATES, config, key, value)


def _evaluators(config: "Config", key: str, value: Any) -> Changes:
    """One map may hold them all, each under the name `evaluator`."""

    def native(spec: Any) -> Any:
        if isinstance(spec, Mapping) and len(spec) == 1 and str(next(iter(spec))).partition("+")[0] == "evaluator":
            spec = next(iter(spec.values()))
        is_scalar = isinstance(spec, Mapping) and isinstance(spec.get("metric_names"), str)
        return {**spec, "metric_names": [spec["metric_names"]]} if is_scalar else spec

    is_one = isinstance(value, Mapping) and "label" in value
    return {} if value is None else {"val_dataset": list(map(native, [value] if is_one else as_list(value)))}


def _dataloader(native: str, config: "Config", key: str, value: Any) -> Changes:
    from .batches import as_examples  # which brings JAX

    return {native: as_examples(value)}


def _console_log_interval(config: "Config", key: str, value: Any) -> Changes:
    """A logger sees only the steps that the run logs."""
    changes = _argument("loggers", ("console",), "log_interval", config, key, value)
    return changes | ({"log_interval": value} if changes and config.log_interval == type(config).log_interval else {})


def _logger(name: str, aliases: tuple[str, ...], config: "Config", key: str, value: Any) -> Changes:
    """Adds it or takes it away."""
    others = [spec for spec in as_list(config.loggers) if name_of(spec) not in (name, *aliases)]
    if value is None or validate(bool, value) == (len(others) < len(as_list(config.loggers))):
        return {}
    return {"loggers": [*others, name] if validate(bool, value) else others}


def _argument(kind: str, names: tuple[str, ...], argument: str, config: "Config", key: str, value: Any) -> Changes:
    """For those of the components that are listed."""
    listed = [name for name in map(name_of, as_list(getattr(config, kind))) if name in names]
    if not listed:
        return _without_effect(f"there is no {names[0]} among the {kind}", config, key, value)
    return {f"{kind}.{name}.{argument}": value for name in listed}


def _profiler(config: "Config", key: str, value: Any) -> Changes:
    if value is None:
        return {}
    if key == "prof_schedule":  # it switched the profiler on
        cycle = validate(Mapping[Literal["cyclic"], Mapping[str, Any] | None], value).get("cyclic") or {}
        return {f"callbacks.profiler.{name}": count for name, count in ({"repeat": 1} | dict(cycle)).items()}
    if key == "profiler" and isinstance(value, Mapping) and value.keys() & {"schedule", "prof_schedule"}:
        renamed = {"schedule": "prof_schedule", "trace_handlers": "prof_trace_handlers"}
        keys = {str(renamed.get(name, name)): setting for name, setting in value.items() if setting is not None}
        return {name: keys[name] for name in sorted(keys, key=turn_of)}
    if key == "profiler":
        return {"callbacks": [*as_list(config.callbacks), value]}
    if key == "profiler_trace_file":  # it switched the profiler on
        warn("profiler_trace_file starts the profiler, whose traces go to the run's traces/ folder.")
        return {"callbacks.profiler.overwrite": False}
    return {"callbacks.profiler.folder": value}


_FIRST: dict[str, Translator] = {
    "validate_every_n_epochs": functools.partial(_validate_every, "ep"),
    "validate_every_n_batches": functools.partial(_validate_every, "ba"),
    "checkpoint_interval": _checkpoint_interval,
    "checkpoint_interval_unit": _checkpoint_interval,
    "save_compression": _save_compression,
    "evaluators": _evaluators,
    "train_dataloader": functools.partial(_dataloader, "train_dataset"),
    "eval_dataloader": functools.partial(_dataloader, "val_dataset"),
    **{
        key: functools.partial(_without_effect, reason)
        for keys, reason in _WITHOUT_EFFECT.items()
        for key in keys.split()
    },
}
# These change what other keys have set, so they come after those, and in this order.
_LATER: dict[str, Translator] = {
    "datadir": lambda config, key, value: {key: value},
    "load_object_store": _load_object_store,
    "load_logger_destination": _load_logger_destination,
    **dict.fromkeys(("deepspeed", "deepspeed_config"), _deepspeed),
    "progress_bar": functools.partial(_logger, "progress_bar", ("tqdm",)),
    "log_to_console": functools.partial(_logger, "console", ()),
    "console_stream": functools.partial(_argument, "loggers", ("console", "progress_bar", "tqdm"), "stream"),
    "console_log_interval": _console_log_interval,
    **dict.fromkeys(("profiler", "prof_schedule", "profiler_trace_file", "torch_profiler_trace_dir"), _profiler),
    **{key: functools.partial(_argument, "callbacks", ("profiler",), name) for key, name in _PROFILER.items()},
}
TRANSLATED = _FIRST | _LATER


def turn_of(key: str) -> int:
    """Sorts the keys that are set together."""
    return list(_LATER).index(key) if key in _LATER else -1
