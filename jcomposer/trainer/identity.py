"""What makes two runs the same one, and how their differences are worded."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ..checkpoint import Manifest
from ..config.defaults import with_defaults
from ..config.resolve import RunConfig
from ..config.schema import Role, keys_with
from ..core.paths import matches
from ..data.pipeline.loader import Loader
from ..parallel import World
from ..utils.errors import JComposerError
from ..utils.validation import written_arguments

__all__ = [
    "ADVICE",
    "check_same_everywhere",
    "differences",
    "has_other_held_out",
    "identity_of",
    "refuse_changes",
    "steering_callbacks",
    "stored_identity",
    "through_json",
    "without_tuning",
]

# The data may move, since its content is compared.
_LOCATIONS = (
    *("datadir", "download", "files", "images", "labels", "remote", "local"),
    *("class_index", "mix", "columns", "tokenizer"),
)
_DATA = ("train_dataset", "val_dataset")
_TUNING = ("num_workers", "cache_dir", "cache_limit")
ADVICE = "Change that back, choose another run_name or run_dir, or pass --restart (restart=True in Python)."
_MOST_LINES = 8


def identity_of(written: Mapping[str, Any], model: Any, loader: Loader, precision: str) -> dict[str, Any]:
    """What decides the course of the training, apart from its length."""
    order = {"shuffle": loader.shuffle, "drop_last": loader.plan.drop_last, "content": loader.content}
    order |= {"checksum": checksum} if (checksum := loader.source.checksum()) else {}
    methods: list[Any] = [{spec: {}} if isinstance(spec, str) else spec for spec in written["methods"]]
    return {key: written[key] for key in keys_with(Role.RESUME)} | {
        "model": model,
        "methods": {name: args for spec in methods for name, args in spec.items()},
        "train_dataset": _data_settings(written["train_dataset"]) | order,
        "precision": precision,
    }


def steering_callbacks(written: Mapping[str, Any], config: RunConfig) -> list[Any]:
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


def check_same_everywhere(world: World, identity: Mapping[str, Any], start: dict[str, Any]) -> dict[str, Any]:
    """Processes that were given different jobs would mix them without an error. Returns the first one's `start`."""
    own = {key: identity[key] for key in identity if key != "code"} | {"model weights": start["weights"]}
    first, start = world.first(lambda: [own, start])
    form = "  {}: {} in process 0, {} in this one"
    lines = [line for key in own for _, line in differences(key, first[key], through_json(own[key]), form)]
    if world.rank and lines:
        problem = f"Process {world.rank} has other settings than process 0."
        problem += " Give every process the same config, and seed your model."
        raise JComposerError("\n".join([problem, *lines[:_MOST_LINES]]))
    return start


def stored_identity(manifest: Manifest) -> dict[str, Any]:
    """A saved run had the default of every argument that has been added since."""
    data = _data_settings(with_defaults("train_dataset", manifest.config["train_dataset"]))
    identity = {key: with_defaults(key, value) for key, value in manifest.identity.items() if key not in _DATA}
    return through_json(identity | {"train_dataset": data | manifest.identity["train_dataset"]})


def _data_settings(dataset: Any) -> dict[str, Any]:
    settings = written_arguments(dataset)
    return {key: value for key, value in settings.items() if key not in (*_LOCATIONS, *_TUNING, "per_process")}


def refuse_changes(source: object, changes: Mapping[str, str], config: RunConfig, advice: str = ADVICE) -> None:
    if refused := {path: line for path, line in changes.items() if not _is_allowed(path, config.allow_changes)}:
        keys = ", ".join(dict.fromkeys(path.partition(".")[0] for path in refused))
        lines = [f"  {line}" for line in refused.values()][:_MOST_LINES]
        advice += f" To resume with the change, set allow_changes: [{keys}]."
        raise JComposerError("\n".join([f"{source} is from a run with other settings.", *lines, advice]))


def _is_allowed(path: str, globs: list[str]) -> bool:
    """As in an override, a component's name may be left out."""
    key, _, rest = path.partition(".")
    return matches(path, globs) or ("." in rest and matches(f"{key}.{rest.partition('.')[2]}", globs))


def differences(path: str, saved: Any, current: Any, form: str = "{}: was {}, is now {}") -> Iterator[tuple[str, str]]:
    """Each path that differs, and a line in the `form` with the path and both values."""
    if isinstance(saved, dict) and isinstance(current, dict) and (saved.keys() == current.keys() or path == "methods"):
        for key in saved | current:
            yield from differences(f"{path}.{key}", saved.get(key, "absent"), current.get(key, "absent"), form)
    elif isinstance(saved, list) and isinstance(current, list) and len(saved) == len(current) > 1:
        for index, (old, new) in enumerate(zip(saved, current, strict=True)):
            yield from differences(f"{path}.{index}", old, new, form)
    elif isinstance(saved, list) and isinstance(current, list) and len(saved) == len(current) == 1:
        yield from differences(path, saved[0], current[0], form)
    elif saved != current:
        if "absent" in (saved, current):
            saved, current = (value if value == "absent" else "listed" for value in (saved, current))
        saved, current = (list(value) if isinstance(value, dict) else value for value in (saved, current))
        yield path, form.format(path, saved, current)


def through_json(value: Any) -> Any:
    return json.loads(json.dumps(value))
