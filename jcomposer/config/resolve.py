"""From a config as it was written to checked values and built components. No data is read."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import optax

from ..callbacks import CALLBACKS, Callback
from ..checkpoint import Best
from ..checkpoint.filenames import check_filename
from ..core.model.abstract_model import ModelSource
from ..core.step.method import Method
from ..core.task.task import Task
from ..data import DATASETS, ICL, Dataset
from ..data.datasets import Examples, as_dataset
from ..interop.torch_models import as_flax, makes_torch
from ..loggers import LOGGERS, Logger
from ..methods import METHODS
from ..models import MODELS, TASKS
from ..optim import OPTIMIZERS, SCHEDULERS, Optimizer, Scheduler
from ..parallel import Checkpointing, Parallelism
from ..parallel.memory import parse_bytes
from ..storage.credentials import LOST_QUERY, redact, scrub, without_secrets
from ..storage.urls import is_url
from ..utils.components import Component, as_list
from ..utils.errors import ConfigError, at, require
from ..utils.time import Time
from ..utils.validation import arguments_of, plain, validate, validate_arguments
from .composer.translation import FOLDED_KEYS, translated
from .kinds import LISTS, SINGLES, registry_of
from .schema import KEYS, Config, Evaluator, dataset_key, is_positive

__all__ = ["RunConfig", "resolve", "times", "with_torch_loader", "write_model"]

_SIZES = {"in_features", "in_channels", "num_classes", "num_labels", "vocab_size"}
_REQUIRED = {"model": "mlp", "train_dataset": "digits", "batch_size": "128", "max_duration": "10ep"}


@dataclass(kw_only=True, eq=False, repr=False)
class RunConfig(Config):
    """A checked config that cannot be changed. Each of these keys holds what was built from it.

    Attributes:
        model: Still a `Component` where it has a name, since the data may fill in its sizes.
        written: All keys as plain data, with the defaults spelled out and no secrets, for `config.yaml`.
        settings: The same with the secrets that lie outside URLs, to tell one job from another. It is never stored.
    """

    model: Component | ModelSource
    task: Task | None
    train_dataset: Dataset
    val_dataset: list[Evaluator]
    batch_size: int
    optimizer: Optimizer | optax.GradientTransformation | optax.MultiSteps
    schedulers: list[Scheduler | optax.Schedule]
    methods: list[Method]
    callbacks: list[Callback]
    loggers: list[Logger]
    parallelism: Parallelism
    activation_checkpointing: Checkpointing | Literal["auto"] | None
    memory_limit: int | None
    save_grace_period: Time
    keep_best: Best | None
    keep_every: int | Time | None
    allow_changes: list[str]
    load_ignore_keys: list[str]
    eval_interval: list[Time]
    log_interval: list[Time]
    save_interval: list[Time]

    written: dict[str, Any]
    settings: dict[str, Any]

    def __setattr__(self, key: str, value: Any) -> None:
        if key in vars(self):
            raise dataclasses.FrozenInstanceError(key)
        vars(self)[key] = value


def resolve(config: Config, keys: tuple[str, ...] = KEYS) -> RunConfig:
    """Checks these keys, and reports the errors of them all at once."""
    values, written, errors = {}, {}, []
    with config.locating_errors():
        config = translated(config, keys)
    for key in (key for key in keys if key not in FOLDED_KEYS):
        try:
            with config.locating_errors(), at(key):
                values[key] = _resolve_key(key, getattr(config, key))
                written[key] = _write_key(key, getattr(config, key), values[key])
        except ConfigError as error:
            error.problem = scrub(error.problem, getattr(config, key))
            errors.append(error)
    if errors:
        errors[0].problem = "\n".join([errors[0].problem, *map(str, errors[1:])])
        raise errors[0]
    with config.locating_errors():
        one_way = config.microbatches is None or config.microbatch_size == "auto"
        require(one_way, "microbatches", "(or grad_accum) and microbatch_size set the same thing. Make one null.")
        loading = {"load_weights_only": config.load_weights_only, "load_ignore_keys": config.load_ignore_keys}
        for key, is_set in (loading | {"load_strict_model_weights": not config.load_strict_model_weights}).items():
            require(config.load_path or not is_set or key not in keys, key, "needs a load_path.")
    public = {key: without_secrets(x, lost_query=LOST_QUERY if "dataset" in key else "") for key, x in written.items()}
    if "model" in values and not makes_torch(values["model"]):  # those are sized by the data first
        with config.locating_errors(), at("model"):
            values["model"] = as_flax(values["model"], values.get("seed", 0))
    if "train_dataset" in values:
        values["train_dataset"] = with_torch_loader(values["train_dataset"])
    if "val_dataset" in values:
        values["val_dataset"] = [
            dataclasses.replace(x, dataset=with_torch_loader(x.dataset)) for x in values["val_dataset"]
        ]
    values = config.to_dict() | values
    return RunConfig(**values, provenance=config.provenance, written=public, settings=_redacted(written))


def times(value: Any) -> list[Time]:
    """An interval's periods. Null, like zero, turns it off."""
    return [Time.parse(time) for time in as_list(value)]


def _resolve_key(key: str, value: Any) -> Any:
    if value is None and key in _REQUIRED:
        raise ConfigError(f"is required. For example, {key}: {_REQUIRED[key]}")
    if key in _BUILDERS:
        return _BUILDERS[key](value)
    value = validate(arguments_of(Config)[key].annotation, value)
    if is_positive(key) and value not in (None, "auto") and value <= 0:
        raise ConfigError("must be above 0.")
    if key == "seed" and not 0 <= value < 2**32:
        raise ConfigError("must lie between 0 and 2**32 - 1.")
    if key == "keep_last" and value is not None and (value == 0 or value < -1):
        raise ConfigError("must be 1 or more, or null to keep all. To save nothing, set save_interval: null.")
    return None if key == "keep_last" and value == -1 else value


def _parallelism(value: Any) -> Parallelism:
    if isinstance(value, Parallelism):
        return value
    return Parallelism(**validate_arguments(Parallelism, {} if value is None else value))


def _checkpointing(value: Any) -> Checkpointing | Literal["auto"] | None:
    if not value or value == "auto" or isinstance(value, Checkpointing):
        return value or None
    settings = {} if value is True else {"policy": value} if isinstance(value, str) else value
    if isinstance(settings, Mapping) and "blocks" in settings:
        settings = {**settings, "blocks": as_list(settings["blocks"])}
    return Checkpointing(**validate_arguments(Checkpointing, settings))


def _best(value: Any) -> Best | None:
    if value is None or isinstance(value, Best):
        return value
    settings = validate_arguments(Best, {"metric": value} if isinstance(value, str) else value)
    require("metric" in settings, "metric", "is required. For example, keep_best: accuracy")
    return Best(**settings)


def _every(value: Any) -> int | Time | None:
    if type(value) is int and value < 1:
        raise ConfigError("must be 1 or more, or a time such as 10ep.")
    return value if value is None or type(value) is int else Time.parse(value)


def _wall_clock(value: Any) -> Time:
    time = Time(value, "sec") if type(value) is int else Time.parse(value)
    if time.unit != "sec":
        raise ConfigError("is a wall-clock time, such as 90s or 2m.")
    return time


def _globs(value: Any) -> list[str]:
    return validate(list[str], as_list(value))


def _task(spec: Any) -> Task | None:
    if inspect.isfunction(spec):
        raise ConfigError("is a function. Give your loss as Task(loss=...), or as Task(criterion=...).")
    return None if spec is None else TASKS.build(spec, Task)


def _dataset(spec: Any) -> Dataset:
    if spec is None or isinstance(spec, int | float) or (isinstance(spec, list) and not spec):
        raise ConfigError(f"expected a data set, such as 'digits', not {spec!r}.")
    return as_dataset(spec)


def with_torch_loader(dataset: Dataset) -> Dataset:
    kinds = type(dataset.data).__mro__ if type(dataset) is Examples else ()
    if not any(kind.__module__.startswith("torch.utils.data.") for kind in kinds):
        return dataset
    from ..interop.torch_data import TorchExamples  # late, since it imports torch

    return TorchExamples(**vars(dataset))


def _evaluators(value: Any) -> list[Evaluator]:
    specs = _evaluator_specs(value)
    evaluators: list[Evaluator] = []
    for index, spec in enumerate(specs):
        with at(*[index] * isinstance(value, list)):
            evaluator = _evaluator(spec)
            own = evaluator.dataset.label if isinstance(evaluator.dataset, ICL) else None
            label = evaluator.label or own or ("eval" if len(specs) == 1 else f"eval{index}")
            taken = ["train", *(earlier.label for earlier in evaluators)]
            require(label not in taken, "label", f"{label!r} is taken. Choose another.")
            evaluators.append(dataclasses.replace(evaluator, label=label))
    return evaluators


def _evaluator_specs(value: Any) -> list[Any]:
    def is_data(entry: Any) -> bool:  # an array of a pair, or one tokenised row
        ids: Any = entry.get("input_ids") if isinstance(entry, Mapping) else None
        return hasattr(entry, "__array__") or (hasattr(ids, "__len__") and np.ndim(ids[:1]) == 1)

    is_several = isinstance(value, list) and not any(map(is_data, value))
    return [] if value is None else value if is_several else [value]


def _is_evaluator(spec: Any) -> bool:
    return isinstance(spec, Mapping) and bool(dataset_key(spec) or isinstance(spec.get("label"), str))


def _evaluator(spec: Any) -> Evaluator:
    if _is_evaluator(spec):
        settings = validate_arguments(Evaluator, spec)
        require("dataset" in settings, "dataset", "is required beside a label.")
        spec = Evaluator(**settings)
    if not isinstance(spec, Evaluator):
        return Evaluator(_dataset(spec))
    require(spec.eval_batch_size is None or spec.eval_batch_size >= 1, "eval_batch_size", "must be above 0.")
    with at("eval_interval"):
        interval = None if spec.eval_interval is None else times(spec.eval_interval)
    with at("dataset"):
        return dataclasses.replace(spec, dataset=_dataset(spec.dataset), eval_interval=interval)


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "model": MODELS.parse,
    "task": _task,
    "train_dataset": _dataset,
    "val_dataset": _evaluators,
    "optimizer": lambda value: OPTIMIZERS.build(value, Optimizer | optax.GradientTransformation | optax.MultiSteps),
    "schedulers": lambda value: SCHEDULERS.build_all(value, Scheduler | Callable),
    "methods": lambda value: METHODS.build_all(value, Method),
    "callbacks": lambda value: CALLBACKS.build_all(value, Callback),
    "loggers": lambda value: LOGGERS.build_all(value, Logger),
    "parallelism": _parallelism,
    "activation_checkpointing": _checkpointing,
    "memory_limit": lambda value: None if value is None else parse_bytes(value),
    "save_filename": lambda value: None if value is None else check_filename(validate(str, value)),
    "save_grace_period": _wall_clock,
    "keep_best": _best,
    "keep_every": _every,
    "allow_changes": lambda value: ["*"] if value is True else _globs(value or None),
    "load_ignore_keys": _globs,
    "eval_interval": times,
    "log_interval": times,
    "save_interval": times,
}


def _write_key(key: str, spec: Any, value: Any) -> Any:
    if key == "train_dataset":
        return _write_dataset(spec, value)
    if key == "val_dataset":
        pairs = zip(_evaluator_specs(spec), value, strict=True)
        # No file can name the rows that `tune` sets aside, and the rest of their data set has been trained on.
        return [_write_evaluator(given, each) for given, each in pairs if not each.dataset.reserve.share]
    if key == "model" and isinstance(value, Component):
        return write_model(value)
    if key in LISTS:
        return [registry_of(key).plain(entry) for entry in as_list(spec)]
    if key in SINGLES:
        return registry_of(key).plain(spec)
    if key == "memory_limit":
        return spec
    return plain(dataclasses.asdict(value) if isinstance(value, Parallelism | Checkpointing | Best) else value)


def write_model(model: Component) -> dict[str, Any]:
    """Without the default of a size that the data may give, since written out it would overrule the data."""
    left_to_the_data = _SIZES - model.args.keys()
    return {model.name: {key: x for key, x in model.plain()[model.name].items() if key not in left_to_the_data}}


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return redact(value) if isinstance(value, str) and is_url(value) else value


def _write_dataset(spec: Any, dataset: Dataset) -> Any:
    """From the built one where a name leads back to it, since that holds absolute paths."""
    name = next(iter(spec), "") if isinstance(spec, Mapping) else spec
    imported = isinstance(name, str) and ":" in name
    return DATASETS.plain(spec if imported else dataset)


def _write_evaluator(spec: Any, evaluator: Evaluator) -> dict[str, Any]:
    if isinstance(spec, Evaluator):
        spec = spec.dataset
    elif _is_evaluator(spec):
        spec = spec[dataset_key(spec)]
    settings = {
        name: plain(value) for name, value in vars(evaluator).items() if name != "dataset" and value is not None
    }
    return {"dataset": _write_dataset(spec, evaluator.dataset), **settings}
