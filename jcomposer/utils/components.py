"""Components by name: `name`, `{name: {args}}`, `package.module:attribute`, or the object itself."""

import dataclasses
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .errors import ConfigError, at, suggest
from .validation import PYTHON_OBJECT, arguments_of, plain, plain_arguments, validate_arguments

__all__ = ["Component", "Registry", "as_list", "import_named"]

_SUFFIXES = "csv|tsv|txt|jsonl?|parquet|arrow|np[yz]|xlsx?|gz|zst|zip|tar|pth?|bin|ckpt|pkl|h5|onnx|safetensors"
_LOCATION = re.compile(rf"[/\\*~]|^[^:]*\.({_SUFFIXES})$", re.IGNORECASE)


@dataclass(frozen=True)
class Component:
    """A factory with checked arguments. Nothing has been built yet."""

    name: str
    factory: Callable[..., Any]
    args: Mapping[str, Any]

    def given(self, **offers: Any) -> "Component":
        """With those `offers` that the factory takes and the user left out, such as the data's sizes."""
        taken = {name: value for name, value in offers.items() if name in arguments_of(self.factory)}
        return dataclasses.replace(self, args={**taken, **self.args})

    def build(self) -> Any:
        with at(self.name):
            for name, argument in arguments_of(self.factory).items():
                if argument.default is argument.empty and name not in self.args:
                    raise ConfigError("is required.", (name,))
            return self.factory(**self.args)

    def plain(self) -> dict[str, Any]:
        """As a config would write it, defaults included, so that it keeps its meaning if they change."""
        defaults = {
            name: argument.default
            for name, argument in arguments_of(self.factory).items()
            if argument.default is not argument.empty and PYTHON_OBJECT not in str(plain(argument.default))
        }
        given = defaults | dict(self.args)
        in_order = {name: given[name] for name in arguments_of(self.factory) if name in given} | given
        return {self.name: plain_arguments(self.factory, in_order)}


@dataclass(frozen=True)
class Registry:
    """The built-in components of one kind. A factory's `renamed` maps old argument names to new ones.

    Attributes:
        for_locations: What to tell a user who gives a `PATH` in place of a name.
    """

    kind: str
    entries: Mapping[str, Callable[..., Any]]
    aliases: Mapping[str, str] = field(default_factory=dict)
    for_locations: str = ""

    def canonical(self, name: str | None) -> str | None:
        """One spelling for a name's cases and aliases."""
        return name if name is None or ":" in name else self.aliases.get(name.lower(), name.lower())

    def built_in(self, name: str | None) -> Callable[..., Any] | None:
        return self.entries.get(self.canonical(name) or "")

    def parse(self, spec: Any) -> Any:
        """A `Component` for a name with its arguments. Any other object is returned as it is."""
        if not isinstance(spec, str | Mapping):
            return spec
        name, args = self._name_and_arguments(spec)
        found = self._find(name)
        with at(name):
            if inspect.isclass(found) or inspect.isroutine(found):
                args = validate_arguments(found, args)
                return Component(str(self.canonical(name)), found, args)
            if args:
                raise ConfigError("is a finished object, which takes no arguments.")
        return Component(name, lambda: found, {})

    def build(self, spec: Any, expected: Any = object) -> Any:
        """The object that `spec` stands for, which must be an instance of `expected`."""
        parsed = self.parse(spec)
        built = parsed.build() if isinstance(parsed, Component) else parsed
        if not isinstance(built, expected):
            raise ConfigError(f"expected any {self.kind}, such as '{next(iter(self.entries))}', not {_briefly(built)}.")
        return built

    def build_all(self, specs: Any, expected: Any = object) -> list[Any]:
        built = []
        for index, spec in enumerate(as_list(specs)):
            with at(index):
                built.append(self.build(spec, expected))
        return built

    def plain(self, spec: Any) -> Any:
        """`spec` as a config file would hold it. An object that no name can rebuild is marked as such."""
        parsed = self.parse(spec)
        if isinstance(parsed, Component):
            return parsed.plain()
        described = plain(parsed)
        for name, factory in self.entries.items():
            if type(parsed) is factory and isinstance(described, dict):
                return {name: next(iter(described.values()))}
        return described

    def _name_and_arguments(self, spec: str | Mapping[str, Any]) -> tuple[str, Any]:
        if isinstance(spec, str):
            return spec, {}
        if len(spec) != 1:
            raise ConfigError(
                f"expected one {self.kind}, written as {{name: {{argument: value}}}}, "
                f"but found the keys {list(spec)}. Are its arguments indented under its name?"
            )
        ((name, args),) = spec.items()
        return str(name), {} if args is None else args

    def _find(self, name: str) -> Any:
        if name.startswith(PYTHON_OBJECT):
            raise ConfigError(f"this {self.kind} was {name}, which a file cannot hold. Pass it from Python.")
        if ":" in name and not _is_location(name):
            with at(name):
                return import_named(name)
        if (factory := self.built_in(name)) is None:
            raise ConfigError(f"is not a known {self.kind}. {self._hint(name)}", (name,))
        return factory

    def _hint(self, name: str) -> str:
        if name.endswith(".py"):
            return f"For your own, write {_module_of(name)}:attribute."
        if self.for_locations and (_is_location(name) or os.path.lexists(name)):
            return self.for_locations.replace("PATH", name)
        if "," in name:
            return "List several as [a, b]" + (", or with spaces after --methods." if self.kind == "method" else ".")
        if "." in name and all(map(str.isidentifier, name.split("."))):
            return f"For your own, write {':'.join(name.rsplit('.', 1))}."
        return suggest(name, self.entries)


def _is_location(name: str) -> bool:
    """A path, a URL or a name on the hub."""
    return ".py:" not in name and bool(_LOCATION.search(name))


def _module_of(file: str) -> str:
    return ".".join(re.findall(r"[^./\\]+", file.removesuffix(".py")))


def as_list(specs: Any) -> list[Any]:
    """Where a list of components is expected, one alone will do, or none, or one map of several."""
    if isinstance(specs, Mapping):
        return [{name: args} for name, args in specs.items()]
    return [] if specs is None else list(specs) if type(specs) in (list, tuple) else [specs]


def import_named(name: str) -> Any:
    module_name, _, attribute = name.partition(":")
    if module_name.endswith(".py"):
        raise ConfigError(f"names a file. Name its module, as in {_module_of(module_name)}:{attribute}.")
    if not all(part.isidentifier() for part in [*module_name.split("."), attribute]):
        raise ConfigError("is not an import string. Write it as package.module:attribute.")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # a console script does not look there by itself
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # a fault inside the user's module keeps its traceback
        raise ConfigError(f"there is no module '{module_name}' here or on PYTHONPATH.") from None
    if not hasattr(module, attribute):
        public = (name for name in vars(module) if not name.startswith("_"))
        raise ConfigError(f"'{module_name}' has no '{attribute}'. {suggest(attribute, public)}")
    return getattr(module, attribute)


def _briefly(value: Any) -> str:
    if inspect.isclass(value):
        return f"the class {value.__name__}; call it"
    if inspect.isfunction(value):
        return f"the function {value.__name__}; call it"
    if type(value).__module__.startswith("composer."):
        return f"Composer's own {type(value).__name__}; import it from jcomposer"
    if type(value).__module__.startswith("torch."):
        return f"PyTorch's {type(value).__name__}"
    return repr(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"
