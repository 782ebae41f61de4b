"""A whole run, worked out and checked from shapes alone. Nothing is compiled or written here."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import optax

from ..checkpoint import Checkpoint, Manifest
from ..checkpoint.manifest import describe_shapes
from ..config import Config
from ..config.resolve import Resolved
from ..core.clock import Clock, Interval
from ..core.components import Component
from ..core.errors import at, require, warn
from ..core.job import Job
from ..core.method import plan_timeline
from ..core.precision import resolve_precision
from ..core.step import Step
from ..core.time import Time
from ..core.timeline import Timeline
from ..core.validation import expand_path, plain
from ..data import LM, Loader
from ..layers.description import describe_layers
from ..optim import make_optimizer, plan_schedule
from ..parallel import make_layout
from .assembly import checked, count_microbatches, model_source, sized, task_for
from .continuity import check_same_run, code_fingerprint, continued_timeline, has_own_code, identity_of, start_of
from .diagnosis import explaining_mismatches, trace_phases, warn_of_pairs
from .evaluators import Examiner, examiner_for
from .folder import RunFolder

__all__ = ["Plan", "plan_run"]


@dataclass(frozen=True, eq=False)
class Plan:
    config: Config
    folder: RunFolder
    loader: Loader
    step: Step
    examiners: list[Examiner]
    log_interval: Interval
    save_interval: Interval
    last_step: int | None  # None where a stream is read for a number of epochs
    manifest: Manifest  # the part that all its checkpoints share
    own: Checkpoint | None  # the run's own newest checkpoint, to resume from
    loaded: Checkpoint | None  # or else the one that `load_path` names

    @property
    def continued(self) -> Checkpoint | None:
        """The checkpoint whose clock the run takes over."""
        return self.own or (None if self.config.load_weights_only else self.loaded)

    def is_over(self, clock: Clock) -> bool:
        return _is_over(clock, self.last_step, self.config)


def plan_run(resolved: Resolved, *, restart: bool) -> Plan:
    config = resolved.config
    folder = RunFolder.of(config, resolved.written)
    own = folder.latest(resuming=config.autoresume and not restart, named=config.run_name is not None)
    loaded = Checkpoint.open(config.load_path) if config.load_path and not own else None
    continued = own or (None if config.load_weights_only else loaded)
    load_path = str(expand_path(config.load_path, "load_path")) if config.load_path else None
    written: dict[str, Any] = resolved.written | {"run_name": folder.name, "load_path": load_path}

    with at("train_dataset"):
        loader = config.train_dataset.loader(config.batch_size, config.seed, training=True)
    model = sized(config.model, config.task, loader)
    identity = identity_of(written, model.plain() if isinstance(model, Component) else plain(model), loader)
    if continued:  # from load_path, only its clock and its place in the data must keep their meaning
        check_same_run(continued, identity, tuple(identity) if own else ("batch_size", "train_dataset"))
    timeline, last_step = _timeline(config, loader, own)
    finished = bool(continued and _is_over(Clock(**continued.manifest.clock), last_step, config))
    problem = "is at or past max_duration. Set load_weights_only: true to fine-tune it, or train for longer."
    require(own or not finished, "load_path", problem)

    loader = dataclasses.replace(loader, plan=timeline.batches or loader.plan)
    with explaining_mismatches("train_dataset", loader.sample()):
        step = _step(config, model, loader, timeline, continued.manifest if continued else None)
        job = step.program.job
        loader = checked(loader, job, "train_dataset")
        trace_phases(step, loader, continued.manifest.clock["batch"] if continued else 0)
        if job.task.loss:
            warn_of_pairs("The loss", job.task.loss, job)
    examiners = [examiner_for(evaluator, config, step.program) for evaluator in config.val_dataset]
    held_out = [examiner.loader.source.fingerprint() for examiner in examiners]
    if isinstance(config.train_dataset, LM) and identity["train_dataset"]["content"] in held_out:
        warn("The text for evaluation is the training text. Set val_fraction on both data sets to hold some out.")

    identity["code"] = code_fingerprint(step.program) if has_own_code(identity) else {}
    identity["val_dataset"] = [written["val_dataset"], held_out]
    if own and timeline == Timeline.from_dict(own.manifest.timeline):
        check_same_run(own, identity, ("code",))
    start = start_of(step.origin.given, load_path, own, finished=finished)
    manifest = _manifest(config, written | {"load_path": start["load_path"]}, identity, start, step)
    log_interval, save_interval = (_interval(config, key, timeline) for key in ("log_interval", "save_interval"))
    return Plan(config, folder, loader, step, examiners, log_interval, save_interval, last_step, manifest, own, loaded)


def _is_over(clock: Clock, last_step: int | None, config: Config) -> bool:
    return clock.epoch >= Time.parse(config.max_duration or 0).value if last_step is None else clock.batch >= last_step


def _timeline(config: Config, loader: Loader, own: Checkpoint | None) -> tuple[Timeline, int | None]:
    """The timeline that schedules and methods follow, and the step that the run ends on."""
    sizes = loader.timeline().lasting(config.max_duration, config.scale_schedule_ratio)
    timeline = planned = plan_timeline(sizes, config.methods)
    problem = "is in epochs, but train_dataset repeats for ever. Drop its .repeat(), or give it a limit."
    require(planned.planned_steps or not loader.source.endless, "max_duration", problem)
    if own:
        timeline, planned = continued_timeline(own, planned, config)
    return timeline, planned.planned_steps


def _interval(config: Config, key: str, timeline: Timeline) -> Interval:
    with at(key):
        return Interval.plan(getattr(config, key), timeline)


def _manifest(
    config: Config, written: dict[str, Any], identity: dict[str, Any], start: dict[str, Any], step: Step
) -> Manifest:
    program = step.program
    specs = {method.name: spec for method, spec in zip(config.methods, written["methods"], strict=True)}
    return Manifest(
        config=written,
        identity=identity,
        start=start,
        model=identity["model"],
        rewrites=[specs[method.name] for method in program.methods if method.overrides("rewrite")],
        layers=step.inspect(describe_layers),
        sample=describe_shapes(program.job.batch),
        timeline=dataclasses.asdict(program.job.timeline),
        microbatches=program.job.microbatches,
        precision=program.job.precision,
    )


def _step(config: Config, model: Any, loader: Loader, timeline: Timeline, saved: Manifest | None) -> Step:
    with at("parallelism"):
        layout = make_layout(config.parallelism)
    with at("schedulers"):
        schedule = plan_schedule(config.schedulers, timeline, every_batch=config.step_schedulers_every_batch)
    wanted = saved.precision if saved and config.precision == "auto" else config.precision
    precision = resolve_precision(wanted, layout.device)
    if saved:
        require(precision == saved.precision, "precision", f"is {precision}, but the saved run's is {saved.precision}.")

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
        microbatches=count_microbatches(config, layout, saved),
        precision=precision,
        layout=layout,
        prepare=loader.source.prepare,
        fast_paths=config.fast_paths,
        deterministic=config.deterministic,
    )
