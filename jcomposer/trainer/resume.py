"""Whether a saved run may go on under today's config, and on which timeline."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..checkpoint import Checkpoint, Manifest
from ..config.defaults import with_defaults
from ..config.resolve import RunConfig
from ..config.schema import Role, keys_with
from ..core.paths import matches
from ..core.timeline.batch_plan import BatchPlan
from ..core.timeline.clock import Clock
from ..core.timeline.timeline import Timeline
from ..optim.scheduling import plan_schedule
from ..storage.credentials import without_secrets
from ..utils.errors import ConfigError, require
from ..utils.time import Time
from .identity import (
    ADVICE,
    differences,
    has_other_held_out,
    refuse_changes,
    steering_callbacks,
    stored_identity,
    through_json,
)

__all__ = ["ResumePlan"]

# The parts that `code_fingerprints` tells apart, and the keys that allow each to change.
_CODE = {
    "model or loss": ("model", "task"),
    "first weights": ("model",),
    "optimizer": ("optimizer",),
    "schedule": ("schedulers", "methods"),
    "method": ("methods",),
}
# The arrays that may come, go or change shape with a setting.
_ARRAYS = {
    "optimizer": ["opt_state"],
    "schedulers": ["opt_state"],
    "methods": ["methods"],
    "precision": ["loss_scale", "amax_history"],
}
_LOADING_ADVICE = "To start a new run from only its weights, set load_weights_only: true."


@dataclass(frozen=True)
class ResumePlan:
    """Where a run starts, which timeline it follows, and where it ends. A new run has one too.

    Attributes:
        timeline: The one that schedules and methods follow.
        ending: The one that says when the run ends, which may be later.
        batches: The sizes to read from now on.
        cursor: The position in a stream.
        stopped: Whether a callback has ended the run.
        changes: What the user allowed to differ, by key path, each with both values.
        saved: The manifest that it goes on from, if that is one of jcomposer's.
    """

    timeline: Timeline
    ending: Timeline
    batches: BatchPlan | None
    clock: Clock = Clock()
    cursor: Any = None
    stopped: bool = False
    changes: dict[str, str] = dataclasses.field(default_factory=dict)
    saved: Manifest | None = None

    @classmethod
    def at(cls, clock: Clock, planned: Timeline) -> "ResumePlan":
        return cls(planned, planned, planned.batches, clock)

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        config: RunConfig,
        identity: Mapping[str, Any],
        planned: Timeline,
        *,
        is_own: bool,
    ) -> "ResumePlan":
        """Of another run's checkpoint, only the clock and the place in the data must keep their meaning."""
        manifest, keys = checkpoint.manifest, {*identity} if is_own else {"batch_size", "train_dataset", "precision"}
        keys = {*keys, "seed"} if manifest.clock["batch_in_epoch"] and identity["train_dataset"]["shuffle"] else keys
        earlier, current = without_secrets([stored_identity(manifest), through_json(identity)])
        if "checksum" in current["train_dataset"]:  # not every run has stored one
            earlier["train_dataset"].setdefault("checksum", current["train_dataset"]["checksum"])
        changes = {
            path: line for key in identity if key in keys for path, line in differences(key, earlier[key], current[key])
        }
        refuse_changes(checkpoint.source, changes, config, ADVICE if is_own else _LOADING_ADVICE)

        clock, cursor = Clock(**manifest.clock), manifest.cursor
        if any(path.startswith("train_dataset") for path in changes) and clock.batch_in_epoch:
            clock, cursor = clock.after_epoch(), None  # a place in other data means nothing
        saved = Timeline.from_dict(manifest.timeline)
        is_resized = _steady(saved.batches) != _steady(planned.batches)
        problem = "must be given in batches, since the size of the batch or of the data has changed."
        problem += f" It was {saved.planned_steps}ba."
        require(not is_resized or Time.parse(config.max_duration or 0).unit == "ba", "max_duration", problem)
        timeline, ending = _continued_timeline(checkpoint, planned, config) if is_own else (planned, planned)
        batches = _steady(planned.batches) if is_resized else timeline.batches
        stopped = is_own and manifest.stopped and manifest.config["max_duration"] == str(config.max_duration)
        stopped = stopped and not _stops_otherwise(manifest, config)
        resumed = cls(timeline, ending, batches, clock, cursor, stopped, changes, manifest)
        if is_own and manifest.weights_only and not resumed.is_finished:
            raise ConfigError(
                f"left no optimizer state in {checkpoint.source}, so the run cannot resume. Pass --restart, "
                "or start a new run from that with load_path and load_weights_only.",
                ("save_weights_only",),
            )
        return resumed

    def is_over(self, clock: Clock) -> bool:
        ending = self.ending
        if ending.last_token is not None:
            return clock.token >= ending.last_token
        if ending.planned_steps is None:  # a stream is read for a number of epochs
            return clock.epoch >= Time.parse(ending.max_duration or 0).value
        return clock.batch >= ending.planned_steps

    @property
    def is_finished(self) -> bool:
        return self.stopped or self.is_over(self.clock)

    @property
    def optional_arrays(self) -> list[str]:
        """Globs over what starts afresh if an allowed change has left the checkpoint without it."""
        return [glob for path in self.changes for glob in _ARRAYS.get(path.partition(".")[0], [])]

    def check_code(self, checkpoint: Checkpoint, code: Mapping[str, str], config: RunConfig) -> None:
        """Where the settings are the same, the user's own code may still have changed."""
        manifest, changed = checkpoint.manifest, {path.partition(".")[0] for path in self.changes}
        is_unchanged = not changed and self.timeline == Timeline.from_dict(manifest.timeline)
        is_comparable = {
            "model or loss": not changed & {"model", "task", "batch_size", "train_dataset", "precision"},
            "optimizer": not changed & {"model", "optimizer", "methods"},
        }
        for name, digest in code.items():
            part = name.partition(";")[0]
            if is_comparable.get(part, is_unchanged) and manifest.identity["code"].get(name, digest) != digest:
                key, line = _CODE[part][0], f"code: your {part} now computes something else"
                if not any(matches(other, config.allow_changes) for other in _CODE[part]):
                    refuse_changes(checkpoint.source, {key: line}, config)
                self.changes[key], is_unchanged = line, False

    def describe(self, saved: Manifest, now: Manifest) -> list[str]:
        """Every setting that differs from the run's own checkpoint, the harmless ones too."""
        current = without_secrets(through_json(now.config))
        earlier = current | without_secrets({key: with_defaults(key, value) for key, value in saved.config.items()})
        if not earlier["activation_checkpointing"] and current["activation_checkpointing"] == "auto":
            earlier["activation_checkpointing"] = "auto"  # which goes on without it
        keys = (
            key for key in current if key not in {*now.identity, "run_name", *keys_with(Role.CONTROL)} - {"val_dataset"}
        )
        harmless = [line for key in keys for _, line in differences(key, earlier[key], current[key])]
        if has_other_held_out(saved, now.identity):
            harmless.append("val_dataset: the examples have changed, so keep_best compares only the scores from now on")
        return [*self.changes.values(), *harmless, *(line for _, line in differences("devices", saved.mesh, now.mesh))]


def _stops_otherwise(saved: Manifest, config: RunConfig) -> bool:
    """Whether a callback that can stop the run has other settings than when it ended."""
    earlier, now = without_secrets(
        through_json(
            [with_defaults("callbacks", saved.config["callbacks"]), steering_callbacks(config.written, config)]
        )
    )
    names = [list(spec) for spec in earlier if isinstance(spec, dict)]
    return any(isinstance(spec, dict) and list(spec) in names and spec not in earlier for spec in now)


def _steady(batches: BatchPlan | None) -> BatchPlan | None:
    return batches and dataclasses.replace(batches, ramp=())


def _continued_timeline(checkpoint: Checkpoint, planned: Timeline, config: RunConfig) -> tuple[Timeline, Timeline]:
    """The timeline that schedules and methods follow, and the one that says when the run ends.

    A longer run goes on along the saved one, so that its rate and its methods do not jump back.
    """
    saved, done = Timeline.from_dict(checkpoint.manifest.timeline), checkpoint.manifest.step
    # The batches so far had the saved sizes, whatever they would be now.
    planned = dataclasses.replace(saved, counted=planned.counted).lasting(
        planned.max_duration, planned.scale_schedule_ratio
    )
    old, new = saved.planned_steps, planned.planned_steps
    if new is not None and new < done and not (planned.last_token and new == old):  # tokens may outlast their estimate
        raise ConfigError(f"is {new} steps, but {checkpoint.source} is past that. {ADVICE}", ("max_duration",))
    if config.replan or saved == planned or old is None or new is None:
        return planned, planned
    at_end, replanned = (
        float(plan_schedule(config.schedulers, timeline)(step)) for timeline, step in ((saved, old), (planned, done))
    )
    if new <= old or abs(at_end) < 1e-7:
        raise ConfigError(
            f"is {new} steps, but the saved run's schedule ends at step {old}, with {100 * at_end:.3g}% of the base "
            "learning rate. Set replan: true to make a schedule for the new length, and resume with "
            f"{100 * replanned:.3g}% of it.",
            ("max_duration",),
        )
    return saved, planned
