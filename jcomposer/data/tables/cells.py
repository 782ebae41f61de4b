"""What a table's cells hold, however a spreadsheet or a data frame wrote them."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from ...utils.errors import JComposerError, suggest
from ..language.messages import as_text, is_missing
from ..vision.class_index import class_name

__all__ = ["as_list", "as_name", "as_names", "as_number", "as_words", "cell_of", "is_empty"]

_DECIMAL_COMMA = re.compile(r"[-+]?(\d+,(?!\d{3}$)\d+|0,\d+)([eE][-+]?\d+)?")  # 1,234 could be either
_LIKE_A_LIST = re.compile(r"""\[\s*(['"].*['"]|\d+(\s+\d+)+)\s*\]""", re.DOTALL)


def cell_of(row: Mapping[str, Any], column: str) -> Any:
    """By its name in any letter case."""
    if column in row:
        return row[column]
    for name, cell in row.items():
        if class_name(name).strip().casefold() == class_name(column).casefold():
            return cell
    raise JComposerError(f"there is no column {column!r}. {suggest(column, filter(None, row))[:200]}")


def is_empty(cell: Any) -> bool:
    return is_missing(cell) or (isinstance(cell, str) and not cell.strip())


def as_list(cell: Any, column: str) -> list[Any] | None:
    """A CSV file holds a list as JSON, or as Python prints it. None where the cell is no list."""
    if not (isinstance(cell, str) and (text := cell.strip()).startswith("[")):
        return cell if isinstance(cell, list) else None
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # Python would join the strings of NumPy's ['a' 'b'].
        if repr(parsed := ast.literal_eval(text)).replace(" ", "") == text.replace(" ", ""):
            return parsed
    if _LIKE_A_LIST.fullmatch(text):
        raise JComposerError(f'the {column} is {text:.40}, which cannot be read as a list. Write it as ["a", "b"].')
    return None


def as_name(cell: Any, column: str) -> str:
    """A class's. 2 and 2.0 are one class, as are true and TRUE."""
    if is_empty(cell):
        raise JComposerError(f"the {column} is empty. Fill it in, or remove the row.")
    name = class_name(cell if isinstance(cell, bool | float) else as_text(cell, column)).strip()
    return name.title() if name in ("true", "false", "TRUE", "FALSE") else re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def as_names(cell: Any, column: str, separator: str | None) -> list[str]:
    """Of any number of classes."""
    if (items := as_list(cell, column)) is None:
        parts = cell.split(separator) if separator and isinstance(cell, str) else [cell]
        items = [part for part in parts if not is_empty(part)]
    names = [as_name(item, column) for item in items]
    if len({*names}) < len(names):
        raise JComposerError(f"the {column} names a class twice, in {cell!s:.60}. List each class that applies once.")
    return names


def as_number(cell: Any, column: str) -> float:
    text = str(cell).strip().replace("\N{MINUS SIGN}", "-")
    with contextlib.suppress(ValueError):
        number = float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
        if math.isfinite(number) and abs(number) < 2.0**127:
            return number
    raise JComposerError(f"the {column} is {cell!r:.40}, but a regression needs a plain number, such as 1234.5.")


def as_words(cell: Any, column: str) -> list[Any]:
    """A list, or text with spaces between its items."""
    items = as_list(cell, column)
    if not (items := as_text(cell, column).split() if items is None else items):
        raise JComposerError(f"the {column} are empty. Fill them in, or remove the row.")
    return items
