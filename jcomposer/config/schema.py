"""The keys of a config."""

import contextlib
import copy
import dataclasses
import enum
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from ..utils.errors import ConfigError, KeyPath, suggest
from ..utils.time import Time
from .composer.keys import RENAMED, TRANSLATED, turn_of

__all__ = [
    "KEYS",
    "Config",
    "Evaluator",
    "Provenance",
    "Role",
    "canonical_key",
    "dataset_key",
    "is_positive",
    "keys_with",
    "suggest_key",
]

T = TypeVar("T")


class Role(enum.Flag):
    """What a key takes part in, beside its own effect."""

    NONE = 0
    NAME = enum.auto()  # it changes what a run computes, and so its default name; the role of a plain field
    RESUME = enum.auto()  # a run goes on only under the same value
    SHARED = enum.auto()  # processes that differed in it would run other programs, or at other times
    EVAL = enum.auto()  # `jcomposer eval` may change it
    CONTROL = enum.auto()  # it says how to go on, and so is no change to the run


NONE, NAME, RESUME, SHARED, EVAL, CONTROL = (Role[name] for name in Role.__members__)


def setting(default: Any, role: Role = NAME, *, positive: bool = False) -> Any:
    """A field of `Config`. Each config gets its own copy of the default."""
    metadata = {"role": role, "positive": positive}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Provenance:
    """Where a config's keys were written, for error messages."""

    stem: str = "run"
    places: Mapping[KeyPath, str] = field(default_factory=dict)

    def place_of(self, path: KeyPath) -> str | None:
        """The place of the key itself, or else of the nearest one that holds it."""
        prefixes = (path[:length] for length in range(len(path), -1, -1))
        return next((self.places[prefix] for prefix in prefixes if prefix in self.places), None)

    def rewritten(self, path: KeyPath, place: str | None) -> "Provenance":
        kept = {key: old for key, old in self.places.items() if key[: len(path)] != path}
        return Provenance(self.stem, kept | {path: place or ""})


def _taking_composer_s_names(cls: type[T]) -> type[T]:
    native = cls.__init__

    @functools.wraps(native)
    def __init__(self: Any, **settings: Any) -> None:
        native(self, **{key: settings.pop(key) for key in (*KEYS, "provenance") if key in settings})
        for key in sorted(settings, key=turn_of):
            setattr(self, key, settings[key])

    cls.__init__ = __init__  # type: ignore[method-assign]
    return cls


@_taking_composer_s_names
@dataclass(kw_only=True, eq=False)
class Config:
    """A run's settings, to change and pass to `train`. `docs/config.md` describes each key."""

    run_name: str | None = setting(None, NONE)
    seed: int = setting(17, NAME | RESUME)
    composer_version: Literal["0.2", "0.3", "0.4", "0.5", "0.6", "0.7", "0.8"] | None = None

    model: Any = None
    task: Any = setting(None, NAME | RESUME | EVAL)
    tokenizer: str | None = setting(None, NAME | EVAL)
    train_dataset: Any = None
    val_dataset: Any = setting(None, NAME | EVAL)
    train_subset_num_batches: int | None = None
    eval_subset_num_batches: int | None = None

    batch_size: int | None = setting(None, NAME | RESUME, positive=True)
    eval_batch_size: int | None = setting(None, SHARED | EVAL, positive=True)
    microbatch_size: int | Literal["auto"] = setting("auto", NAME | SHARED, positive=True)
    microbatches: int | None = setting(None, positive=True)

    max_duration: Time | str | int | None = setting(None, NAME | SHARED)
    scale_schedule_ratio: float = setting(1.0, NAME | SHARED, positive=True)
    replan: bool = setting(False, CONTROL)
    eval_interval: Any = setting("1ep", SHARED)
    eval_first: bool = setting(False, SHARED)
    log_interval: Any = setting("20ba", SHARED)

    optimizer: Any = setting({"decoupled_sgdw": {"lr": 0.1}}, NAME | RESUME)
    schedulers: Any = setting([], NAME | RESUME)
    step_schedulers_every_batch: bool = setting(True, NAME | RESUME)
    methods: Any = setting([])
    freeze: str | list[str] | None = None
    grad_clip_norm: float | None = None

    device: Literal["auto", "cpu", "gpu"] = setting("auto", EVAL)
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8", "amp", "amp_bf16", "amp_fp16", "amp_fp8"] = setting(
        "auto", NAME | EVAL
    )
    parallelism: Any = setting({}, SHARED | EVAL)
    parallelism_config: Any = None
    fsdp_config: Any = None
    tp_config: Any = None
    activation_checkpointing: Any = setting("auto", SHARED)
    scan_layers: bool | Literal["auto"] = setting("auto", SHARED)
    memory_limit: str | int | None = setting(None, NONE)
    dist_timeout: int = setting(300, NONE, positive=True)
    deterministic: bool = False
    fast_paths: bool = setting(True, NAME | SHARED | EVAL)
    tune_allocator: bool = setting(True, NONE)
    compile_cache: bool = setting(True, EVAL)

    run_dir: str | Path | None = setting(None, NONE)
    save_folder: str | Path | None = setting(None, NONE)
    save_interval: Any = setting(["1ep", "30m"], SHARED)
    save_filename: str | None = setting(None, NONE)
    save_weights_only: bool = setting(False, SHARED)
    save_grace_period: Any = setting("2m", NONE)
    keep_last: int | None = setting(2, NONE)
    keep_best: Any = setting(None, SHARED)
    keep_every: Any = setting(None, SHARED)
    autoresume: bool = setting(True, CONTROL)
    allow_changes: Any = setting(False, CONTROL)
    load_path: str | Path | None = None
    load_weights_only: bool = False
    load_strict_model_weights: bool = True
    load_ignore_keys: Any = setting([])

    callbacks: Any = setting([])
    loggers: Any = setting(["progress_bar"], NONE)

    provenance: Provenance = field(default=Provenance(), repr=False)

    def __getattr__(self, key: str) -> Any:
        """Composer's names, such as `algorithms`, read too."""
        if key not in RENAMED:
            raise AttributeError(f"A config has no key '{key}'. {suggest(key, KEYS)}")
        return getattr(self, RENAMED[key])

    def __setattr__(self, key: str, value: Any) -> None:
        if key == "provenance" or "provenance" not in vars(self):
            super().__setattr__(key, value)
        else:
            from .overrides import with_overrides  # which builds on this module

            vars(self).update(vars(with_overrides(self, {key: value})))

    def set_datadir(self, datadir: str | Path) -> None:
        """Points the data sets at this folder."""
        self.datadir = datadir

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in KEYS}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.to_dict() == other.to_dict()

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Adds file and line to any `ConfigError` raised inside."""
        try:
            yield
        except ConfigError as error:
            error.origin = error.origin or self.provenance.place_of(error.path)
            raise


_METADATA = {field.name: field.metadata for field in dataclasses.fields(Config) if field.name != "provenance"}
KEYS = tuple(_METADATA)


def keys_with(role: Role) -> tuple[str, ...]:
    return tuple(key for key in KEYS if role in _METADATA[key].get("role", NAME))


def is_positive(key: str) -> bool:
    return _METADATA[key].get("positive", False)


def suggest_key(key: str, known: Iterable[str]) -> str:
    """The nearest, or else where to find them, since they are too many to list."""
    hint = suggest(key, known)
    return hint if hint.endswith("?") else "`jcomposer config digits` shows them all, such as optimizer.lr."


def canonical_key(key: str) -> str:
    """One of `KEYS`, or one of Composer's that is translated into some."""
    if key not in (known := [*KEYS, *RENAMED, *TRANSLATED]):
        raise ConfigError(f"is not a known key. {suggest_key(key, known)}", (key,))
    return RENAMED.get(key, key)


@dataclass(frozen=True, eq=False)
class Evaluator:
    """An entry of `val_dataset` with settings of its own. Those left out are the run's.

    Attributes:
        label: Its results are logged as `metrics/<label>/<name>`.
        metric_names: Regular expressions that pick among the task's metrics.
        metrics: Metrics in place of the task's.
    """

    dataset: Any
    label: str | None = None
    metric_names: Sequence[str] | None = None
    metrics: Mapping[str, Any] | None = None
    eval_batch_size: int | None = None
    eval_interval: Any = None

    renamed: ClassVar[dict[str, str]] = {
        "eval_dataset": "dataset",
        "dataloader": "dataset",
    }


def dataset_key(spec: Any) -> str | None:
    """Under which of its spellings an evaluator that is written as a dict has its data set."""
    keys = spec if isinstance(spec, Mapping) else ()
    return next((key for key in keys if Evaluator.renamed.get(key, key) == "dataset"), None)
