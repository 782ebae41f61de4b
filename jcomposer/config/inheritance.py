"""`inherits`: at any depth, the settings that other files have at that same place."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..utils.errors import ConfigError, JComposerError, KeyPath
from .kinds import SINGLES
from .text import Places

__all__ = ["Document", "Inheritance"]

_MAX_FILES = 100


class Document(NamedTuple):
    content: Any
    places: Places
    file: Path | None
    spellings: frozenset[str]  # the top-level keys as they were written


@dataclass
class Inheritance:
    """Maps merge and all else is replaced. A file's own values win, and then those of the later parent.

    Attributes:
        read: Takes a file's or a recipe's name, and the folder that it is relative to.
        null_is_unset: Whether a null leaves an inherited value in place, as it did in Composer.
    """

    read: Callable[[str, Path], Document]
    null_is_unset: bool = False
    _files: int = 0

    def applied(self, document: Document, heirs: tuple[Path, ...] = ()) -> Document:
        places: Places = {}
        spellings = set(document.spellings)
        heirs = (*heirs, document.file.resolve()) if document.file else heirs

        def completed(node: Any, path: KeyPath) -> Any:
            if not _inherits(node):
                return node
            inherited, names = None, node.get("inherits") or []
            for name in names if isinstance(names, list) else [names]:
                try:
                    parent = self._parent(name, document, heirs)
                    inherited = self._merged(inherited, _part(parent, path), path)
                except JComposerError as error:
                    if getattr(error, "origin", None):  # it lies in the parent
                        raise
                    key = (*path, "inherits")
                    raise ConfigError(str(error), key, document.places.get(key)) from None
                places.update({key: place for key, place in parent.places.items() if key[: len(path)] == path})
                spellings.update(() if path else parent.spellings)
            own = {key: completed(value, (*path, key)) for key, value in node.items() if key != "inherits"}
            return self._merged(inherited, own, path) if own or inherited is None else inherited

        content = completed(document.content, ())
        return Document(content, places | document.places, document.file, frozenset(spellings))

    def _parent(self, name: Any, heir: Document, heirs: tuple[Path, ...]) -> Document:
        if not isinstance(name, str | os.PathLike):
            raise JComposerError(f"expected a file or a list of files, not {name!r:.60}.")
        self._files += 1
        if self._files > _MAX_FILES:
            raise JComposerError(f"leads to over {_MAX_FILES} files. Inherit from fewer.")
        parent = self.read(os.fspath(name), heir.file.parent if heir.file else Path())
        if parent.file and parent.file.resolve() in heirs:
            raise JComposerError(f"goes round in a circle, back to {parent.file}.")
        return self.applied(parent, heirs)

    def _merged(self, old: Any, new: Any, path: KeyPath) -> Any:
        if new is None:  # `mixup:` is a name without arguments, and takes none away
            return old if self.null_is_unset or (len(path) > 1 and isinstance(old, Mapping)) else None
        if len(path) == 1 and path[0] in SINGLES and isinstance(new, Mapping):
            is_another = isinstance(old, Mapping) and old.keys().isdisjoint(new) and "dataset" not in old
            old = None if is_another else old
        if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
            return new
        kept = {key: value for key, value in old.items() if key not in new}
        return kept | {key: self._merged(old.get(key), value, (*path, key)) for key, value in new.items()}


def _inherits(node: Any) -> bool:
    return isinstance(node, Mapping) and ("inherits" in node or any(map(_inherits, node.values())))


def _part(document: Document, path: KeyPath) -> Any:
    node = document.content
    for key in path:
        if not isinstance(node, Mapping) or key not in node:
            raise JComposerError(f"{document.file} has no {'.'.join(map(str, path))} to inherit.")
        node = node[key]
    return node
