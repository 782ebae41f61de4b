"""Which settings tell runs apart."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..utils.validation import by_name
from .records import Record

__all__ = ["ABSENT", "compared", "environment", "labels", "settings", "shown"]

ABSENT = "\N{EM DASH}"

_DEFAULT_NAME = re.compile(r"-([0-9a-f]{8}|\d{8}-\d{6}-[0-9a-f]{6})(\.old\d+)?$")
_FEW_SETTINGS, _LONGEST_VALUE = 3, 32
# These change what is kept of a run, and not how it goes.
_MINOR = re.compile(r"loggers|callbacks|(log|save|eval|keep)_|val_dataset|tokenizer")


def settings(record: Record) -> dict[str, str]:
    """The config by dotted keys, less the two that only say which run it is."""
    config = {key: value for key, value in record.config.items() if key not in ("run_name", "run_dir")}
    return {key: text for name, value in config.items() for key, text in _flat(value, name)}


def environment(record: Record) -> dict[str, str]:
    """Versions and hardware. The file repeats the config, which is left out here."""
    repeated = {*record.config, "enabled_algorithms", "rank_zero_seed"}
    return {key: shown(value) for key, value in record.environment.items() if key.partition("/")[0] not in repeated}


def labels(records: Sequence[Record]) -> list[str]:
    """A name that the user chose stays. One that ends in a hash gives way to the settings that differ."""
    runs = [_kinds(record) | settings(record) for record in records]
    # Where a run lacks a key, the name of its optimizer or its list of methods says so already.
    rows = [row for row in compared(runs)[0] if len({*row[1:]} - {ABSENT}) > 1]
    chosen: list[list[str]] = []
    for row in sorted(rows, key=lambda row: bool(_MINOR.match(row[0]))):
        is_telling = len(chosen) < _FEW_SETTINGS and not _MINOR.match(row[0])
        if is_telling or _count_kinds([*chosen, row]) > _count_kinds(chosen):
            chosen.append(row)
    names = [_short_key(key, [row[0] for row in chosen]) for key, *_ in chosen]
    found = [
        ", ".join(f"{name}={_short(row[run])}" for name, row in zip(names, chosen, strict=True) if row[run] != ABSENT)
        for run in range(1, len(records) + 1)
    ]
    return [
        record.name
        if not (own and _DEFAULT_NAME.search(record.name))
        else own
        if found.count(own) == 1
        else f"{own} ({record.name})"
        for record, own in zip(records, found, strict=True)
    ]


def _kinds(record: Record) -> dict[str, str]:
    """Such as which optimizer it has, whose arguments alone are settings."""
    named = {key: value for key, value in record.config.items() if isinstance(value, dict) and len(value) == 1}
    return {key: next(iter(value)) for key, value in named.items()}


def _count_kinds(rows: Sequence[Sequence[str]]) -> int:
    """Of runs that these settings tell apart."""
    return len(set(zip(*(row[1:] for row in rows), strict=True))) or 1


def _short_key(key: str, keys: Sequence[str]) -> str:
    """Its last part, or as many as set it apart."""
    ends = (key.split(".", count)[-1] for count in reversed(range(key.count(".") + 1)))
    return next((end for end in ends if sum(f".{each}".endswith(f".{end}") for each in keys) == 1), key)


def _short(value: str) -> str:
    value = "none" if value in ("[]", "null") else value.replace(", ", "+")
    return value if len(value) <= _LONGEST_VALUE else f"\N{HORIZONTAL ELLIPSIS}{value[1 - _LONGEST_VALUE :]}"


def compared(runs: Sequence[Mapping[str, str]]) -> tuple[list[list[str]], list[list[str]]]:
    """Rows of a key and each run's value where those differ; and of a key and its value where they do not."""
    keys = dict.fromkeys(key for run in runs for key in run)
    tops = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    ordered = sorted(keys, key=lambda key: tops.index(key.partition(".")[0]))
    rows = [[key, *(run.get(key, ABSENT) for run in runs)] for key in ordered]
    return [row for row in rows if len(set(row[1:])) > 1], [row[:2] for row in rows if len(set(row[1:])) == 1]


def shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _flat(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Methods and the like go by name, so that adding one does not shift the others. One more row has their order."""
    if isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
        names = [next(iter(entry)) for entry in value if isinstance(entry, dict) and len(entry) == 1]
        if len(names) == len(value):
            yield key, ", ".join(names)
        value = by_name(value)
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}")
    else:
        yield key, shown(value)
