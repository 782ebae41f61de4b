"""Reads the numbers that a user gives to class folders."""

import collections
import json
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...utils.errors import JComposerError
from ..io.files import read_file
from ..io.limits import MOST_CLASSES
from ..io.text import decode_text

__all__ = ["class_name", "read_class_index"]

_FORM = 'Map each folder\'s name to its number, as in {"cat": 0, "dog": 1}.'


def class_name(folder: object) -> str:
    """The same on every system: macOS spells an accent as a character of its own."""
    return unicodedata.normalize("NFC", str(folder))


def read_class_index(index: Path | Mapping[Any, int]) -> dict[str, int]:
    """Numbers by class name, from a JSON file or a mapping. Several classes may share a number."""
    if isinstance(index, Mapping):
        return _checked(index.items(), "class_index")
    text = decode_text(read_file(index).content, str(index))
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)  # a dict would hide a name that comes twice
    except json.JSONDecodeError as error:
        raise JComposerError(f"{index}, line {error.lineno}: is not JSON ({error.msg}). {_FORM}") from None
    except (ValueError, RecursionError):
        raise JComposerError(f"{index} holds too long a number, or is nested too deeply. {_FORM}") from None
    return _checked(pairs if isinstance(pairs, tuple) else (), str(index))


def _unquoted(number: Any) -> Any:
    """A `label2id` of transformers often holds its numbers as text."""
    return int(number) if isinstance(number, str) and number.isdecimal() and len(number) < 20 else number


def _checked(pairs: Iterable[tuple[Any, Any]], origin: str) -> dict[str, int]:
    named = [(class_name(name), _unquoted(number)) for name, number in pairs]
    if not named:
        raise JComposerError(f"{origin} lists no class. {_FORM}")
    for name, number in named:
        if type(number) not in (int, float) or not 0 <= number < MOST_CLASSES or number % 1:
            raise JComposerError(
                f"{origin} gives {name!r} the value {number!r:.40}, which is not a class number. {_FORM}"
            )
    name, count = collections.Counter(name for name, _ in named).most_common(1)[0]
    if count > 1:
        raise JComposerError(f"{origin} names {name!r} {count} times. Keep one.")
    return {name: int(number) for name, number in named}
