"""Which of a checkpoint's arrays a run takes. Nothing is rounded, and nothing is left out without a word."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.model.reference import REFERENCE
from ..core.paths import matches
from ..utils.errors import ConfigError, JComposerError, suggest, warn
from .pieces import signature

__all__ = ["Selection"]


@dataclass(frozen=True)
class Selection:
    """By default everything, and strictly.

    Attributes:
        ignored: Globs over arrays that are left out. One that matches a weight also takes its moments and averages.
        strict: Whether a weight that only one side has is an error.
        optional: Globs over arrays that may differ in any way.
        advice: What an error ends with.
        target: What an error calls the side that loads.
    """

    ignored: Sequence[str] = ()
    strict: bool = True
    optional: Sequence[str] = ()
    advice: str = ""
    target: str = "this model and optimizer"

    def choose(self, saved: Mapping[str, str], wanted: Mapping[str, Any], source: object) -> list[str]:
        """The names to load, given each saved one's signature and each wanted one's shape."""
        ignored = self._ignored([*saved, *wanted])
        ignored |= {name for name in saved.keys() ^ wanted.keys() if REFERENCE in name}  # one task's, not the model's
        saved = {name: like for name, like in saved.items() if name not in ignored}
        needed = {name: signature(like) for name, like in wanted.items() if name not in ignored}
        different = {
            n: f"{n} (found {saved[n]}, expected {like})"
            for n, like in needed.items()
            if not _fits(saved.get(n, like), like)
        }
        problems = {
            "Missing": {name: name for name in needed if name not in saved},
            "Unexpected": {name: name for name in saved if name not in needed},
            "Wrong shape or type": different,
        }
        refused = {
            kind: [text for name, text in found.items() if not matches(name, self.optional)]
            for kind, found in problems.items()
            if self.strict or found is different
        }
        if lines := _listed(refused):
            raise JComposerError("\n".join([f"{source} does not fit {self.target}.", *lines, self.advice]).strip())
        chosen = [name for name in needed if name in saved and name not in different]
        if lines := _listed({kind: found.values() for kind, found in problems.items()}):
            if not chosen:
                raise JComposerError("\n".join([f"{source} has none of this model's weights.", *lines]))
            warn("\n".join([f"{source} is loaded in part. Anything that it lacks is newly initialised.", *lines]))
        return chosen

    def _ignored(self, names: Collection[str]) -> set[str]:
        weights = {name.partition(".")[2] for name in names if name.startswith(("params.", "buffers."))}

        def forms(name: str) -> list[str]:
            endings = (name[index + 1 :] for index, letter in enumerate(name) if letter == ".")
            return [name, *[ending for ending in endings if ending in weights][:1]]

        ignored = set()
        for glob in self.ignored:
            found = {name for name in names if any(matches(form, [glob]) for form in forms(name))}
            if not found:
                layers = {name.rpartition(".")[0] for name in list(weights or names)[:200]}
                raise ConfigError(f"'{glob}' matches no array. {suggest(glob, layers)}", ("load_ignore_keys",))
            ignored |= found
        return ignored


def _fits(saved: str, wanted: str) -> bool:
    """16 bits widen to 32 without loss."""
    return wanted in (saved, re.sub(r"^b?float16", "float32", saved))


def _listed(problems: Mapping[str, Collection[str]], most: int = 6) -> list[str]:
    return [
        f"  {kind}: {', '.join(list(names)[:most])}" + (f" and {len(names) - most} more" if len(names) > most else "")
        for kind, names in problems.items()
        if names
    ]
