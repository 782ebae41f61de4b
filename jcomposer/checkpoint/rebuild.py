"""A run's model from its manifest alone. No code that it names is imported, unless that is allowed."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..core.model.abstract_model import AbstractModel
from ..core.model.job import Job
from ..core.step.method import Method
from ..core.task.task import Task
from ..core.timeline.timeline import Timeline
from ..methods import METHODS
from ..models import MODELS, TASKS
from ..models.building import from_class, model_source, task_for
from ..utils.errors import JComposerError, JComposerWarning, at
from ..utils.validation import PYTHON_OBJECT
from .manifest import Manifest
from .reader import Checkpoint
from .selection import Selection

__all__ = ["rebuild_job", "rebuild_model", "refuse_foreign"]


def rebuild_model(
    manifest: Manifest,
    model: Any = None,
    methods: Iterable[Method] | None = None,
    task: Task | None = None,
    *,
    allow_imports: bool = False,
    convert: Callable[[Any], Any] = lambda model: model,
    **options: Any,
) -> AbstractModel:
    """`model`, `methods` and `task` stand for those that a manifest cannot hold. `options` are those of `Step`.

    `convert` turns another library's model into a Flax one.
    """
    if task is None and manifest.config["task"] and not _foreign(manifest.config["task"]):
        task = TASKS.build(manifest.config["task"], Task)
    if model is None:
        refuse_foreign("model", manifest.model, allow_imports)
    if methods is None:
        refuse_foreign("methods", manifest.rewrites, allow_imports)
    with at("model"):
        model = convert(MODELS.parse(manifest.model if model is None else from_class(model, manifest.model)))
    built = METHODS.build_all(manifest.rewrites if methods is None else list(methods), Method)
    rewrites = [method for method in built if method.overrides("rewrite")]
    timeline, sample = Timeline.from_dict(manifest.timeline), manifest.sample_shapes()
    task = task_for(model, task, sample)
    return AbstractModel.trace(model_source(model), task, rewrites, timeline, sample=sample, **options)


def rebuild_job(checkpoint: Checkpoint, model: Any = None, **options: Any) -> Job:
    """The run's model as shapes, for computing in float32. No weight is read."""
    with warnings.catch_warnings(action="ignore", category=JComposerWarning):  # of methods for 16 bits
        job = rebuild_model(checkpoint.manifest, model, precision="fp32", **options).job
    saved = {name: checkpoint.manifest.arrays[stored] for name, stored in checkpoint.manifest.weights.items()}
    Selection().choose(saved, job.variables.params | job.variables.buffers, checkpoint.source)
    return job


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
            f"The run's {key} is {name}, and loading a checkpoint imports no code unless you allow it. "
            "If you trust it, pass --allow-imports (allow_imports=True in Python)."
        )


def _foreign(spec: Any) -> str | None:
    """The first name in `spec` that is not built in: an import string, or the mark of a Python object."""
    if isinstance(spec, str):
        is_import = spec.count(":") == 1 and all(part.isidentifier() for part in spec.replace(":", ".").split("."))
        return spec if is_import or spec.startswith(PYTHON_OBJECT) else None
    if isinstance(spec, Mapping) and isinstance(code := spec.get("trust_remote_code"), str):
        return f"defined by the code of {code}"
    inner = [*spec, *spec.values()] if isinstance(spec, Mapping) else spec if isinstance(spec, list) else []
    return next(filter(None, map(_foreign, inner)), None)
