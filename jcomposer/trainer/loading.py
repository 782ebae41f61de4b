"""Models and evaluations from a checkpoint alone. It imports no code that it names, unless asked to."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from ..checkpoint import Checkpoint, open_checkpoint
from ..checkpoint.finding import Source
from ..checkpoint.selection import Selection
from ..config import load, with_overrides
from ..config.resolve import resolve
from ..core.errors import ConfigError, JComposerError, JComposerWarning, at
from ..core.job import Job
from ..core.layout import Layout
from ..core.method import Method
from ..core.step import Step
from ..core.task import Task
from ..core.timeline import Timeline
from ..core.validation import PYTHON_OBJECT
from ..methods import METHODS
from ..models import MODELS, TASKS
from ..parallel import initialize, make_layout
from .assembly import model_source, task_for
from .evaluators import examiner_for
from .process import use_compile_cache

__all__ = ["evaluate", "load_model", "rebuild_job"]

# What an evaluation may change. The other keys describe the training, which is over.
_EVAL_KEYS = (
    "val_dataset",
    "eval_batch_size",
    "task",
    "precision",
    "parallelism",
    "fast_paths",
    "compile_cache",
)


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
    step = _rebuild(checkpoint, model, methods, task, allow_imports, precision=checkpoint.manifest.precision)
    variables = checkpoint.variables(step.abstract_state.variables)
    rebuilt = step.program.job.skeleton.merge(variables, jax.random.key(checkpoint.manifest.config["seed"]))
    rebuilt.eval()
    return rebuilt


def rebuild_job(checkpoint: Checkpoint, model: Any = None, *, allow_imports: bool = False) -> Job:
    """The run's model as shapes, for computing in float32. No weight is read."""
    with warnings.catch_warnings(action="ignore", category=JComposerWarning):  # of methods for 16 bits
        step = _rebuild(checkpoint, model, None, None, allow_imports, precision="fp32")
    saved = {name: checkpoint.manifest.arrays[stored] for name, stored in checkpoint.manifest.weights.items()}
    job = step.program.job
    Selection().choose(saved, job.variables.params | job.variables.buffers, checkpoint.source)
    return job


def evaluate(
    source: Source, overrides: Iterable[tuple[str, Any]] = (), *, allow_imports: bool = False
) -> dict[str, float]:
    """A checkpoint's results on its run's evaluators, or those that `overrides` set. It writes nothing."""
    world = initialize()
    checkpoint, overrides = open_checkpoint(source), list(overrides)
    manifest = checkpoint.manifest
    saved = manifest.config | {"parallelism": {}, "precision": manifest.precision}
    config = with_overrides(load(saved), overrides)
    for path, _ in overrides:
        if (key := path.partition(".")[0]) not in _EVAL_KEYS:
            raise ConfigError(f"has no effect on an evaluation. These have: {', '.join(_EVAL_KEYS)}.", (key,))
    for key in {"task", "val_dataset"} - {path for path, _ in overrides}:
        _refuse_foreign(key, saved[key], allow_imports)
    config = dataclasses.replace(resolve(config, _EVAL_KEYS).config, eval_interval=[])
    if not config.val_dataset:
        raise ConfigError("the run has none. Name one, as in val_dataset=digits.", ("val_dataset",))
    if config.compile_cache:
        use_compile_cache()
    with at("parallelism"):
        layout = make_layout(config.parallelism)
    options = {
        "precision": config.precision,
        "fast_paths": config.fast_paths,
        "microbatches": manifest.microbatches,
    }
    step = _rebuild(checkpoint, None, None, config.task, allow_imports, layout=layout, **options)
    variables = checkpoint.variables(step.abstract_state.variables)
    seed: Any = layout.distribute(np.uint32(config.seed))
    results: dict[str, float] = {}
    for evaluator in config.val_dataset:
        results |= examiner_for(evaluator, config, step.program, world)(variables, seed)
    return results


def _rebuild(
    checkpoint: Checkpoint,
    model: Any,
    methods: Iterable[Method] | None,
    task: Task | None,
    allow_imports: bool,
    layout: Layout | None = None,
    **options: Any,
) -> Step:
    manifest = checkpoint.manifest
    if task is None and manifest.config["task"] and not _foreign(manifest.config["task"]):
        task = TASKS.build(manifest.config["task"], Task)
    if model is None:
        _refuse_foreign("model", manifest.model, allow_imports)
    if methods is None:
        _refuse_foreign("methods", manifest.rewrites, allow_imports)
    with at("model"):
        model = MODELS.parse(manifest.model if model is None else model)
    built = METHODS.build_all(manifest.rewrites if methods is None else list(methods), Method)
    return Step(
        model_source(model),
        task_for(model, task),
        optax.identity(),
        [method for method in built if method.overrides("rewrite")],
        Timeline.from_dict(manifest.timeline),
        sample=manifest.sample_shapes(),
        layout=layout,
        **options,
    )


def _foreign(spec: Any) -> str | None:
    """The first name in `spec` that is not built in: an import string, or the mark of a Python object."""
    if isinstance(spec, str):
        is_import = spec.count(":") == 1 and all(part.isidentifier() for part in spec.replace(":", ".").split("."))
        return spec if is_import or spec.startswith(PYTHON_OBJECT) else None
    inner = [*spec, *spec.values()] if isinstance(spec, Mapping) else spec if isinstance(spec, list) else []
    return next(filter(None, map(_foreign, inner)), None)


def _refuse_foreign(key: str, spec: Any, allow_imports: bool) -> None:
    name = _foreign(spec)
    if name and name.startswith(PYTHON_OBJECT):
        way = f"Name it, as in {key}=module:attribute." if key in _EVAL_KEYS else f"Pass it from Python, as {key}=."
        raise JComposerError(f"The run's {key} was {name}, which a checkpoint cannot hold. {way}")
    if name and not allow_imports:
        raise JComposerError(
            f"The run's {key} is {name}, and a checkpoint imports no code unasked. "
            "If you trust it, pass --allow-imports (allow_imports=True in Python)."
        )
