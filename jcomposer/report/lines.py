"""Files of one JSON object a line, which a run may be writing at this moment."""

import json
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

__all__ = ["Note", "Series", "read_objects", "read_series"]

Note = Callable[[str], None]


class Series(NamedTuple):
    """One value a step, in the order of the steps. What was logged as null is NaN."""

    steps: np.ndarray
    values: np.ndarray


def read_objects(path: Path, take: Callable[[dict[str, Any]], object], note: Note) -> None:
    """Notes the lines that are no objects, or that `take` refuses, unless it is a last one that is half written."""
    damaged = []
    try:
        for number, line in enumerate(_lines(path), 1):
            try:
                if not isinstance(content := _parsed(line), dict):
                    raise TypeError
                take(content)
            except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                if line.strip() and (line.endswith("\n") or _is_json(line)):
                    damaged.append(number)
    except FileNotFoundError:
        return
    except OSError as error:
        note(f"cannot read {path.name}: {error.strerror}.")
    if damaged:
        more = f" and {len(damaged) - 1:,} more" if damaged[1:] else ""
        note(f"left out line {damaged[0]:,}{more} of {path.name}, which is damaged.")


def read_series(path: Path, note: Note) -> dict[str, Series]:
    """Each key's values. Of two at one step, the later counts."""
    # Lines come in few layouts. Each gets a flat array, so that no Python code runs for a single value.
    layouts: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
    count = 0

    def take(row: dict[str, Any]) -> None:
        nonlocal count
        if not 0 <= row["step"] < 2**53:
            raise ValueError
        values, flat = [count := count + 1, *row.values()], layouts[tuple(row)]
        try:
            flat.fromlist(values)
        except TypeError:
            flat.fromlist([np.nan if value is None else value for value in values])

    read_objects(path, take, note)
    pieces: dict[str, list[tuple[np.ndarray, ...]]] = defaultdict(list)
    for keys, flat in layouts.items():
        order, *columns = np.frombuffer(flat).reshape(-1, len(keys) + 1).T
        for key, values in zip(keys, columns, strict=True):
            if key != "step" and flat:
                pieces[key].append((order, columns[keys.index("step")], values))
    return {key: _joined(each) for key, each in pieces.items()}


def _joined(pieces: list[tuple[np.ndarray, ...]]) -> Series:
    order, steps, values = map(np.concatenate, zip(*pieces, strict=True))
    ranked = np.lexsort((order, steps))
    kept = ranked[np.diff(steps[ranked], append=np.inf) > 0]
    return Series(steps[kept].astype(np.int64), values[kept])


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding, errors="replace") as text:
        for line in text:
            yield line
            if not line.endswith("\n"):  # what the run adds from here on is the rest of that line
                return


def _parsed(line: str) -> Any:
    try:
        return from_json(line)
    except ValueError:
        return json.loads(line)  # slower, but takes the lone surrogates that Python writes


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
