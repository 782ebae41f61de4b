"""Changing a config by `key.path=value`."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..utils.components import Registry, as_list
from ..utils.errors import ConfigError, at, require
from ..utils.validation import arguments_of, validate_arguments
from .composer.keys import OPTIONS, RENAMED, TRANSLATED, turn_of
from .kinds import KINDS, LISTS, SINGLES, name_of, registry_of
from .schema import KEYS, Config, Evaluator, canonical_key, dataset_key, suggest_key
from .text import parse_yaml

__all__ = [
    "full_path",
    "parse_override",
    "with_datadir",
    "with_listed",
    "with_overrides",
    "with_settings",
]

_TEXT_KEYS = {"run_name", "run_dir", "save_folder", "save_filename", "load_path", "datadir", "label"}
_TEXT_KEYS |= {"checkpoint_filepath", "checkpoint_folder", "composer_version"}


def parse_override(text: str) -> tuple[str, Any]:
    """The key path and the value of `key.path=value`. The value is YAML, but a name or path stays text."""
    path, equals, value = text.partition("=")
    if not equals or not all(path.split(".")):
        raise ConfigError(f"'{text}' is not an override. Write key.path=value, such as optimizer.lr=0.1.")
    if not value.strip():  # it would fall back to a default, as if no seed or checkpoint had been asked for
        raise ConfigError(f"'{text}' has no value. Is a shell variable not set? To clear the key, write {path}=null.")
    if path.rpartition(".")[2] in _TEXT_KEYS and value != "null":
        return path, value
    try:
        return path, parse_yaml(value, text)[0]
    except ConfigError as error:
        raise ConfigError(error.problem, origin=f"override {text}") from None


def full_path(config: Config, path: str) -> str:
    """`path`, or the one path in `config` that ends with it, such as `optimizer.sgd.lr` for `lr`."""
    known = [*KEYS, *RENAMED, *TRANSLATED]
    if path.partition(".")[0] in known:
        return path
    paths = []
    for key in KINDS:
        for spec in as_list(getattr(config, key)):
            factory = registry_of(key).built_in(name := name_of(spec))
            written = spec.get(name) if isinstance(spec, Mapping) else None
            arguments = [
                *(arguments_of(factory) if factory else ()),
                *(written if isinstance(written, Mapping) else ()),
            ]
            arguments += getattr(factory, "renamed", ())
            paths += [f"{key}.{name}.{argument}" for argument in arguments if argument != "rngs"]
    unused = [f"{key}.{option}" for key, options in OPTIONS.items() for option in options]
    found = sorted({each for each in paths if each.endswith(f".{path}")})
    found = [each for each in unused if each.endswith(f".{path}")] or found
    if len(found) > 1:
        raise ConfigError(f"may mean {' or '.join(found)}. Spell it out.")
    if not found:
        hint = suggest_key(path, [*known, *(each.rpartition(".")[2] for each in paths), "restart"])
        hint = "To check a run without training it, use jcomposer plan." if path == "dry_run" else hint
        raise ConfigError(f"is neither a flag nor a key. {hint}")
    return found[0]


def with_overrides(config: Config, overrides: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> Config:
    """A copy of `config` with each dotted path set. The components that it holds are not changed."""
    pairs = overrides.items() if isinstance(overrides, Mapping) else overrides
    spellings: dict[str, str] = {}
    for key in overrides if isinstance(overrides, Mapping) else ():
        first = spellings.setdefault(RENAMED.get(key, key), key)
        require(first == key, key, f"and {first} set the same thing. Give one.")
    for dotted, value in sorted(pairs, key=lambda pair: turn_of(pair[0].partition(".")[0])):
        config = _with_path(config, dotted, value, place=None)
    return config


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """The same for a file's top-level keys, whose places `config` knows already."""
    for key in sorted(settings, key=turn_of):
        with config.locating_errors():
            if key in TRANSLATED:
                changed = _with_path(config, key, settings[key], config.provenance.place_of((key,)))
                config = dataclasses.replace(changed, provenance=config.provenance) if key == "evaluators" else changed
            else:
                config = dataclasses.replace(config, **{key: settings[key]})
    return config


def with_listed(config: Config, key: str, names: Sequence[str]) -> Config:
    """Exactly these components under `key`. One that the config has already keeps its arguments."""
    canonical = registry_of(key).canonical
    listed = {canonical(name_of(spec)): spec for spec in as_list(getattr(config, key))}
    chosen = [listed.get(canonical(name), name) for name in names]
    return with_overrides(config, {key: chosen if key in LISTS or len(chosen) > 1 else next(iter(chosen), None)})


def with_datadir(config: Config, datadir: str | os.PathLike[str]) -> Config:
    """Points the data sets at this folder. Evaluators with other `files`, or with several folders, keep their own."""
    held_out: list[Any] = []
    _map_datasets(held_out.append, config.val_dataset)
    trains = config.train_dataset is not None or not held_out
    role, lead = ("train_dataset", config.train_dataset) if trains else ("val_dataset", held_out[0])
    key, name = "files" if _takes(lead, "files") else "datadir", name_of(lead) or ""
    has_files = _takes(lead, key) or ":" in name or (name and not registry_of("train_dataset").built_in(name))
    require(has_files, "datadir", f"has no effect, since {role} reads no folder.")
    folders = {str(folder) for spec in held_out if (folder := _argument(spec, "datadir"))}

    def pointed(spec: Any) -> Any:
        own = _argument(spec, key)
        is_alike = str(own) == str(_argument(lead, key)) or (key == "datadir" and (not own or len(folders) == 1))
        return (
            _set_component(registry_of("train_dataset"), spec, [key], datadir)[0]
            if is_alike and _takes(spec, key)
            else spec
        )

    changed = with_overrides(config, {f"train_dataset.{key}": datadir}) if trains else config
    return dataclasses.replace(changed, val_dataset=_map_datasets(pointed, config.val_dataset))


def _map_datasets(function: Callable[[Any], Any], evaluators: Any) -> Any:
    if isinstance(evaluators, list):
        return [_map_datasets(function, entry) for entry in evaluators]
    if isinstance(evaluators, Evaluator):
        return dataclasses.replace(evaluators, dataset=_map_datasets(function, evaluators.dataset))
    if inner := dataset_key(evaluators):
        return {**evaluators, inner: _map_datasets(function, evaluators[inner])}
    return None if evaluators is None else function(evaluators)


def _with_path(config: Config, dotted: str, value: Any, place: str | None) -> Config:
    key, *rest = dotted.split(".")
    key = canonical_key(key)
    if key == "datadir" and not rest:
        return config if value is None else with_datadir(config, value)
    if key == "evaluators" and rest:  # they have become these
        key = "val_dataset"
    if key in TRANSLATED:
        with at(key):
            changes = TRANSLATED[key](config, key, _set(None, rest, value))
        for change in changes.items():
            config = _with_path(config, *change, place)
        return config
    with at(key):
        changed, path = _set_key(key, getattr(config, key), rest, value)
    provenance = config.provenance.rewritten((key, *path), place)
    return dataclasses.replace(config, **{key: changed}, provenance=provenance)


def _takes(dataset: Any, key: str) -> bool:
    factory = registry_of("train_dataset").built_in(name_of(dataset))
    return bool(factory and key in arguments_of(factory))


def _argument(spec: Any, key: str) -> Any:
    arguments = next(iter(spec.values()), None) if isinstance(spec, Mapping) else spec
    return arguments.get(key) if isinstance(arguments, Mapping) else getattr(arguments, key, None)


def _set_key(key: str, old: Any, path: list[str], value: Any) -> tuple[Any, list[Any]]:
    """The new value of a top-level key, and the full path of what changed in it."""
    if not path:
        return value, []
    if key == "val_dataset":
        return _set_evaluators(old, path, value)
    if key in LISTS:
        return _set_listed(registry_of(key), as_list(old), path, value)
    if key in SINGLES:
        return _set_component(registry_of(key), old, path, value)
    return _set(None if key == "device" else old, path, value), path  # Composer's --device.gpu.n_gpus names one


def _set_evaluators(old: Any, path: list[str], value: Any) -> tuple[Any, list[Any]]:
    """A path without a number means every evaluator, and one that is not an evaluator's own, its data set."""
    if isinstance(old, list) and old:
        if not path[0].isdecimal():
            return [_set_evaluators(spec, path, value)[0] for spec in old], []
        index = _index(old, path[0])
        changed, inner = _set_evaluators(old[index], path[1:], value) if path[1:] else (value, [])
        return [*old[:index], changed, *old[index + 1 :]], [index, *inner]
    held = dataset_key(old)
    if path[0] in arguments_of(Evaluator) and (path[0] != "dataset" or len(path) == 1):
        return _set(old if held or isinstance(old, Evaluator) else {"dataset": old}, path, value), path
    path = path[1:] if Evaluator.renamed.get(path[0], path[0]) == "dataset" else path
    if not held:
        return _set_component(registry_of("train_dataset"), old or None, path, value)
    changed, inner = _set_component(registry_of("train_dataset"), old[held], path, value)
    return {**old, held: changed}, [held, *inner]


def _set_listed(registry: Registry, specs: list[Any], path: list[str], value: Any) -> tuple[Any, list[Any]]:
    """An entry is picked by its number or its name. A name that is not listed yet is added."""
    names = [registry.canonical(name_of(spec)) for spec in specs]
    if path[0].isdecimal():
        index, path = _index(specs, path[0]), path[1:]
    elif (name := registry.canonical(path[0])) in names:
        index = names.index(name)
    else:
        index, specs = len(specs), [*specs, path[0]]
    changed, inner = _set_component(registry, specs[index], path, value) if path else (value, [])
    return [*specs[:index], changed, *specs[index + 1 :]], [index, *inner]


def _set_component(registry: Registry, spec: Any, path: list[str], value: Any) -> tuple[Any, list[Any]]:
    """The path may leave out the component's name. Naming another component replaces it."""
    name = name_of(spec)
    if name is not None and registry.canonical(path[0]) == registry.canonical(name):
        path = [name, *path[1:]]
    if name is None and spec is not None and path[0] not in registry.entries:
        return _set(spec, path, value), path
    if name is not None and path[0] != name and path[0] not in registry.entries:
        path = [name, *path]
    if path[0] != name or isinstance(spec, str):
        spec = {}
    if not isinstance(spec, Mapping):  # an object, picked by its name
        return _set(spec, path[1:], value), path
    return _set(spec, path, value), path


def _set(old: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    key, *rest = path
    with at(key):
        if old is None or isinstance(old, Mapping):
            return {**(old or {}), key: _set((old or {}).get(key), rest, value)}
        if isinstance(old, list | tuple):
            index = _index(old, key)
            return [*old[:index], _set(old[index], rest, value), *old[index + 1 :]]
        if not dataclasses.is_dataclass(old) or isinstance(old, type):
            raise ConfigError(f"cannot be set, since {old!r:.60} has no keys.")
        inner = _set(getattr(old, key, None), rest, value)
    return dataclasses.replace(old, **validate_arguments(type(old), {key: inner}))


def _index(entries: Sequence[Any], key: str) -> int:
    if not key.isdecimal() or int(key) >= len(entries):
        raise ConfigError(f"has no entry {key}. It is a list of {len(entries)}, numbered from 0.")
    return int(key)
