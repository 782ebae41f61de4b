"""Configs as YAML 1.2, in which `3e-4` is a number and `no` is text, and each key's line is known."""

import dataclasses
import io
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, SequenceNode, YAMLError

from ..core.errors import ConfigError, JComposerError, KeyPath, suggest
from ..data.text import decode_text
from .schema import Config, Provenance, canonical_key

__all__ = ["dump_yaml", "load", "parse_yaml", "recipes"]

_RECIPES = Path(__file__).parents[1] / "recipes"
_MAX_BYTES = 2**20
_MAX_VALUES = 100_000  # aliases can make a small file stand for billions


def recipes() -> dict[str, Path]:
    """The shipped configs, by name."""
    return {path.stem: path for path in sorted(_RECIPES.glob("*.yaml"))}


def load(source: str | os.PathLike[str] | Mapping[str, Any] | Config) -> Config:
    """A `Config` from a recipe's name, a YAML or JSON file, a run's folder or a dict; or a copy of one."""
    if isinstance(source, Config):
        return dataclasses.replace(source)
    if isinstance(source, Mapping):
        return _from_mapping(source, Provenance())
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"a config is a recipe's name, a path, a dict or a Config, not a {type(source).__name__}.")
    path = _find(os.fspath(source))
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise JComposerError(f"{path} cannot be read: {error.strerror}.") from None
    if len(raw) > _MAX_BYTES:
        raise JComposerError(f"{path} is over 1 MiB, so it is hardly a config. Check the path.")
    content, places = parse_yaml(decode_text(raw, str(path)), str(path))
    if not isinstance(content, Mapping):
        raise ConfigError("expected keys and values, such as 'model: mlp'.", origin=str(path))
    if path.parent != _RECIPES and (beside := str(path.absolute().parent)) not in sys.path:
        sys.path.append(beside)  # for the module:attribute names in it
    if path.parent == Path(source):  # a run's folder, wherever it has moved to
        content = {**content, "run_dir": str(path.parent)}
    return _from_mapping(content, Provenance(path.stem, {(): str(path), **places}))


def parse_yaml(text: str, name: str) -> tuple[Any, dict[KeyPath, str]]:
    """The content as plain data, and the place of each key in it."""
    try:
        root = YAML(typ="safe", pure=True).compose(text)
        places: dict[KeyPath, str] = {}
        for count, (path, line) in enumerate(_lines(root, ())):
            if count > _MAX_VALUES:
                raise ConfigError(f"expands to over {_MAX_VALUES:,} values. Use fewer aliases.", origin=name)
            # Later checks know a method by its name, and not by its place in the list.
            places[path] = places[tuple(key for key in path if isinstance(key, str))] = f"{name}:{line}"
        return YAML(typ="safe", pure=True).load(text), places
    except RecursionError:
        raise ConfigError("is nested too deeply, or holds itself.", origin=name) from None
    except (YAMLError, ValueError, TypeError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
        if "duplicate key" in problem:
            problem = f"{problem.partition(' with value')[0]}. Keep one"
        elif "'\\t'" in problem:
            problem = "found a tab. Indent with spaces"
        elif "\u00a0" in text or "```" in text:
            problem += ". Remove any no-break spaces and Markdown fences that came with a paste"
        raise ConfigError(f"{problem}.", origin=f"{name}:{mark.line + 1}" if mark else name) from None


def dump_yaml(content: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda data: True
    yaml.width = 110
    yaml.dump(dict(content), text)
    return text.getvalue()


def _find(name: str) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111  (pathlib's raises for an unknown user)
    for candidate in (path, recipes().get(name), path / "config.yaml"):
        if candidate and os.path.exists(candidate) and not candidate.is_dir():  # noqa: PTH110  (likewise, for a long name)
            return candidate
    nearby = [str(file) for pattern in ("*.yaml", "*.yml") for file in path.parent.glob(pattern)]
    raise JComposerError(f"'{name}' is neither a config file nor a recipe. {suggest(name, [*recipes(), *nearby[:20]])}")


def _lines(node: Node | None, path: KeyPath) -> Iterator[tuple[KeyPath, int]]:
    if isinstance(node, MappingNode):
        for key, value in node.value:
            inner = (*path, "methods" if not path and key.value == "algorithms" else str(key.value))
            yield inner, key.start_mark.line + 1
            yield from _lines(value, inner)
    elif isinstance(node, SequenceNode):
        for index, value in enumerate(node.value):
            if isinstance(value.value, str):
                yield (*path, index, value.value), value.start_mark.line + 1
            yield (*path, index), value.start_mark.line + 1
            yield from _lines(value, (*path, index))


def _from_mapping(content: Mapping[str, Any], provenance: Provenance) -> Config:
    settings: dict[str, Any] = {}
    with Config(provenance=provenance).locating_errors():
        for key, value in content.items():
            if (name := canonical_key(str(key))) in settings:
                raise ConfigError("is given as both methods and algorithms. Keep one.", (name,))
            settings[name] = value
    return Config(**settings, provenance=provenance)
