"""Configs as YAML 1.2, in which `3e-4` is a number and `no` is text, and each key's line is known."""

import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode, YAMLError

from ..utils.errors import ConfigError, KeyPath
from .composer.keys import RENAMED

__all__ = ["Places", "dump_yaml", "parse_yaml"]

Places = dict[KeyPath, str]

_HOMES = RENAMED | {"evaluators": "val_dataset"}
_MAX_VALUES = 100_000  # aliases can make a small file stand for billions
_MAX_CHARACTERS = 2**22
_MAX_DEPTH = 50
_PAIR = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w", re.IGNORECASE)


def parse_yaml(text: str, name: str) -> tuple[Any, Places]:
    """The content as plain data, and the place of each key in it."""
    try:
        text = _as_yaml(text, name)
        root = YAML(typ="safe", pure=True).compose(text)
        places: Places = {}
        _check(root, text, name)
        for path, line in _lines(root, ()):
            # Later checks know a method by its name, and not by its place in the list.
            places[path] = places[tuple(key for key in path if isinstance(key, str))] = f"{name}:{line}"
        return YAML(typ="safe", pure=True).load(text), places
    except RecursionError:
        raise ConfigError(f"is nested over {_MAX_DEPTH} deep, or holds itself.", origin=name) from None
    except ConfigError:
        raise
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, AttributeError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
        if "duplicate key" in problem:
            problem = f"{problem.partition(' with value')[0]}. Keep one"
        elif "'\\t'" in problem:
            problem = "found a tab. Indent with spaces"
        elif "\u00a0" in text or "```" in text:
            problem += ". Remove any no-break spaces and Markdown fences that came with a paste"
        raise ConfigError(f"{problem[:200]}.", origin=f"{name}:{mark.line + 1}" if mark else name) from None


def dump_yaml(content: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda data: True
    yaml.width = 110
    yaml.dump(dict(content), text)
    return text.getvalue()


def _as_yaml(text: str, name: str) -> str:
    """JSON is YAML, but for its tabs, and for escapes that write one character as two."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        if "\n" in text and text.startswith(("//", "/*"), error.pos):  # YAML would take it for a key or a value
            problem = f"found a comment with {text[error.pos :][:2]}. Remove it, or start it with # as in YAML."
            raise ConfigError(problem, origin=f"{name}:{error.lineno}") from None
        return text
    return _PAIR.sub(
        lambda pair: json.dumps(json.loads(f'"{pair[0]}"'), ensure_ascii=False)[1:-1], text.replace("\t", " ")
    )


def _check(root: Node | None, text: str, name: str) -> None:
    """Its size once aliases are expanded, and numbers in lists such as [1,024]."""
    values = characters = 0
    pending = [(root, 0)] if root else []
    while pending:
        node, depth = pending.pop()
        if depth > _MAX_DEPTH:
            raise RecursionError
        if isinstance(node, ScalarNode):
            characters += len(node.value)
            if re.fullmatch(r"\d,0\d\d", text[max(node.start_mark.index - 2, 0) : node.end_mark.index]):
                problem = f"a comma before {node.value} splits one number into two. Remove it."
                raise ConfigError(problem, origin=f"{name}:{node.start_mark.line + 1}")
        else:
            values += len(node.value)
            inner = itertools.chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value
            pending += [(each, depth + 1) for each in inner]
        if values > _MAX_VALUES or characters > _MAX_CHARACTERS:
            problem = f"expands to over {_MAX_VALUES:,} values or {_MAX_CHARACTERS:,} characters. Use fewer aliases."
            raise ConfigError(problem, origin=name)


def _lines(node: Node | None, path: KeyPath) -> Iterator[tuple[KeyPath, int]]:
    if isinstance(node, MappingNode):
        for key, value in node.value:
            name = key.value if isinstance(key.value, str) else "?"
            inner = (*path, name if path else _HOMES.get(name, name))
            yield inner, key.start_mark.line + 1
            yield from _lines(key, inner)
            yield from _lines(value, inner)
    elif isinstance(node, SequenceNode):
        for index, value in enumerate(node.value):
            if isinstance(value.value, str):
                yield (*path, index, value.value), value.start_mark.line + 1
            yield (*path, index), value.start_mark.line + 1
            yield from _lines(value, (*path, index))
