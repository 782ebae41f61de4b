"""`jcomposer eval`: the evaluators' results for a checkpoint or a pretrained model, with no run around them."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import optax

from ..checkpoint import Checkpoint, open_checkpoint
from ..checkpoint.finding import Source
from ..checkpoint.selection import Selection
from ..config import Config, load, with_overrides
from ..config.resolve import resolve
from ..core.errors import ConfigError, JComposerError, at, require, warn
from ..core.interop import interop
from ..core.step import Step
from ..core.timeline import Timeline
from ..core.variables import Variables
from ..data.datasets import DATASETS, as_dataset
from ..parallel import initialize, make_layout
from ..parallel.mesh import devices_of
from ..storage import Location
from .assembly import model_source, task_for
from .evaluators import examiner_for
from .loading import rebuild_step, refuse_foreign
from .pretrained import check_head
from .process import use_compile_cache
from .session import Result

__all__ = ["evaluate", "evaluate_with"]

# What an evaluation may change. The other keys describe the training, which is over.
_EVAL_KEYS = (
    *("val_dataset", "eval_batch_size", "task", "tokenizer"),
    *("device", "precision", "parallelism", "fast_paths", "compile_cache"),
)
_NAME_THE_DATA = ("val_dataset", "eval_dataloader", "evaluators")
_ROWS_WITHOUT_A_RUN = 8


def evaluate(source: Source | Result, *, allow_imports: bool = False, **overrides: Any) -> dict[str, float]:
    """The results on the run's evaluators, or those that `overrides` set. It writes nothing.

    Args:
        source: A run, its folder or a checkpoint; or a model's name on the hub, or a folder in its layout.
        allow_imports: Whether to import the `module:attribute` names in the checkpoint.
        **overrides: Config keys or dotted paths, as for `train`.
    """
    source = source.run_dir if isinstance(source, Result) else source
    if not isinstance(source, str | os.PathLike | Location):
        raise JComposerError(
            "evaluate takes a run, a checkpoint or a name. For a model, use Trainer(model=...).eval()."
        )
    return evaluate_with(source, overrides.items(), allow_imports=allow_imports)


def evaluate_with(source: Source, overrides: Iterable[tuple[str, Any]], *, allow_imports: bool) -> dict[str, float]:
    """For the command line, where a path may come twice, or have any name."""
    world, overrides = initialize(), list(overrides)
    hub = interop("pretrained").find_pretrained(source)
    checkpoint = None if hub else open_checkpoint(source)
    config = _config(checkpoint, hub, overrides, allow_imports)
    if config.compile_cache:
        use_compile_cache()
    with at("parallelism"):
        layout = make_layout(config.parallelism, devices=devices_of(config.device))
    options: dict[str, Any] = {"precision": config.precision, "fast_paths": config.fast_paths, "layout": layout}
    options["deterministic"] = config.deterministic
    if checkpoint:
        count = checkpoint.manifest.microbatches
        step = rebuild_step(checkpoint, None, None, config.task, allow_imports, microbatches=count, **options)
        variables = checkpoint.variables(step.abstract_state.variables, Selection())
    else:
        step, variables = _pretrained(hub, config, options)
    seed: Any = layout.distribute(np.uint32(config.seed))
    results: dict[str, float] = {}
    trained = checkpoint.manifest.conventions if checkpoint else hub.conventions
    has_new_data = any(path.startswith(_NAME_THE_DATA) for path, _ in overrides)
    seen = _trained_on(checkpoint.manifest.config, config) if checkpoint and has_new_data else None
    for examiner in [examiner_for(each, config, step.program, world, trained, seen) for each in config.val_dataset]:
        results |= examiner(variables, seed)
    return results


def _config(checkpoint: Checkpoint | None, hub: Any, overrides: list[tuple[str, Any]], allow_imports: bool) -> Config:
    if checkpoint:
        saved = checkpoint.manifest.config | {
            "device": "auto",
            "parallelism": {},
            "precision": checkpoint.manifest.precision,
        }
    else:
        saved = {"batch_size": _ROWS_WITHOUT_A_RUN, "tokenizer": hub.address if hub.is_language_model else None}
    config = with_overrides(load(saved), overrides)
    for path, _ in overrides:
        if (key := path.partition(".")[0]) not in (*_EVAL_KEYS, *_NAME_THE_DATA, "datadir"):
            raise ConfigError(f"has no effect on an evaluation. These have: {', '.join(_EVAL_KEYS)}.", (key,))
        if path == "datadir":
            follows = with_overrides(config, {"datadir": "elsewhere"}).val_dataset != config.val_dataset
            require(follows, "datadir", "changes no data set for evaluation. Set val_dataset's own folder or files.")
    replaced = {"val_dataset" if path in _NAME_THE_DATA else path for path, _ in overrides}
    for key in {"task", "val_dataset"} - replaced:
        refuse_foreign(key, saved.get(key), allow_imports)
    config = dataclasses.replace(resolve(config, _EVAL_KEYS).config, eval_interval=[])
    if not config.val_dataset:
        raise ConfigError("the run has none. Name one, as in val_dataset=digits.", ("val_dataset",))
    settings = {path.rpartition(".")[2] for path in replaced}
    if settings & {"datadir", "files"} and not settings & {"val_fraction", "val_dataset"}:
        _warn_of_fractions(config)
    return config


def _trained_on(saved: Mapping[str, Any], config: Config) -> Any:
    """The run's training data, where an evaluator takes a part of the same local files."""

    def place(dataset: Any) -> Any:
        return getattr(dataset, "datadir", None) or getattr(dataset, "files", None)

    for name, args in saved["train_dataset"].items() if isinstance(saved["train_dataset"], dict) else ():
        if DATASETS.built_in(name) and "val_fraction" in args:
            with contextlib.suppress(JComposerError), warnings.catch_warnings(action="ignore"):  # it may be gone
                own = as_dataset({name: args}).for_model(saved.get("tokenizer"), masked=False)
                if "://" not in str(files := place(own)) and files in [place(x.dataset) for x in config.val_dataset]:
                    return own.source(saved["seed"], training=True)
    return None


def _warn_of_fractions(config: Config) -> None:
    """Right for data that has only moved, and a surprise for a new test set."""
    if fraction := next(filter(None, (getattr(each.dataset, "val_fraction", 0) for each in config.val_dataset)), None):
        warn(f"As in the run, only {fraction:g} of the data is scored. For all, set val_dataset.val_fraction=null.")


def _pretrained(hub: Any, config: Config, options: dict[str, Any]) -> tuple[Step, Variables]:
    if (weights := hub.weights()).fresh:
        raise JComposerError(f"{hub.name} has no weights for {weights.fresh[0]}. Fine-tune it first.")
    with at("val_dataset"):
        sets = [
            each.dataset.for_model(config.tokenizer, hub.is_masked).following(hub.conventions, training=False)
            for each in config.val_dataset
            if hub.own_classes
        ]
        loaders = [dataset.loader(1, config.seed, training=False) for dataset in sets]
    for dataset, loader in zip(sets, loaders, strict=True):
        check_head(hub, dataset, loader.source)
    if hub.is_language_model:
        sample = {"input_ids": (ids := np.zeros((1, 2), np.int32)), "labels": ids[:, 0] if hub.own_classes else ids}
    else:
        sample, options = loaders[0].sample(), options | {"prepare": loaders[0].source.prepare}
    model, task = model_source(hub.component), task_for(hub.component, config.task)
    step = Step(model, task, optax.identity(), [], Timeline(), sample=sample, **options)
    return step, weights.first_state(step, config.seed, Selection()).variables
