"""The keys of a config."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from ..core.errors import ConfigError, KeyPath, suggest
from ..core.time import Time
from .composer.keys import RENAMED, TRANSLATED, turn_of

__all__ = ["KEYS", "Config", "Evaluator", "Provenance", "canonical_key", "dataset_key", "suggest_key"]

T = TypeVar("T")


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

    run_name: str | None = None
    seed: int = 17
    composer_version: Literal["0.2", "0.3", "0.4", "0.5", "0.6", "0.7", "0.8"] | None = None

    model: Any = None
    task: Any = None
    tokenizer: str | None = None
    train_dataset: Any = None
    val_dataset: Any = None
    train_subset_num_batches: int | None = None
    eval_subset_num_batches: int | None = None

    batch_size: int | None = None
    eval_batch_size: int | None = None
    microbatch_size: int | Literal["auto"] = "auto"
    microbatches: int | None = None

    max_duration: Time | str | int | None = None
    scale_schedule_ratio: float = 1.0
    replan: bool = False
    eval_interval: Any = "1ep"
    eval_first: bool = False
    log_interval: Any = "20ba"

    optimizer: Any = field(default_factory=lambda: {"decoupled_sgdw": {"lr": 0.1}})
    schedulers: Any = field(default_factory=list)
    step_schedulers_every_batch: bool = True
    methods: Any = field(default_factory=list)
    grad_clip_norm: float | None = None

    device: Literal["auto", "cpu", "gpu"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16", "amp", "amp_bf16", "amp_fp16"] = "auto"
    parallelism: Any = field(default_factory=dict)
    parallelism_config: Any = None
    fsdp_config: Any = None
    tp_config: Any = None
    activation_checkpointing: Any = False
    scan_layers: bool | Literal["auto"] = "auto"
    memory_limit: str | int | None = None
    dist_timeout: int = 300
    deterministic: bool = False
    fast_paths: bool = True
    tune_allocator: bool = True
    compile_cache: bool = True

    run_dir: str | Path | None = None
    save_folder: str | Path | None = None
    save_interval: Any = field(default_factory=lambda: ["1ep", "30m"])
    save_filename: str | None = None
    save_weights_only: bool = False
    save_grace_period: Any = "2m"
    keep_last: int | None = 2
    keep_best: Any = None
    keep_every: Any = None
    autoresume: bool = True
    allow_changes: Any = False
    load_path: str | Path | None = None
    load_weights_only: bool = False
    load_strict_model_weights: bool = True
    load_ignore_keys: Any = field(default_factory=list)

    callbacks: Any = field(default_factory=list)
    loggers: Any = field(default_factory=lambda: ["progress_bar"])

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


KEYS = tuple(field.name for field in dataclasses.fields(Config) if field.name != "provenance")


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
        "batch_size": "eval_batch_size",
        "interval": "eval_interval",
    }


def dataset_key(spec: Any) -> str | None:
    """Under which of its spellings an evaluator that is written as a dict has its data set."""
    keys = spec if isinstance(spec, Mapping) else ()
    return next((key for key in keys if Evaluator.renamed.get(key, key) == "dataset"), None)
