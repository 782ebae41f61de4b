"""A whole run, worked out and checked from shapes alone. Nothing is compiled or written here."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import optax

from ..callbacks import Monitor
from ..checkpoint import Best, Checkpoint, Manifest
from ..checkpoint.manifest import describe_shapes
from ..config.resolve import RunConfig
from ..config.schema import Role, keys_with
from ..core.model.abstract_model import AbstractModel
from ..core.model.blocks import Checkpointing, Policy
from ..core.model.job import Job
from ..core.model.layout import Layout
from ..core.model.precision import Precision
from ..core.paths import matches
from ..core.step.step import Step
from ..core.timeline.clock import Interval
from ..core.timeline.timeline import Timeline
from ..data.pipeline.loader import Loader
from ..interop.torch_checks import checked_for_microbatches, verify_loss, verify_model
from ..interop.torch_models import as_flax, in_torch_layout, is_torch_model, makes_torch
from ..kernels.gpu.validation import refused
from ..layers.description import describe_layers
from ..models.building import model_source, task_for
from ..optim import Muon, Optimizer, make_optimizer
from ..optim.scheduling import plan_schedule
from ..parallel import World
from ..parallel.mesh import devices_of
from ..storage.credentials import without_secrets
from ..utils.components import Component
from ..utils.errors import ConfigError, at, require, warn
from ..utils.time import Time
from ..utils.validation import plain
from .checks import (
    check_job,
    check_token_labels,
    checked,
    explaining_mismatches,
    refuse_adaptive_clipping,
    trace_phases,
)
from .data import Data, build_data, check_tokenizer, following, learnt_conventions, with_class_weights
from .evaluators import EvalRunner, eval_runner_for
from .first_weights import first_weights_record
from .identity import (
    check_same_everywhere,
    has_other_held_out,
    identity_of,
    without_tuning,
)
from .lengths import with_padding
from .own_code import code_fingerprints, has_own_code
from .reads import Reads
from .resume import ResumePlan
from .settling import (
    count_microbatches,
    is_small,
    layouts_for,
    precision_for,
    sized,
    stored_recomputation,
    with_task,
    with_types,
)
from .teachers import teachers_in, with_teacher
from .weights import WeightSource, open_source

__all__ = ["Plan", "plan_run"]


@dataclass(frozen=True, eq=False)
class Plan:
    """All that is known of a run before its first step.

    Attributes:
        step_with: The same step in another number of microbatches, and with what `auto` is to recompute.
        reads: None where the data's fingerprint covers all of it.
        keep_interval: Of the checkpoints that stay for good.
        keys: Those that the step and the evaluators log.
        manifest: The part that all the run's checkpoints share.
    """

    config: RunConfig
    source: WeightSource
    resume: ResumePlan
    loader: Loader
    trains: bool
    reads: Reads | None
    step: Step
    step_with: Callable[[int, Policy | None], Step]
    eval_runners: list[EvalRunner]
    log_interval: Interval
    save_interval: Interval
    keep_interval: Interval
    keys: tuple[str, ...]
    best: Best | None
    manifest: Manifest

    @property
    def last_step(self) -> int | None:
        """None where a stream is read for a number of epochs."""
        return self.resume.ending.planned_steps


class _Model(NamedTuple):
    built_from: Any  # a `Component`, or the user's own object
    precision: str
    identity: dict[str, Any]  # of the whole run, as far as it is known without tracing


def plan_run(
    given: RunConfig,
    name: str,
    resumed: Checkpoint | None = None,
    world: World = World(),  # noqa: B008
    *,
    trains: bool = True,
    devices: Sequence[Any] | None = None,
    checks_step: bool = True,
) -> Plan:
    """Unless it `trains`, its `train_dataset` is held-out data that only tells the shapes.

    A plan that is wanted only for its data can leave out the slow `checks_step`. It then lacks the step's `keys`.
    """
    source = open_source(given, resumed)
    config = following(with_task(given, source), source, trains=trains)
    layouts = layouts_for(config, devices or devices_of(config.device), source.continued(config))
    precision = precision_for(config, source, layouts[0])
    config = with_types(config, precision, source)
    data = build_data(config, layouts[0], world, trains=trains)
    config = with_class_weights(config, data)
    model = _build_model(config, source, data, precision)
    config = with_teacher(config, data)
    resume = source.resume_plan(config, model.identity, data.timeline)
    problem = "is at or past max_duration. Set load_weights_only: true to fine-tune it, or train for longer."
    require(resumed or not (config.load_path and resume.is_finished), "load_path", problem)

    loader = dataclasses.replace(data.loader, plan=resume.batches or data.loader.plan)
    recomputation = stored_recomputation(config, resume.saved)

    def model_for(own: Loader) -> AbstractModel:
        return _build_step(config, model, own, resume.timeline, layouts[-1], 1, None).abstract_model

    with explaining_mismatches("train_dataset", loader.sample()):
        loader = with_padding(loader, config.train_dataset, "train_dataset", model_for, {})
        for layout in layouts:
            step_with = functools.partial(_build_step, config, model, loader, resume.timeline, layout)
            step = step_with(count_microbatches(config, layout, resume.saved), recomputation)
            if is_small(step.job, config):
                break
        loader = checked(loader, step.job, "train_dataset")
        keys = trace_phases(step, loader, resume.clock.batch) if checks_step else []
        check_job(step.abstract_model, loader, config.methods)
        refuse_adaptive_clipping(config.methods, in_torch_layout(model.built_from, step.job))
    if checks_step and not resume.is_finished:
        for each, task in [(model.built_from, step.job.task), *teachers_in(config)]:
            verify_model(each, task, loader)
        verify_loss(step.job, loader)
        if type(model.built_from).__name__ != "ComposerModel":  # Composer takes any loss for a mean
            loader = checked_for_microbatches(loader, step.job)
    if not config.task:
        check_token_labels(loader.source.known(), step.job.task, "train_dataset")
    if config.tokenizer:
        check_tokenizer(given, source, data, step.job)

    learnt, seen = learnt_conventions(config, source, data), loader.source if trains else None
    is_unpadded = bool(loader.padding and not loader.padding.planned)
    eval_runners = [
        eval_runner_for(each, config, step.abstract_model, world, learnt, seen, warns_of_lengths=not is_unpadded)
        for each in config.val_dataset
    ]
    keys += [key for runner in eval_runners for key in runner.keys]
    best = _best(config, keys)

    identity = _whole_identity(config, model.identity, step, loader, eval_runners)
    start = _check_continuity(config, source, resume, identity, step, world)
    written = config.written | {"run_name": name, "load_path": start["load_path"]}
    if resumed:  # `load` gives a run's folder as its run_dir, which must not follow the config to another run
        written["run_dir"] = resumed.manifest.config["run_dir"]
    written["keep_best"] = best and dataclasses.asdict(best)
    manifest = _manifest(config, written, identity, start, model, step)
    source.check(config, manifest)
    keep_every = [config.keep_every] if isinstance(config.keep_every, Time) else []
    return Plan(
        config=config,
        source=source,
        resume=resume,
        loader=loader,
        trains=trains,
        reads=_reads(config, source, resume, loader),
        step=step,
        step_with=step_with,
        eval_runners=eval_runners,
        log_interval=_interval("log_interval", config.log_interval, resume.timeline),
        save_interval=_interval("save_interval", config.save_interval, resume.timeline),
        keep_interval=_interval("keep_every", keep_every, resume.timeline),
        keys=tuple(keys),
        best=best,
        manifest=dataclasses.replace(
            manifest, recomputation=recomputation, base=source.adapter_base(step), conventions=dict(learnt)
        ),
    )


def _build_model(config: RunConfig, source: WeightSource, data: Data, precision: Precision) -> _Model:
    model = sized(config.model, config.task, data.loader)
    identity = identity_of(config.written, _spec(model, config), data.loader, precision)
    model = source.architecture(model, config, data.loader.source, trains=data.trains)
    with at("model"):
        return _Model(as_flax(model, config.seed) if makes_torch(model) else model, precision, identity)


def _build_step(
    config: RunConfig,
    model: _Model,
    loader: Loader,
    timeline: Timeline,
    layout: Layout,
    microbatches: int,
    recomputation: Policy | None,
) -> Step:
    checkpointing = config.activation_checkpointing
    if checkpointing == "auto":
        checkpointing = Checkpointing(recomputation) if recomputation else None
    with at("schedulers"):
        schedule = plan_schedule(config.schedulers, timeline, every_batch=config.step_schedulers_every_batch)
    if isinstance(config.optimizer, Optimizer):
        with at("optimizer"):
            config.optimizer.check(timeline)

    def optimizer(job: Job) -> optax.GradientTransformation:
        spec = config.optimizer
        if isinstance(spec, Muon):
            spec = spec.for_model(job.layers, in_torch_layout(model.built_from, job))
        spec = spec.gradient_transformation() if isinstance(spec, optax.MultiSteps) else spec
        return make_optimizer(spec, schedule if config.schedulers else None)

    return Step(
        model_source(model.built_from),
        task_for(model.built_from, config.task, loader.sample()),
        optimizer,
        config.methods,
        timeline,
        sample=loader.sample(),
        microbatches=microbatches,
        precision=model.precision,
        layout=layout,
        activation_checkpointing=checkpointing,
        scan_layers=None if config.scan_layers == "auto" else config.scan_layers,
        prepare=loader.source.prepare,
        fast_paths=config.fast_paths,
        deterministic=config.deterministic,
        probes=[callback for callback in config.callbacks if isinstance(callback, Monitor)],
    )


def _whole_identity(
    config: RunConfig, identity: dict[str, Any], step: Step, loader: Loader, eval_runners: list[EvalRunner]
) -> dict[str, Any]:
    code = code_fingerprints(step, config.optimizer, identity, loader.sample()) if has_own_code(identity) else {}
    contents, checksums = [x.loader.content for x in eval_runners], [x.loader.source.checksum() for x in eval_runners]
    return identity | {
        "code": code,
        "val_dataset": [without_tuning(config.written["val_dataset"]), contents, checksums],
    }


def _check_continuity(
    config: RunConfig, source: WeightSource, resume: ResumePlan, identity: dict[str, Any], step: Step, world: World
) -> dict[str, Any]:
    """Holds the run against its own checkpoint, and each process against the first. Returns the manifest's `start`."""
    resumed, written = source.resumed, config.written
    if resumed:
        resume.check_code(resumed, identity["code"], config)
        if resumed.manifest.config["max_duration"] != written["max_duration"] and has_own_code(written["optimizer"]):
            warn(
                "max_duration has changed. If your optimizer has its own schedule, check that it has not reached zero."
            )
    start = first_weights_record(config, source, step.abstract_model.given)
    if resumed and has_other_held_out(resumed.manifest, identity):
        start = start | {"scores_from": resumed.manifest.step + 1}
    shared = {key: written[key] for key in keys_with(Role.SHARED)} | {"microbatches": step.job.microbatches}
    shared |= {"mesh": dict(step.layout.mesh.shape), "kernels that failed their test": refused()}
    return check_same_everywhere(world, identity | shared, start)


def _reads(config: RunConfig, source: WeightSource, resume: ResumePlan, loader: Loader) -> Reads | None:
    may_differ = resume.changes or matches("train_dataset", config.allow_changes)
    reads = Reads.of(loader, source.resumed.manifest.reads if source.resumed and not may_differ else None)
    if reads and resume.is_finished:
        reads.check_first_epoch(loader)
    return reads


def _manifest(
    config: RunConfig,
    written: dict[str, Any],
    identity: dict[str, Any],
    start: dict[str, Any],
    model: _Model,
    step: Step,
) -> Manifest:
    specs = {method.name: spec for method, spec in zip(config.methods, written["methods"], strict=True)}
    return Manifest(
        config=written,
        identity=identity,
        start=start,
        model=_spec(model.built_from, config),
        rewrites=[specs[method.name] for method in step.program.methods if method.overrides("rewrite")],
        layers=step.job.inspect(describe_layers),
        sample=describe_shapes(step.job.batch),
        timeline=dataclasses.asdict(step.job.timeline),
        microbatches=step.job.microbatches,
        precision=step.job.precision,
        mesh=dict(step.layout.mesh.shape),
        weights_only=config.save_weights_only,
    )


def _spec(model: Any, config: RunConfig) -> Any:
    if is_torch_model(model):
        model = model.torch_exporter.recipe or config.written["model"]
    return without_secrets(model.plain() if isinstance(model, Component) else plain(model))


def _interval(key: str, times: list[Time], timeline: Timeline) -> Interval:
    with at(key):
        return Interval.plan(times, timeline)


def _best(config: RunConfig, keys: list[str]) -> Best | None:
    """A key that only a callback of the user's can log is looked for again once the run logs."""
    if config.keep_best is None:
        return None
    try:
        return config.keep_best.among(keys)
    except ConfigError:
        if all(type(callback).__module__.startswith("jcomposer.") for callback in config.callbacks):
            raise
        return config.keep_best.among([config.keep_best.metric])
