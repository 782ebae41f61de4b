"""Which settings tell runs apart."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..utils.validation import by_name
from .records import Record

__all__ = ["ABSENT", "compared", "environment", "settings", "shown"]

ABSENT = "\N{EM DASH}"


def settings(record: Record) -> dict[str, str]:
    """The config by dotted keys, less the two that only say which run it is."""
    config = {key: value for key, value in record.config.items() if key not in ("run_name", "run_dir")}
    return {key: text for name, value in config.items() for key, text in _flat(value, name)}


def environment(record: Record) -> dict[str, str]:
    """Versions and hardware. The file repeats the config, which is left out here."""
    repeated = {*record.config, "enabled_algorithms", "rank_zero_seed"}
    return {key: shown(value) for key, value in record.environment.items() if key.partition("/")[0] not in repeated}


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
