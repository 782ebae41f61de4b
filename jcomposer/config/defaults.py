"""Written settings with and without their defaults, so that a release which adds one still knows its earlier runs."""

from collections.abc import Mapping
from typing import Any

from ..utils.components import Component, Registry
from ..utils.validation import plain
from .kinds import KINDS, registry_of
from .resolve import resolve
from .schema import Config

__all__ = ["with_defaults", "without_defaults"]


def with_defaults(key: str, written: Any) -> Any:
    """The components under `key`, with the default of each argument that they had no word for when it was written."""
    if key in KINDS and isinstance(written, list):
        return [with_defaults(key, spec) for spec in written]
    if key in KINDS and isinstance(written, dict) and "dataset" in written:  # an evaluator
        return written | {"dataset": with_defaults(key, written["dataset"])}
    if key in KINDS and isinstance(written, dict):
        return {name: _filled(args, _defaults(registry_of(key), name)) for name, args in written.items()}
    return written


def without_defaults(written: Mapping[str, Any]) -> dict[str, Any]:
    """Only what was chosen: the keys, and the arguments of their components, that differ from their defaults."""
    optional = tuple(key for key in written if getattr(Config(), key) is not None and key not in KINDS)
    usual = resolve(Config(), optional).written
    chosen = {key: value for key, value in written.items() if value != usual.get(key) and value != []}
    return {key: _chosen(registry_of(key), value) if key in KINDS else value for key, value in chosen.items()}


def _defaults(registry: Registry, name: str) -> dict[str, Any]:
    """Of built-in components only, since a checkpoint must not have the user's code imported."""
    if (factory := registry.entries.get(name)) is None:
        return {}
    return Component(name, factory, {}).plain()[name] | plain(getattr(factory, "usual", {}))


def _filled(args: Any, defaults: dict[str, Any]) -> Any:
    return defaults | args if isinstance(args, dict) else args


def _chosen(registry: Registry, written: Any) -> Any:
    if isinstance(written, list):
        return [_chosen(registry, spec) for spec in written]
    if not isinstance(written, dict):
        return written
    if "dataset" in written:  # an evaluator
        return written | {"dataset": _chosen(registry, written["dataset"])}
    ((name, args),) = written.items()
    defaults = _defaults(registry, name)
    left_out = dict.fromkeys(getattr(registry.entries.get(name), "usual", {}))  # these follow the model
    usual = [*defaults.items(), *left_out.items()]
    return {name: {key: value for key, value in args.items() if (key, value) not in usual}}
