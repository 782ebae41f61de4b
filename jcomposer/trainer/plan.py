"""A whole run, worked out and checked from shapes alone. Nothing is compiled or written here."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import optax

from ..callbacks import Monitor
from ..checkpoint import Best, Checkpoint, Manifest
from ..checkpoint.manifest import describe_shapes
from ..config import Config
from ..config.resolve import Resolved
from ..core.clock import Clock, Interval
from ..core.components import Component
from ..core.errors import ConfigError, at, require, warn
from ..core.job import Job
from ..core.layout import Layout
from ..core.method import plan_timeline
from ..core.paths import matches
from ..core.precision import resolve_precision
from ..core.step import Step
from ..core.time import Time
from ..core.timeline import Timeline
from ..core.validation import plain
from ..data.durations import with_tokens_counted
from ..data.loader import Loader
from ..data.source import Source
from ..layers.description import describe_layers
from ..optim import Optimizer, make_optimizer
from ..optim.scheduling import plan_schedule
from ..parallel import World, make_layout
from ..parallel.mesh import devices_of
from ..storage.credentials import without_secrets
from .assembly import checked, count_microbatches, model_source, sized, task_for
from .continuity import (
    Continuation,
    check_same_everywhere,
    has_other_held_out,
    identity_of,
    start_of,
    steering_callbacks,
    without_tuning,
)
from .diagnosis import (
    explaining_mismatches,
    refuse_pairs,
    refuse_table,
    refuse_unused_weights,
    trace_phases,
    warn_of_lengths,
    warn_of_unsplit_inputs,
)
from .evaluators import Examiner, examiner_for
from .foreign import Foreign, load_path_of, open_load_path
from .own_code import code_fingerprints, has_own_code
from .pretrained import Ancestry
from .reads import Reads

__all__ = ["Plan", "plan_run"]

# Beside what decides the result: with any of these apart, processes would run other programs, or at other times.
_SHARED_BY_PROCESSES = (
    *("max_duration", "scale_schedule_ratio", "microbatch_size", "eval_batch_size", "parallelism"),
    *("activation_checkpointing", "scan_layers", "fast_paths", "eval_interval", "eval_first", "log_interval"),
    *("save_interval", "save_weights_only", "keep_best", "keep_every"),
)


@dataclass(frozen=True, eq=False)
class Plan:
    config: Config
    loader: Loader
    step: Step
    step_with: Callable[[int], Step]  # the same step in another number of microbatches
    examiners: list[Examiner]
    trained_on: Source | None  # None where the loader only tells the shapes
    reads: Reads | None  # None where the fingerprint covers all of the data
    log_interval: Interval
    save_interval: Interval
    keep_interval: Interval  # of the checkpoints that stay for good
    keys: tuple[str, ...]  # that the step and the evaluators log
    best: Best | None
    last_step: int | None  # None where a stream is read for a number of epochs
    last_token: int | None  # ends the run in its place, if max_duration is in tokens
    manifest: Manifest  # the part that all its checkpoints share
    own: Checkpoint | None  # the run's own newest checkpoint, to resume from
    loaded: Checkpoint | None  # or else the one that `load_path` names
    foreign: Foreign | None  # or else another library's weights
    continuation: Continuation | None  # of any of them, if the run takes over its clock

    @property
    def first_step(self) -> int:
        return self.continuation.clock.batch if self.continuation else 0

    def is_over(self, clock: Clock) -> bool:
        return _is_over(clock, self.last_step, self.last_token, self.config)


def plan_run(
    resolved: Resolved,
    name: str,
    own: Checkpoint | None = None,
    world: World = World(),  # noqa: B008
    *,
    trains: bool = True,
) -> Plan:
    """Unless it `trains`, its `train_dataset` is held-out data that only tells the shapes."""
    config = resolved.config
    load_path = load_path_of(config)
    opened = open_load_path(load_path, weights_only=config.load_weights_only) if load_path and not own else None
    loaded, foreign = (opened, None) if isinstance(opened, Checkpoint) else (None, opened)
    continued = own or (None if config.load_weights_only else loaded)
    ancestry = Ancestry.of(config, own, loaded)
    config = ancestry.settle(config, trains=trains)
    written: dict[str, Any] = resolved.written | {"run_name": name, "load_path": load_path and str(load_path)}
    written |= ancestry.written(written, config)

    with at("parallelism"):
        layout = make_layout(config.parallelism, devices=devices_of(config.device))
    with at("train_dataset"):
        loader = config.train_dataset.loader(config.batch_size, config.seed, training=trains).spread(layout, world)
    refuse_table("train_dataset", loader.source, task_for(config.model, config.task))
    model = sized(config.model, config.task, loader)
    precision = continued.manifest.precision if continued and config.precision == "auto" else config.precision
    precision = resolve_precision(precision, layout.device)
    identity = identity_of(written, _spec(model), loader, precision)
    model, pretrained = ancestry.model(model, config, loader.source, trains=trains)
    foreign = foreign or pretrained
    timeline = _timeline(config, loader)
    steering = steering_callbacks(written, config)
    continuation = (
        Continuation.of(continued, config, identity, timeline, steering, is_own=bool(own)) if continued else None
    )
    if foreign and (clock := foreign.clock(timeline)):
        continuation = Continuation.from_clock(foreign.source, clock, timeline)
    batches, last_step, last_token = timeline.batches, timeline.planned_steps, timeline.last_token
    if continuation:
        timeline, batches, last_step = continuation.timeline, continuation.batches, continuation.last_step
    is_over = continuation and _is_over(continuation.clock, last_step, last_token, config)
    finished = bool(is_over or (continuation and continuation.stopped))
    _check_resumable(continued, is_own=bool(own), finished=finished)

    loader = dataclasses.replace(loader, plan=batches or loader.plan)
    step_with = functools.partial(_step, config, model, loader, timeline, layout, precision)
    with explaining_mismatches("train_dataset", loader.sample()):
        step = step_with(count_microbatches(config, layout, continued.manifest if continued else None))
        job = step.program.job
        loader = checked(loader, job, "train_dataset")
        keys = trace_phases(step, loader, continuation.clock.batch if continuation else 0)
        refuse_unused_weights(job)
        warn_of_unsplit_inputs(job, layout)
        warn_of_lengths(job, loader, config.methods)
        if job.task.loss:
            refuse_pairs("The loss", job.task.loss, job)
    ancestry.check_tokens(resolved.config, config, job, loader.source)
    trained_on = loader.source if trains else None
    conventions = ancestry.learnt(loader.source, config, pretrained) if trains else ancestry.conventions
    examiners = [
        examiner_for(each, config, step.program, world, conventions, trained_on) for each in config.val_dataset
    ]
    held_out = [examiner.loader.content for examiner in examiners]
    keys += [key for examiner in examiners for key in examiner.keys]
    best = _best(config, keys)

    identity["code"] = (
        code_fingerprints(step, config.optimizer, identity, loader.sample()) if has_own_code(identity) else {}
    )
    identity["val_dataset"] = [
        without_tuning(written["val_dataset"]),
        held_out,
        [each.loader.source.checksum() for each in examiners],
    ]
    if continuation and own:
        continuation.check_code(own.manifest, identity["code"], config)
        if own.manifest.config["max_duration"] != written["max_duration"] and has_own_code(written["optimizer"]):
            warn("max_duration has changed. If your optimizer has its own schedule, see that its rate is not spent.")
    start = start_of(step.origin.given, load_path, ancestry.hub, own, config)
    reads = _reads(loader, config, continuation if own else None, finished=finished)
    if own and has_other_held_out(own.manifest, identity):
        start = start | {"scores_from": own.manifest.step + 1}
    shared = {key: written[key] for key in _SHARED_BY_PROCESSES} | {"microbatches": job.microbatches}
    start = check_same_everywhere(world, identity | shared, start)
    written |= {"load_path": start["load_path"], "keep_best": best and dataclasses.asdict(best)}
    manifest = _manifest(config, written, identity, start, _spec(model), step)
    ancestry.warn_of_changed_weights(manifest, config, is_loading=bool(loaded or foreign))
    base = ancestry.base(step, config, pretrained, is_own=bool(own))
    return Plan(
        config=config,
        loader=loader,
        step=step,
        step_with=step_with,
        examiners=examiners,
        trained_on=trained_on,
        reads=reads,
        log_interval=_interval("log_interval", config.log_interval, timeline),
        save_interval=_interval("save_interval", config.save_interval, timeline),
        keep_interval=_interval("keep_every", [config.keep_every] * isinstance(config.keep_every, Time), timeline),
        keys=tuple(keys),
        best=best,
        last_step=last_step,
        last_token=last_token,
        manifest=dataclasses.replace(manifest, base=base, conventions=dict(conventions)),
        own=own,
        loaded=loaded,
        foreign=foreign,
        continuation=continuation,
    )


def _spec(model: Any) -> Any:
    return without_secrets(model.plain() if isinstance(model, Component) else plain(model))


def _reads(loader: Loader, config: Config, own: Continuation | None, *, finished: bool) -> Reads | None:
    is_comparable = own and not own.changes and not matches("train_dataset", config.allow_changes)
    reads = Reads.of(loader, own.saved.reads if own and own.saved and is_comparable else None)
    if reads and finished:
        reads.check_first_epoch(loader)
    return reads


def _is_over(clock: Clock, last_step: int | None, last_token: int | None, config: Config) -> bool:
    if last_token is not None:
        return clock.token >= last_token
    return clock.epoch >= Time.parse(config.max_duration or 0).value if last_step is None else clock.batch >= last_step


def _check_resumable(continued: Checkpoint | None, *, is_own: bool, finished: bool) -> None:
    if not is_own:
        is_whole = not (continued and continued.manifest.weights_only)
        require(is_whole, "load_path", "holds only weights. Set load_weights_only: true.")
        problem = "is at or past max_duration. Set load_weights_only: true to fine-tune it, or train for longer."
        require(not finished, "load_path", problem)
    elif continued and continued.manifest.weights_only and not finished:
        raise ConfigError(
            f"left no optimizer state in {continued.source}, so the run cannot go on. Pass --restart, "
            "or start a new run from that with load_path and load_weights_only.",
            ("save_weights_only",),
        )


def _timeline(config: Config, loader: Loader) -> Timeline:
    sizes = loader.timeline().lasting(config.max_duration, config.scale_schedule_ratio)
    timeline = with_tokens_counted(plan_timeline(sizes, config.methods), loader)
    problem = (
        "is in epochs, but train_dataset repeats for ever. Drop its .repeat() or endless sampler, or give it a limit."
    )
    require(timeline.planned_steps or not loader.source.endless, "max_duration", problem)
    return timeline


def _interval(key: str, times: list[Time], timeline: Timeline) -> Interval:
    with at(key):
        return Interval.plan(times, timeline)


def _best(config: Config, keys: list[str]) -> Best | None:
    """A key that only a callback of the user's can log is looked for again once the run logs."""
    try:
        return config.keep_best and config.keep_best.among(keys)
    except ConfigError:
        if all(type(callback).__module__.startswith("jcomposer.") for callback in config.callbacks):
            raise
        return config.keep_best.among([config.keep_best.metric])


def _manifest(
    config: Config, written: dict[str, Any], identity: dict[str, Any], start: dict[str, Any], model: Any, step: Step
) -> Manifest:
    program = step.program
    specs = {method.name: spec for method, spec in zip(config.methods, written["methods"], strict=True)}
    return Manifest(
        config=written,
        identity=identity,
        start=start,
        model=model,
        rewrites=[specs[method.name] for method in program.methods if method.overrides("rewrite")],
        layers=program.job.inspect(describe_layers),
        sample=describe_shapes(program.job.batch),
        timeline=dataclasses.asdict(program.job.timeline),
        microbatches=program.job.microbatches,
        precision=program.job.precision,
        mesh=dict(program.layout.mesh.shape),
        weights_only=config.save_weights_only,
    )


def _step(
    config: Config, model: Any, loader: Loader, timeline: Timeline, layout: Layout, precision: str, microbatches: int
) -> Step:
    with at("schedulers"):
        schedule = plan_schedule(config.schedulers, timeline, every_batch=config.step_schedulers_every_batch)
    if isinstance(config.optimizer, Optimizer):
        with at("optimizer"):
            config.optimizer.check(timeline)

    def optimizer(job: Job) -> optax.GradientTransformation:
        spec = config.optimizer.for_model(job.layers) if hasattr(config.optimizer, "for_model") else config.optimizer
        spec = spec.gradient_transformation() if isinstance(spec, optax.MultiSteps) else spec
        return make_optimizer(spec, schedule if config.schedulers else None)

    return Step(
        model_source(model),
        task_for(model, config.task),
        optimizer,
        config.methods,
        timeline,
        sample=loader.sample(),
        microbatches=microbatches,
        precision=precision,
        layout=layout,
        activation_checkpointing=config.activation_checkpointing,
        scan_layers=None if config.scan_layers == "auto" else config.scan_layers,
        prepare=loader.source.prepare,
        fast_paths=config.fast_paths,
        deterministic=config.deterministic,
        probes=[callback for callback in config.callbacks if isinstance(callback, Monitor)],
    )
