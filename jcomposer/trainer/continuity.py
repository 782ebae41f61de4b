"""Whether a saved run may go on under today's config, and on which timeline."""

import contextlib
import dataclasses
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import flax
import jax
import jax.numpy as jnp
import optax

from ..checkpoint import Checkpoint
from ..config import Config
from ..core.errors import ConfigError, JComposerError, warn
from ..core.fingerprint import fingerprint, fingerprint_program
from ..core.program import Program
from ..core.timeline import Timeline
from ..core.validation import PYTHON_OBJECT
from ..core.variables import Variables
from ..data import Loader
from ..optim import plan_schedule

__all__ = ["check_same_run", "code_fingerprint", "continued_timeline", "has_own_code", "identity_of", "start_of"]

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


def has_own_code(settings: Any) -> bool:
    return bool(re.search(rf'{PYTHON_OBJECT}|"[\w.]+:\w+"', json.dumps(settings)))


def code_fingerprint(program: Program) -> dict[str, str]:
    """What the model, the loss and the optimizer compute, by the library versions that traced them."""
    job, optimizer = program.job, optax.with_extra_args_support(program.optimizer)

    def compute(variables: Any, batch: Any, key: jax.Array) -> Any:
        model, params = job.skeleton.merge(variables, key), variables.params
        model.train()
        updates = optimizer.update(params, optimizer.init(params), params, value=jnp.float32(0))
        return job.task.losses(model, batch, key), job.task.loss_weights(batch), updates

    digest = fingerprint_program(compute, job.variables, job.batch, jax.eval_shape(jax.random.key, 0))
    return {f"jax {jax.__version__}, flax {flax.__version__}, optax {optax.__version__}": digest}


def start_of(
    given: Variables | None, load_path: str | None, own: Checkpoint | None, *, finished: bool
) -> dict[str, Any]:
    """Where the run's first weights come from. A run that has begun keeps its own, and says if they differ."""
    source = None
    if load_path:
        with contextlib.suppress(JComposerError):  # it may be gone by now
            manifest = Checkpoint.open(load_path).manifest
            source = f"step {manifest.clock['batch']} of the run {manifest.start['id']}"
    weights = fingerprint(given) if given and not load_path else None
    start = {"id": secrets.token_hex(6), "weights": weights, "load_path": load_path, "source": source}
    if own is None:
        return start
    saved = own.manifest.start
    if load_path and load_path != saved["load_path"]:
        warn("load_path is not used, since this run has a checkpoint of its own. Pass --restart to start from it.")
    elif (source and source != saved["source"]) or (weights and saved["weights"] not in (None, weights)):
        problem = f"{own.folder} started from other weights than {load_path or 'the model'} holds now."
        if finished:
            raise JComposerError(f"{problem} {_ADVICE}")
        warn(f"{problem} It goes on from its own.")
    return saved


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
