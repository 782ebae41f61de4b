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
from ..data import Loader
from ..layers.description import describe_layers
from ..optim import make_optimizer, plan_schedule
from ..parallel import make_layout
from .assembly import checked, count_microbatches, model_source, sized, task_for
from .continuity import check_same_run, code_fingerprint, continued_timeline, identity_of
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

    def is_over(self, clock: Clock) -> bool:
        if self.last_step is None:
            return clock.epoch >= Time.parse(self.config.max_duration or 0).value
        return clock.batch >= self.last_step


def plan_run(resolved: Resolved, *, restart: bool) -> Plan:
    config = resolved.config
    folder = RunFolder.of(config, resolved.written)
    own = folder.latest() if config.autoresume and not restart else None
    loaded = Checkpoint.open(config.load_path) if config.load_path and not own else None
    with at("train_dataset"):
        loader = config.train_dataset.loader(config.batch_size, config.seed, training=True)
    model = sized(config.model, config.task, loader)
    load_path = config.load_path and str(expand_path(config.load_path, "load_path"))
    written: dict[str, Any] = folder.completed(resolved.written) | {"load_path": load_path}
    identity = identity_of(written, model.plain() if isinstance(model, Component) else plain(model), loader)

    sizes = loader.timeline().lasting(config.max_duration, config.scale_schedule_ratio)
    timeline = planned = plan_timeline(sizes, config.methods)
    if own:
        check_same_run(own, identity, tuple(identity))
        timeline, planned = continued_timeline(own, planned, config)
    elif loaded and not config.load_weights_only:  # its clock and its place in the data must keep their meaning
        check_same_run(loaded, identity, ("batch_size", "train_dataset"))
    loader = dataclasses.replace(loader, plan=timeline.batches or loader.plan)
    continued = own or (None if config.load_weights_only else loaded)
    step = _step(config, model, loader, timeline, continued.manifest if continued else None)

    job = step.program.job
    loader = checked(loader, job, "train_dataset")
    step.trace(loader.sample(0))
    examiners = [examiner_for(evaluator, config, step.program) for evaluator in config.val_dataset]
    identity["code"] = code_fingerprint(step.program, identity)
    if own and timeline == Timeline.from_dict(own.manifest.timeline):
        check_same_run(own, identity, ("code",))
    identity["val_dataset"] = [
        written["val_dataset"],
        [each.loader.source.fingerprint() for each in examiners],
    ]
    if identity["train_dataset"]["content"] in identity["val_dataset"][1] and "lm" in written["train_dataset"]:
        warn("The text for evaluation is the training text. Set val_fraction on both data sets to hold some out.")

    specs = {method.name: spec for method, spec in zip(config.methods, written["methods"], strict=True)}
    manifest = Manifest(
        config=written,
        identity=identity,
        model=identity["model"],
        rewrites=[specs[method.name] for method in step.program.methods if method.overrides("rewrite")],
        layers=step.inspect(describe_layers),
        sample=describe_shapes(job.batch),
        timeline=dataclasses.asdict(timeline),
        microbatches=step.program.microbatches,
        precision=job.precision,
    )
    with at("log_interval"):
        log_interval = Interval.plan(config.log_interval, timeline)
    with at("save_interval"):
        save_interval = Interval.plan(config.save_interval, timeline)
    return Plan(
        config,
        folder,
        loader,
        step,
        examiners,
        log_interval,
        save_interval,
        planned.planned_steps,
        manifest,
        own,
        loaded,
    )


def _step(config: Config, model: Any, loader: Loader, timeline: Timeline, saved: Manifest | None) -> Step:
    with at("parallelism"):
        layout = make_layout(config.parallelism)
    with at("schedulers"):
        schedule = plan_schedule(config.schedulers, timeline, every_batch=config.step_schedulers_every_batch)
    precision = resolve_precision(
        saved.precision if saved and config.precision == "auto" else config.precision, layout.device
    )
    if saved:
        require(
            precision == saved.precision,
            "precision",
            f"is {precision}, but the saved run's is {saved.precision}.",
        )

    def optimizer(job: Job) -> optax.GradientTransformation:
        spec = config.optimizer.for_model(job.layers) if hasattr(config.optimizer, "for_model") else config.optimizer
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
