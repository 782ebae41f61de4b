"""A checkpoint or a pretrained model, loaded or evaluated with no run around it."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from ..checkpoint import Checkpoint, open_checkpoint
from ..checkpoint.finding import Source
from ..checkpoint.rebuild import rebuild_model, refuse_foreign
from ..checkpoint.selection import Selection
from ..config import load, with_overrides
from ..config.resolve import RunConfig, resolve
from ..config.schema import Role, keys_with
from ..core.model.abstract_model import AbstractModel
from ..core.model.modes import set_mode
from ..core.model.reference import REFERENCE, drop_reference
from ..core.model.variables import Variables
from ..core.step.method import Method
from ..core.task.task import Task
from ..core.timeline.timeline import Timeline
from ..data.conventions import (
    Heritage,
    with_heritage,
)
from ..data.datasets import DATASETS, as_dataset
from ..interop.bases import with_base
from ..interop.hub_modules import Loaded
from ..interop.pretrained import Pretrained, find_pretrained
from ..interop.torch_models import around, as_flax
from ..models.building import model_source, task_for
from ..parallel import initialize, make_layout
from ..parallel.mesh import devices_of
from ..storage import Location
from ..utils.errors import ConfigError, JComposerError, at, require, warn
from .evaluators import eval_runner_for
from .heads import check_head
from .process import use_compile_cache
from .results import Result

__all__ = ["EvalModel", "evaluate", "evaluate_with", "load_model"]

_NAME_THE_DATA = ("val_dataset", "eval_dataloader", "evaluators")
_ROWS_WITHOUT_A_RUN = 8


class EvalModel(NamedTuple):
    """A model with its weights and what they expect of their data. It has no optimizer and no folder."""

    abstract: AbstractModel
    variables: Variables
    heritage: Heritage

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, *own: Any, **options: Any) -> "EvalModel":
        """The other arguments are those of `rebuild_model`."""
        manifest = checkpoint.manifest
        abstract = rebuild_model(manifest, *own, convert=as_flax, **options)
        variables = with_base(checkpoint).variables(abstract.variables, Selection())
        return cls(abstract, variables, Heritage(manifest.conventions, manifest.tokenizer))

    @classmethod
    def from_hub(cls, hub: Pretrained, config: RunConfig, **options: Any) -> "EvalModel":
        """Its inputs are shaped as those of the config's evaluators."""
        if (weights := hub.load(config.seed) if hub.is_module else hub.weights()).fresh:
            raise JComposerError(f"{hub.name} has no weights for {weights.fresh[0]}. Fine-tune it first.")
        with at("val_dataset"):
            sets = [
                each.dataset.for_model(config.tokenizer, hub.is_masked)
                .for_task(config.task)
                .following(hub.conventions, training=False)
                for each in config.val_dataset
                if hub.own_classes or hub.is_module
            ]
            loaders = [dataset.loader(1, config.seed, training=False) for dataset in sets]
        for dataset, loader in zip(sets, loaders, strict=True):
            check_head(hub, dataset, loader.source)
        if hub.is_language_model and not hub.is_module:
            sample = {"input_ids": (ids := np.zeros((1, 2), np.int32)), "labels": ids[:, 0] if hub.own_classes else ids}
        else:
            sample, options = loaders[0].sample(), options | {"prepare": loaders[0].source.prepare}
        model = around(weights.module) if isinstance(weights, Loaded) else hub.component
        task = task_for(model, config.task, sample)
        abstract = AbstractModel.trace(model_source(model), task, [], Timeline(), sample=sample, **options)
        variables = abstract.init(
            config.seed, **{} if isinstance(weights, Loaded) else weights.read(abstract, Selection())
        )
        return cls(abstract, variables, Heritage(hub.conventions, config.tokenizer))

    def module(self, seed: int) -> nnx.Module:
        """The Flax model, in eval mode."""
        model = self.abstract.job.skeleton.merge(self.variables, jax.random.key(seed))
        set_mode(model, train=False)
        drop_reference(model)
        return with_heritage(model, *self.heritage)


def load_model(
    source: Source,
    model: Any = None,
    *,
    methods: Iterable[Method] | None = None,
    task: Task | None = None,
    allow_imports: bool = False,
) -> nnx.Module:
    """The trained model in eval mode, with its rewrites applied and its weights to evaluate.

    Args:
        source: A run's folder, for its newest checkpoint, or a checkpoint's, or an archive. Each may be a URL.
        model: Your own model as it was passed to `train`. It is left as it is.
        methods: The run's methods, if one of your own rewrote the model.
        task: The run's task, if a rewrite needs it to call the model.
        allow_imports: Whether to import the `module:attribute` names that the checkpoint holds.
    """
    checkpoint = open_checkpoint(getattr(source, "run_dir", source))
    options = {"allow_imports": allow_imports, "precision": checkpoint.manifest.precision}
    loaded = EvalModel.from_checkpoint(checkpoint, model, methods, task, **options)
    return loaded.module(checkpoint.manifest.config["seed"])


def evaluate(source: Source | Result, *, allow_imports: bool = False, **overrides: Any) -> dict[str, float]:
    """The results on the run's evaluators, or those that `overrides` set. It writes nothing.

    Args:
        source: A run, its folder or a checkpoint; or a model's name on the hub, or a folder in its layout.
        allow_imports: Whether to import the `module:attribute` names in the checkpoint.
        **overrides: RunConfig keys or dotted paths, as for `train`.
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
    hub = find_pretrained(source)
    checkpoint = None if hub else open_checkpoint(source)
    config = _config(checkpoint, hub, overrides, allow_imports)
    lacks_reference = not (checkpoint and REFERENCE in checkpoint.manifest.layers)
    problem = "compares a model with its first weights, which only a run of that task keeps. Evaluate such a run."
    require(not (config.task and config.task.needs_reference and lacks_reference), "task", problem)
    if config.compile_cache:
        use_compile_cache()
    with at("parallelism"):
        layout = make_layout(config.parallelism, devices=devices_of(config.device))
    options: dict[str, Any] = {"precision": config.precision, "fast_paths": config.fast_paths, "layout": layout}
    options["deterministic"] = config.deterministic
    if checkpoint:
        options |= {"allow_imports": allow_imports, "microbatches": checkpoint.manifest.microbatches}
        model = EvalModel.from_checkpoint(checkpoint, None, None, config.task, **options)
    else:
        assert hub
        model = EvalModel.from_hub(hub, config, **options)
    has_new_data = any(path.startswith(_NAME_THE_DATA) for path, _ in overrides)
    seen = _trained_on(checkpoint.manifest.config, config) if checkpoint and has_new_data else None
    learnt = model.heritage.conventions
    eval_runners = [eval_runner_for(each, config, model.abstract, world, learnt, seen) for each in config.val_dataset]
    seed: Any = layout.distribute(np.uint32(config.seed))
    return {key: value for runner in eval_runners for key, value in runner(model.variables, seed).items()}


def _config(
    checkpoint: Checkpoint | None, hub: Any, overrides: list[tuple[str, Any]], allow_imports: bool
) -> RunConfig:
    if checkpoint:
        saved = checkpoint.manifest.config | {
            "device": "auto",
            "parallelism": {},
            "precision": checkpoint.manifest.precision,
        }
    else:
        saved = {"batch_size": _ROWS_WITHOUT_A_RUN, "tokenizer": hub.address if hub.is_language_model else None}
    given, keys = with_overrides(load(saved), overrides), keys_with(Role.EVAL)
    for path, _ in overrides:
        if (key := path.partition(".")[0]) not in (*keys, *_NAME_THE_DATA, "datadir"):
            raise ConfigError(f"cannot be changed for an evaluation. You can change: {', '.join(keys)}.", (key,))
        if path == "datadir":
            follows = with_overrides(given, {"datadir": "elsewhere"}).val_dataset != given.val_dataset
            require(follows, "datadir", "changes no data set for evaluation. Set val_dataset's own folder or files.")
    replaced = {"val_dataset" if path in _NAME_THE_DATA else path for path, _ in overrides}
    for key in {"task", "val_dataset"} - replaced:
        refuse_foreign(key, saved.get(key), allow_imports)
    config = dataclasses.replace(resolve(given, keys), eval_interval=[])
    if not config.val_dataset:
        raise ConfigError("the run has none. Name one, as in val_dataset=digits.", ("val_dataset",))
    settings = {path.rpartition(".")[2] for path in replaced}
    if settings & {"datadir", "files"} and not settings & {"val_fraction", "val_dataset"}:
        _warn_of_fractions(config)
    return config


def _trained_on(saved: Mapping[str, Any], config: RunConfig) -> Any:
    """The run's training data, where an evaluator takes a part of the same local files."""

    def place(dataset: Any) -> Any:
        return getattr(dataset, "datadir", None) or getattr(dataset, "files", None)

    for name, args in saved["train_dataset"].items() if isinstance(saved["train_dataset"], dict) else ():
        if DATASETS.built_in(name) and "val_fraction" in args:
            with contextlib.suppress(JComposerError), warnings.catch_warnings(action="ignore"):  # it may be gone
                own = as_dataset({name: args}).for_model(saved.get("tokenizer"), masked=False).for_task(config.task)
                if "://" not in str(files := place(own)) and files in [place(x.dataset) for x in config.val_dataset]:
                    return own.source(saved["seed"], training=True)
    return None


def _warn_of_fractions(config: RunConfig) -> None:
    """Right for data that has only moved, and a surprise for a new test set."""
    if fraction := next(filter(None, (getattr(each.dataset, "val_fraction", 0) for each in config.val_dataset)), None):
        warn(f"As in the run, only {fraction:g} of the data is scored. For all, set val_dataset.val_fraction=null.")
