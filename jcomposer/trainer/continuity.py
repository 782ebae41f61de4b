"""Whether a saved run may go on under today's config, and on which timeline."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import flax
import jax
import optax

from ..checkpoint import Checkpoint
from ..config import Config
from ..core.errors import ConfigError, JComposerError
from ..core.program import Program
from ..core.timeline import Timeline
from ..core.validation import PYTHON_OBJECT
from ..data import Loader
from ..optim import plan_schedule

__all__ = ["check_same_run", "code_fingerprint", "continued_timeline", "identity_of"]

_SETTINGS = ("seed", "batch_size", "task", "optimizer", "schedulers", "step_schedulers_every_batch")
_LOCATIONS = ("datadir", "download", "files")  # the data may move, since its content is compared
_ADVICE = "Change that back, choose another run_name or run_dir, or pass --restart (restart=True in Python)."


def identity_of(written: Mapping[str, Any], model: Any, loader: Loader) -> dict[str, Any]:
    """What decides the course of the training, apart from its length."""
    dataset = written["train_dataset"]
    settings = next(iter(dataset.values())) if isinstance(dataset, dict) else {}
    settings = {key: value for key, value in settings.items() if key not in _LOCATIONS}
    order = {"shuffle": loader.shuffle, "drop_last": loader.plan.drop_last, "content": loader.source.fingerprint()}
    methods: list[Any] = [{spec: {}} if isinstance(spec, str) else spec for spec in written["methods"]]
    return {key: written[key] for key in _SETTINGS} | {
        "model": model,
        "methods": {name: args for spec in methods for name, args in spec.items()},
        "train_dataset": settings | order,
    }


def code_fingerprint(program: Program, identity: Mapping[str, Any]) -> dict[str, str]:
    """What the user's own model, loss and optimizer compute, by the library versions that traced them."""
    if not re.search(rf'{PYTHON_OBJECT}|"[\w.]+:\w+"', json.dumps(identity)):
        return {}
    job = program.job

    def compute(variables: Any, batch: Any, key: jax.Array) -> Any:
        model = job.skeleton.merge(variables, key)
        model.train()
        params, optimizer = variables.params, program.optimizer
        return job.task.losses(model, batch, key), optimizer.update(params, optimizer.init(params), params)

    text = str(jax.make_jaxpr(compute)(job.variables, job.batch, jax.eval_shape(jax.random.key, 0)))
    digest = hashlib.sha256(re.sub(r"0x[0-9a-f]+| at [^\s\]]+:\d+", "", text).encode()).hexdigest()[:12]
    return {f"jax {jax.__version__}, flax {flax.__version__}, optax {optax.__version__}": digest}


def check_same_run(checkpoint: Checkpoint, identity: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    """Refuses to go on from a checkpoint whose run differs in one of `keys`."""
    saved, current = checkpoint.manifest.identity, json.loads(json.dumps(identity))
    changes = [line for key in keys if key != "code" for line in _differences(key, saved[key], current[key])]
    if "code" in keys and not changes and any(saved["code"].get(v, own) != own for v, own in current["code"].items()):
        changes = ["  The model, loss or optimizer from Python now computes something else."]
    if changes:
        raise JComposerError(
            "\n".join([f"{checkpoint.folder} is from a run with other settings.", *changes[:8], _ADVICE])
        )


def _differences(path: str, saved: Any, current: Any) -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(current, dict) and saved.keys() == current.keys():
        for key in saved:
            yield from _differences(f"{path}.{key}", saved[key], current[key])
    elif isinstance(saved, list) and isinstance(current, list) and len(saved) == len(current):
        for index, pair in enumerate(zip(saved, current, strict=True)):
            yield from _differences(f"{path}.{index}", *pair)
    elif saved != current:
        saved, current = (list(value) if isinstance(value, dict) else value for value in (saved, current))
        yield f"  {path}: {saved} there, {current} here"


def continued_timeline(checkpoint: Checkpoint, planned: Timeline, config: Config) -> tuple[Timeline, Timeline]:
    """The timeline that schedules and methods follow, and the one that says when the run ends.

    A longer run goes on along the saved one, so that its rate and its methods do not jump back.
    """
    saved, done = Timeline.from_dict(checkpoint.manifest.timeline), checkpoint.manifest.clock["batch"]
    # The batches so far had the saved sizes, whatever a ramp would be now.
    planned = dataclasses.replace(planned, batches=saved.batches).lasting(
        planned.max_duration, planned.scale_schedule_ratio
    )
    old, new = saved.planned_steps, planned.planned_steps
    if new is not None and new < done:
        raise ConfigError(f"is {new} steps, but {checkpoint.folder} is past that. {_ADVICE}", ("max_duration",))
    if config.replan or saved == planned or old is None or new is None:
        return planned, planned
    at_end, replanned = (
        float(plan_schedule(config.schedulers, timeline)(step)) for timeline, step in ((saved, old), (planned, done))
    )
    if new <= old or abs(at_end) < 1e-7:
        raise ConfigError(
            f"is {new} steps, but the saved run's schedule ends at step {old}, at {at_end:.3g} of the rate. "
            f"Set replan: true to go on along a new schedule, from {replanned:.3g} of the rate.",
            ("max_duration",),
        )
    return saved, planned
