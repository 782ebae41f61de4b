"""Checks settings against a function's own signature, and writes them back as plain data."""

import dataclasses
import functools
import inspect
import math
import os
import re
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .errors import ConfigError, at, require, suggest
from .time import Time

__all__ = [
    "PYTHON_OBJECT",
    "arguments_of",
    "by_name",
    "expand_path",
    "is_own_dataclass",
    "plain",
    "plain_arguments",
    "validate",
    "validate_arguments",
    "without_metadata",
    "written_arguments",
]

PYTHON_OBJECT = "<python "  # starts the stand-in for an object that a file cannot hold
# Where pydantic's own words would puzzle.
_WANTED = {"path_type": "a path", "sequence_str": "a list", "int_parsing_size": "an integer below 2**63"}


def arguments_of(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = list(_signature(factory).parameters.values())[inspect.isclass(factory) :]  # without self
    named = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    internal = getattr(factory, "internal", ())  # fields that no config sets
    return {parameter.name: parameter for parameter in named if parameter.name not in internal}


@functools.cache
def _signature(factory: Any) -> inspect.Signature:
    function = factory.__init__ if inspect.isclass(factory) else factory  # nnx's metaclass hides it
    try:
        return inspect.signature(function, eval_str=True)
    except (NameError, AttributeError, TypeError):  # annotations that only a type checker can resolve
        return inspect.signature(function)


def validate_arguments(factory: Any, args: Any) -> dict[str, Any]:
    """`args` under their current names and in their annotated types."""
    if not isinstance(args, Mapping):
        raise ConfigError(f"expected arguments as {{name: value}}, not {args!r}.")
    known, renamed = arguments_of(factory), getattr(factory, "renamed", {})
    open_ended = any(p.kind == p.VAR_KEYWORD for p in _signature(factory).parameters.values())
    checked: dict[Any, Any] = {}
    for key, value in args.items():
        name = renamed.get(key, key)
        with at(key):
            if name in checked:
                raise ConfigError(f"sets '{name}' a second time. Keep one spelling.")
            if name not in known and not (known and open_ended):
                hint = suggest(key, known.keys() - {"rngs", "clock"}) if known else "This takes no arguments."
                is_annotated = inspect.isclass(factory) and key in inspect.get_annotations(factory)
                if is_annotated and not is_own_dataclass(factory):
                    hint = f"Put @dataclass(frozen=True) above {factory.__name__}."
                raise ConfigError(f"is not a known key. {hint}")
            checked[name] = validate(known[name].annotation, value) if name in known else value
    return checked


def is_own_dataclass(kind: type) -> bool:
    """By itself, and not by inheritance."""
    return "__dataclass_fields__" in vars(kind)


def without_metadata(annotation: Any) -> Any:
    return typing.get_args(annotation)[0] if typing.get_origin(annotation) is typing.Annotated else annotation


def validate(annotation: Any, value: Any) -> Any:
    import pydantic  # not needed by a loop that only imports methods

    kind = without_metadata(annotation)
    options = tuple(map(without_metadata, typing.get_args(kind))) or (kind,)
    if annotation in (inspect.Parameter.empty, Any) or isinstance(annotation, str):
        return value
    if isinstance(value, str) and value.startswith(PYTHON_OBJECT):
        raise ConfigError(f"was {value}, which a file cannot hold. Pass it from Python.")
    if Time in options and value is not None and not (float in options and isinstance(value, float)):
        return Time.parse(value)
    if isinstance(value, bool) and bool not in options and {int, float} & set(options):
        raise ConfigError(f"expected a number, not {value}.")
    try:
        checked = _adapter(annotation).validate_python(value.item() if isinstance(value, np.generic) else value)
    except pydantic.ValidationError as error:
        raise ConfigError(_explain(error.errors(), value, options)) from None
    if isinstance(checked, float) and not math.isfinite(checked):
        raise ConfigError(f"expected a finite number, not {value}.")
    return checked


@functools.cache
def _adapter(annotation: Any) -> Any:
    import pydantic

    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(annotation, config=None if dataclasses.is_dataclass(annotation) else config)


def _explain(errors: list[Any], value: Any, options: tuple[Any, ...]) -> str:
    if options and all(isinstance(option, str) for option in options):
        return f"{value!r} is unknown. {suggest(value, options)}"
    said = (_WANTED.get(error["type"], error["msg"]) for error in errors)
    wanted = dict.fromkeys(re.sub(r"^Input should be |, (?!').*", "", text) for text in said)
    quote = " Put it in quotes." if str in options and not isinstance(value, list | dict | None) else ""
    return f"expected {' or '.join(wanted)}, not {value!r:.80}.{quote}"


def expand_path(path: str | os.PathLike[str], key: str, **placeholders: str) -> Path:
    """An absolute path, with `~`, environment variables and placeholders such as `{run_name}` filled in."""
    text = os.fspath(path)
    require(text and "\0" not in text, key, "is not a path.")
    require("://" not in text, key, f"{text} is a URL. Only local paths are implemented.")
    if os.path.exists(at_home := os.path.expanduser(text)):  # noqa: PTH110, PTH111  (pathlib's would raise)
        text = at_home  # a folder's real name may hold a dollar sign
    else:
        for name in re.findall(r"\$\{?([A-Za-z_]\w*)", text):
            require(name in os.environ, key, f"uses ${name}, which is not set.")
        text = os.path.expandvars(text)
        text = os.path.expanduser(text)  # noqa: PTH111  (pathlib's would raise)
        require(not text.startswith("~"), key, f"{text} is in the home of no known user.")
    if placeholders:
        for name in re.findall(r"\{(\w+)\}", text):
            require(
                name in placeholders or os.path.exists(text),  # noqa: PTH110
                key,
                f"has the unknown placeholder {{{name}}}. {suggest(name, placeholders)}",
            )
        text = re.sub(r"\{(\w+)\}", lambda match: placeholders.get(match[1], match[0]), text)
    return Path(os.path.abspath(text))  # noqa: PTH100  (resolving would follow links)


def plain(value: Any) -> Any:
    """`value` as JSON and YAML can hold it."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Time | os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [plain(item) for item in value]
    name = f"{PYTHON_OBJECT}{getattr(value, '__qualname__', type(value).__qualname__)}>"
    if dataclasses.is_dataclass(value) and not inspect.isclass(value):
        settings = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init and f.repr}
        return {name: plain_arguments(type(value), settings)}
    return name


def plain_arguments(factory: Any, args: Mapping[str, Any]) -> dict[str, Any]:
    """With each time in one spelling, so that equal settings compare equal."""
    times = {name for name, p in arguments_of(factory).items() if Time in typing.get_args(p.annotation)}
    return {name: plain(Time.parse(x) if name in times and isinstance(x, str | int) else x) for name, x in args.items()}


def written_arguments(spec: Any) -> Mapping[str, Any]:
    """Those of a component that is written as `{name: arguments}`. A bare name has none."""
    return next(iter(spec.values())) if isinstance(spec, Mapping) else {}


def by_name(entries: list[Any]) -> dict[Any, Any]:
    """A written list of components, by their names if those tell them apart, and else by their indices."""
    named = dict(next(iter(entry.items())) for entry in entries if isinstance(entry, dict) and len(entry) == 1)
    return named if len(named) == len(entries) else dict(enumerate(entries))
