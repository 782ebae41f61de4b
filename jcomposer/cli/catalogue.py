"""What `jcomposer list` shows."""

import inspect
import textwrap
from collections.abc import Mapping
from typing import Any

from ..config import recipes
from ..config.kinds import KINDS, registry_of
from ..utils.components import Component
from ..utils.errors import JComposerError, suggest
from ..utils.validation import arguments_of

__all__ = ["catalogue", "render"]

Entries = dict[str, dict[str, Any]]


def catalogue(kind: str | None = None) -> dict[str, Entries]:
    """By kind and name, each component's summary, its arguments' defaults, and those without one."""
    kinds = {
        f"{registry.kind}s": {name: _describe(name, factory) for name, factory in registry.entries.items()}
        for registry in map(registry_of, KINDS)
    }
    kinds["recipes"] = {
        name: {"summary": path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")}
        for name, path in recipes().items()
    }
    if kind is not None and kind not in kinds:
        raise JComposerError(f"There is no list of '{kind}'. {suggest(kind, kinds)}")
    return kinds if kind is None else {kind: kinds[kind]}


def render(kinds: Mapping[str, Entries], *, detailed: bool) -> str:
    if not detailed:
        return "\n".join(_wrapped(f"{kind}: {', '.join(entries)}", "") for kind, entries in kinds.items())
    lines = []
    for name, entry in (pair for entries in kinds.values() for pair in entries.items()):
        lines.append(_wrapped(f"{name}: {entry['summary']}", ""))
        defaults = (f"{key}={'null' if value is None else value}" for key, value in entry.get("defaults", {}).items())
        if arguments := ", ".join([*entry.get("required", []), *defaults]):
            lines.append(_wrapped(arguments, "    "))
    return "\n".join(lines)


def _describe(name: str, factory: Any) -> dict[str, Any]:
    return {
        "summary": (inspect.getdoc(factory) or "").partition("\n")[0],
        "required": [key for key, p in arguments_of(factory).items() if p.default is p.empty and key != "rngs"],
        "defaults": Component(name, factory, {}).plain()[name],
    }


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(text, 80, initial_indent=indent, subsequent_indent="    ")
