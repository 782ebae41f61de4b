"""The native config as a JSON Schema, with which an editor completes keys and marks mistakes."""

import contextlib
import inspect
import typing
from typing import Any

import pydantic

from ..parallel import Parallelism
from ..utils.components import Registry
from ..utils.time import Time
from ..utils.validation import PYTHON_OBJECT, arguments_of, plain
from .kinds import KINDS, LISTS, registry_of
from .schema import KEYS, Config, Evaluator

__all__ = ["json_schema"]

Schema = dict[str, Any]

_IMPORT = r"^[\w.]+:\w+$"
_NULL = {"type": "null"}


def json_schema() -> Schema:
    """It knows names and types. What depends on other keys or on the data is left to `jcomposer config`."""
    registries = {key: registry_of(key) for key in KINDS}
    named: Schema = {key: {"$ref": f"#/definitions/{registry.kind}"} for key, registry in registries.items()}
    evaluator = _arguments(Evaluator)
    evaluator["properties"]["dataset"] = named["val_dataset"]
    named["val_dataset"] = {"anyOf": [named["val_dataset"], evaluator]}

    properties = {key: schema for key, schema in _arguments(Config)["properties"].items() if key in KEYS}
    for key, one in named.items():
        several = [{"type": "array", "items": one}] * (key in LISTS or key == "val_dataset")
        properties[key] = {"anyOf": [one, *several, _NULL]}
    properties |= {"algorithms": properties["methods"], "parallelism": {"anyOf": [_arguments(Parallelism), _NULL]}}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A jcomposer config",
        **_object(properties),
        "definitions": {registry.kind: _component(registry) for registry in registries.values()},
    }


def _component(registry: Registry) -> Schema:
    entries = {**registry.entries, **{alias: registry.entries[name] for alias, name in registry.aliases.items()}}
    with_arguments = {
        name: {"description": (inspect.getdoc(factory) or "").partition("\n")[0], "anyOf": [_arguments(factory), _NULL]}
        for name, factory in entries.items()
    }
    mapping: Schema = _object(with_arguments) | {"patternProperties": {_IMPORT: {}}}
    return {"anyOf": [{"enum": list(entries)}, {"type": "string", "pattern": _IMPORT}, mapping]}


def _arguments(factory: Any) -> Schema:
    properties = {name: _argument(parameter) for name, parameter in arguments_of(factory).items() if name != "rngs"}
    properties |= {old: properties[new] for old, new in getattr(factory, "renamed", {}).items() if new in properties}
    function = factory.__init__ if inspect.isclass(factory) else factory
    return _object(properties) | {"additionalProperties": inspect.getfullargspec(function).varkw is not None}


def _argument(parameter: inspect.Parameter) -> Schema:
    annotation, schema = parameter.annotation, Schema()
    if Time in (options := typing.get_args(annotation)):
        schema = {"type": ["string", "number", *["null"] * (type(None) in options)]}
    elif annotation is not parameter.empty:
        with contextlib.suppress(pydantic.PydanticUserError):  # it takes Python objects too, so anything goes
            schema = pydantic.TypeAdapter(annotation).json_schema()
    has_default = parameter.default is not parameter.empty and PYTHON_OBJECT not in str(plain(parameter.default))
    return ({} if "$defs" in schema else schema) | ({"default": plain(parameter.default)} if has_default else {})


def _object(properties: Schema) -> Schema:
    inherits = {"type": ["string", "array"], "description": "Files or recipes whose settings at this place come first."}
    return {"type": "object", "properties": properties | {"inherits": inherits}, "additionalProperties": False}
