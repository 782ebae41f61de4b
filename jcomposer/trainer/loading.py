"""Models from a checkpoint alone. It imports no code that it names, unless asked to."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import optax
from flax import nnx

from ..checkpoint import Checkpoint, open_checkpoint
from ..checkpoint.finding import Source
from ..checkpoint.selection import Selection
from ..core.errors import JComposerError, JComposerWarning, at
from ..core.job import Job
from ..core.layout import Layout
from ..core.method import Method
from ..core.modes import set_mode
from ..core.step import Step
from ..core.task import Task
from ..core.timeline import Timeline
from ..core.validation import PYTHON_OBJECT
from ..data.conventions import with_heritage
from ..methods import METHODS
from ..models import MODELS, TASKS
from .assembly import from_class, model_source, task_for

__all__ = ["load_model", "rebuild_job", "rebuild_step", "refuse_foreign"]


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
    step = rebuild_step(checkpoint, model, methods, task, allow_imports, precision=checkpoint.manifest.precision)
    variables = checkpoint.variables(step.abstract_state.variables, Selection())
    rebuilt = step.program.job.skeleton.merge(variables, jax.random.key(checkpoint.manifest.config["seed"]))
    set_mode(rebuilt, train=False)
    return with_heritage(rebuilt, checkpoint.manifest.conventions, checkpoint.manifest.tokenizer)


def rebuild_job(checkpoint: Checkpoint, model: Any = None, *, allow_imports: bool = False) -> Job:
    """The run's model as shapes, for computing in float32. No weight is read."""
    with warnings.catch_warnings(action="ignore", category=JComposerWarning):  # of methods for 16 bits
        step = rebuild_step(checkpoint, model, None, None, allow_imports, precision="fp32")
    saved = {name: checkpoint.manifest.arrays[stored] for name, stored in checkpoint.manifest.weights.items()}
    job = step.program.job
    Selection().choose(saved, job.variables.params | job.variables.buffers, checkpoint.source)
    return job


def rebuild_step(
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
        refuse_foreign("model", manifest.model, allow_imports)
    if methods is None:
        refuse_foreign("methods", manifest.rewrites, allow_imports)
    with at("model"):
        model = MODELS.parse(manifest.model if model is None else from_class(model, manifest.model))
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


def refuse_foreign(key: str, spec: Any, allow_imports: bool) -> None:
    name = _foreign(spec)
    if name and name.startswith(PYTHON_OBJECT):
        way = (
            f"Name it, as in {key}=module:attribute."
            if key in ("task", "val_dataset")
            else f"Pass it from Python, as {key}=."
        )
        raise JComposerError(f"The run's {key} was {name}, which a checkpoint cannot hold. {way}")
    if name and not allow_imports:
        raise JComposerError(
            f"The run's {key} is {name}, and a checkpoint imports no code unasked. "
            "If you trust it, pass --allow-imports (allow_imports=True in Python)."
        )
