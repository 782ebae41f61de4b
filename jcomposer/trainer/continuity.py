"""Whether a saved run may go on under today's config, and on which timeline."""

import dataclasses
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..checkpoint import Checkpoint, Manifest
from ..config import Config
from ..config.defaults import with_defaults
from ..core.batch_plan import BatchPlan
from ..core.clock import Clock
from ..core.errors import ConfigError, JComposerError, require
from ..core.fingerprint import fingerprint
from ..core.paths import matches
from ..core.time import Time
from ..core.timeline import Timeline
from ..core.variables import Variables
from ..data.loader import Loader
from ..optim.scheduling import plan_schedule
from ..parallel import World
from ..storage import Location
from ..storage.credentials import without_secrets
from .foreign import first_weights_trace, trace_of_checkpoint

__all__ = [
    "Continuation",
    "check_same_everywhere",
    "has_other_held_out",
    "identity_of",
    "start_of",
    "steering_callbacks",
    "without_tuning",
]

_SETTINGS = ("seed", "batch_size", "task", "optimizer", "schedulers", "step_schedulers_every_batch")
# The data may move, since its content is compared.
_LOCATIONS = ("datadir", "download", "files", "images", "labels", "class_index", "mix", "columns", "tokenizer")
_DATA = ("train_dataset", "val_dataset")
_TUNING = ("num_workers", "cache_dir")
_ADVICE = "Change that back, choose another run_name or run_dir, or pass --restart (restart=True in Python)."
_MOST_LINES = 8
_HOW_TO_GO_ON = ("allow_changes", "autoresume", "replan")
# The parts that `code_fingerprints` tells apart, and the keys that allow each to change.
_CODE = {
    "model or loss": ("model", "task"),
    "first weights": ("model",),
    "optimizer": ("optimizer",),
    "schedule": ("schedulers", "methods"),
    "method": ("methods",),
}
_LOADING = ("load_weights_only", "load_ignore_keys")

# The arrays that may come, go or change shape with a setting.
_ARRAYS = {"optimizer": ["opt_state"], "schedulers": ["opt_state"], "methods": ["methods"], "precision": ["loss_scale"]}


def identity_of(written: Mapping[str, Any], model: Any, loader: Loader, precision: str) -> dict[str, Any]:
    """What decides the course of the training, apart from its length."""
    order = {"shuffle": loader.shuffle, "drop_last": loader.plan.drop_last, "content": loader.content}
    order |= {"checksum": checksum} if (checksum := loader.source.checksum()) else {}
    methods: list[Any] = [{spec: {}} if isinstance(spec, str) else spec for spec in written["methods"]]
    return {key: written[key] for key in _SETTINGS} | {
        "model": model,
        "methods": {name: args for spec in methods for name, args in spec.items()},
        "train_dataset": _data_settings(written["train_dataset"]) | order,
        "precision": precision,
    }


@dataclass(frozen=True)
class Continuation:
    """How a run goes on from a checkpoint.

    Attributes:
        changes: What the user allowed to differ, by key path, each with both values.
        timeline: The one that schedules and methods follow.
        batches: The sizes to read from now on.
        last_step: Where the run ends, which may lie beyond the timeline.
    """

    source: str
    changes: dict[str, str]
    clock: Clock
    cursor: Any
    stopped: bool
    timeline: Timeline
    batches: BatchPlan | None
    last_step: int | None
    saved: Manifest | None = None  # unless another trainer wrote the checkpoint

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        config: Config,
        identity: Mapping[str, Any],
        planned: Timeline,
        steering: list[Any],
        *,
        is_own: bool,
    ) -> "Continuation":
        """Of another run's checkpoint, only the clock and the place in the data must keep their meaning."""
        manifest, keys = checkpoint.manifest, {*identity} if is_own else {"batch_size", "train_dataset", "precision"}
        keys = {*keys, "seed"} if manifest.clock["batch_in_epoch"] and identity["train_dataset"]["shuffle"] else keys
        earlier, current = without_secrets([_identity_today(manifest), _through_json(identity)])
        if "checksum" in current["train_dataset"]:  # not every run has stored one
            earlier["train_dataset"].setdefault("checksum", current["train_dataset"]["checksum"])
        changes = {
            path: line
            for key in identity
            if key in keys
            for path, line in _differences(key, earlier[key], current[key])
        }
        _refuse(checkpoint.source, changes, config)

        clock, cursor = Clock(**manifest.clock), manifest.cursor
        if any(path.startswith("train_dataset") for path in changes) and clock.batch_in_epoch:
            clock, cursor = clock.after_epoch(), None  # a place in other data means nothing
        saved = Timeline.from_dict(manifest.timeline)
        is_resized = _steady(saved.batches) != _steady(planned.batches)
        problem = f"must be in batches once the batch or the data has another size. It was {saved.planned_steps}ba."
        require(not is_resized or Time.parse(config.max_duration or 0).unit == "ba", "max_duration", problem)
        timeline, ending = _continued_timeline(checkpoint, planned, config) if is_own else (planned, planned)
        batches = _steady(planned.batches) if is_resized else timeline.batches
        stopped = is_own and manifest.stopped and manifest.config["max_duration"] == str(config.max_duration)
        stopped = stopped and not _stops_otherwise(manifest, steering)
        return cls(
            str(checkpoint.source), changes, clock, cursor, stopped, timeline, batches, ending.planned_steps, manifest
        )

    @classmethod
    def from_clock(cls, source: str, clock: Clock, planned: Timeline) -> "Continuation":
        return cls(source, {}, clock, None, False, planned, planned.batches, planned.planned_steps)

    @property
    def optional_arrays(self) -> list[str]:
        """Globs over what starts afresh if an allowed change has left the checkpoint without it."""
        return [glob for path in self.changes for glob in _ARRAYS.get(path.partition(".")[0], [])]

    def check_code(self, manifest: Manifest, code: Mapping[str, str], config: Config) -> None:
        """Where the settings are the same, the user's own code may still have changed."""
        changed = {path.partition(".")[0] for path in self.changes}
        is_unchanged = not changed and self.timeline == Timeline.from_dict(manifest.timeline)
        is_comparable = {
            "model or loss": not changed & {"model", "task", "batch_size", "train_dataset", "precision"},
            "optimizer": not changed & {"model", "optimizer", "methods"},
        }
        for name, digest in code.items():
            part = name.partition(";")[0]
            if is_comparable.get(part, is_unchanged) and manifest.identity["code"].get(name, digest) != digest:
                key, line = _CODE[part][0], f"code: the {part} from Python now computes something else"
                if not any(matches(other, config.allow_changes) for other in _CODE[part]):
                    _refuse(self.source, {key: line}, config)
                self.changes[key], is_unchanged = line, False

    def describe(self, saved: Manifest, now: Manifest) -> list[str]:
        """Every setting that differs from the run's own checkpoint, the harmless ones too."""
        current = without_secrets(_through_json(now.config))
        earlier = current | without_secrets({key: with_defaults(key, value) for key, value in saved.config.items()})
        keys = (key for key in current if key not in {*now.identity, "run_name", *_HOW_TO_GO_ON} - {"val_dataset"})
        harmless = [line for key in keys for _, line in _differences(key, earlier[key], current[key])]
        if has_other_held_out(saved, now.identity):
            harmless.append("val_dataset: other examples, so keep_best compares only the scores from here on")
        return [*self.changes.values(), *harmless, *(line for _, line in _differences("devices", saved.mesh, now.mesh))]


def steering_callbacks(written: Mapping[str, Any], config: Config) -> list[Any]:
    return [spec for spec, callback in zip(written["callbacks"], config.callbacks, strict=True) if callback.steers]


def without_tuning(datasets: Any) -> Any:
    """Data sets as they are written, less the settings that change only how fast they are read."""
    if isinstance(datasets, dict):
        return {key: without_tuning(value) for key, value in datasets.items() if key not in _TUNING}
    return list(map(without_tuning, datasets)) if isinstance(datasets, list) else datasets


def has_other_held_out(saved: Manifest, identity: Mapping[str, Any]) -> bool:
    """Not every run has stored the checksums that follow the fingerprints."""
    return any(
        old != new for old, new in zip(saved.identity["val_dataset"][1:], identity["val_dataset"][1:], strict=False)
    )


def start_of(
    given: Variables | None,
    load_path: Location | str | None,
    pretrained: Any,
    own: Checkpoint | None,
    config: Config,
) -> dict[str, Any]:
    """Where the first weights come from: a model, `load_path`, or a `pretrained` model.

    A run that has begun keeps its own, and is refused if it would now start from others.
    """
    source, path = first_weights_trace(load_path, pretrained), str(load_path) if load_path else None
    weights = fingerprint(given) if given and not load_path else None
    if own is None:
        return {"id": secrets.token_hex(6), "weights": weights, "load_path": path, "source": source}
    saved, changes = own.manifest.start, {}
    was_reset = not path and (saved["load_path"] or "").startswith(f"{own.folder.parent}/")  # by `reset_time`
    if was_reset or source == trace_of_checkpoint(own):  # or load_path names the very place that it goes on from
        return saved
    if (source != saved["source"]) if source and saved["source"] else _expanded(path) != _expanded(saved["load_path"]):
        key, then = "load_path" if path or saved["load_path"] else "model", saved["load_path"]
        now = path or (pretrained.address if pretrained else "the model")
        changes[key] = f"{key}: it started from other weights than {now} holds now"
        changes[key] += f", from {then}" if then and then != path else ""
    elif weights and saved["weights"] not in (None, weights):
        changes["model"] = "model: it started from other weights than the model holds now"
    elif path:
        changes = dict(
            line for key in _LOADING for line in _differences(key, own.manifest.config[key], getattr(config, key))
        )
    _refuse(own.source, changes, config)
    return saved


def check_same_everywhere(world: World, identity: Mapping[str, Any], start: dict[str, Any]) -> dict[str, Any]:
    """Processes that were given different jobs would mix them without an error. Returns the first one's `start`."""
    own = {key: identity[key] for key in identity if key != "code"} | {"model weights": start["weights"]}
    first, start = world.first(lambda: [own, start])
    if world.rank and (
        lines := [f"  {line}" for key in own for _, line in _differences(key, first[key], _through_json(own[key]))]
    ):
        problem = f"Process {world.rank} has another job than process 0. Give all one config, and seed your model."
        raise JComposerError("\n".join([problem, *lines[:_MOST_LINES]]))
    return start


def _expanded(path: str | None) -> str:
    return os.path.expandvars(path or "")


def _stops_otherwise(saved: Manifest, steering: list[Any]) -> bool:
    """Whether a callback that can stop the run has other settings than when it ended."""
    earlier, now = without_secrets(_through_json([with_defaults("callbacks", saved.config["callbacks"]), steering]))
    names = [list(spec) for spec in earlier if isinstance(spec, dict)]
    return any(isinstance(spec, dict) and list(spec) in names and spec not in earlier for spec in now)


def _data_settings(dataset: Any) -> dict[str, Any]:
    settings = next(iter(dataset.values())) if isinstance(dataset, dict) else {}
    return {key: value for key, value in settings.items() if key not in (*_LOCATIONS, *_TUNING, "per_process")}


def _identity_today(manifest: Manifest) -> dict[str, Any]:
    """A saved run had the default of every argument that has been added since."""
    data = _data_settings(with_defaults("train_dataset", manifest.config["train_dataset"]))
    identity = {key: with_defaults(key, value) for key, value in manifest.identity.items() if key not in _DATA}
    return _through_json(identity | {"train_dataset": data | manifest.identity["train_dataset"]})


def _refuse(source: object, changes: Mapping[str, str], config: Config) -> None:
    if refused := {path: line for path, line in changes.items() if not _is_allowed(path, config.allow_changes)}:
        keys = ", ".join(dict.fromkeys(path.partition(".")[0] for path in refused))
        lines = [f"  {line}" for line in refused.values()][:_MOST_LINES]
        advice = f"{_ADVICE} To go on with the change, set allow_changes: [{keys}]."
        raise JComposerError("\n".join([f"{source} is from a run with other settings.", *lines, advice]))


def _is_allowed(path: str, globs: list[str]) -> bool:
    """As in an override, a component's name may be left out."""
    key, _, rest = path.partition(".")
    return matches(path, globs) or ("." in rest and matches(f"{key}.{rest.partition('.')[2]}", globs))


def _differences(path: str, saved: Any, current: Any) -> Iterator[tuple[str, str]]:
    if isinstance(saved, dict) and isinstance(current, dict) and (saved.keys() == current.keys() or path == "methods"):
        for key in saved | current:
            yield from _differences(f"{path}.{key}", saved.get(key, "absent"), current.get(key, "absent"))
    elif isinstance(saved, list) and isinstance(current, list) and len(saved) == len(current) > 1:
        for index, pair in enumerate(zip(saved, current, strict=True)):
            yield from _differences(f"{path}.{index}", *pair)
    elif isinstance(saved, list) and isinstance(current, list) and len(saved) == len(current) == 1:
        yield from _differences(path, saved[0], current[0])
    elif saved != current:
        if "absent" in (saved, current):
            saved, current = (value if value == "absent" else "listed" for value in (saved, current))
        saved, current = (list(value) if isinstance(value, dict) else value for value in (saved, current))
        yield path, f"{path}: {saved} there, {current} here"


def _through_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _steady(batches: BatchPlan | None) -> BatchPlan | None:
    return batches and dataclasses.replace(batches, ramp=())


def _continued_timeline(checkpoint: Checkpoint, planned: Timeline, config: Config) -> tuple[Timeline, Timeline]:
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
        raise ConfigError(f"is {new} steps, but {checkpoint.source} is past that. {_ADVICE}", ("max_duration",))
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
