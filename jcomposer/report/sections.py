"""From records to the tables and figures of a report."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..utils.keys import is_evaluated, is_result, lower_is_better
from .curves import curves, key_order
from .media import Logged
from .parts import Figure, Gallery, Part, Section, Table, colour, plotly_text
from .records import Record
from .settings import ABSENT, compared, environment, labels, settings, shown

__all__ = ["sections"]

_CLOCKS = (
    "Times count from the start of the first step. Training time leaves out evaluations, and the wait for a resume."
)
_TIME_COLOURS = {
    "starting": "#9aa5b4",
    "compiling": "#a78bda",
    "steps": "#4d9e83",
    "waiting for data": "#e0705f",
    "evaluating": "#6a9fdd",
    "saving": "#e2b44f",
    "callbacks": "#cf8fb5",
}


def sections(records: Sequence[Record]) -> list[Section]:
    """Those that have something to show, the summary first."""
    names = [record.name for record in records]
    records = [dataclasses.replace(each, name=name) for each, name in zip(records, labels(records), strict=True)]
    mistakes = [
        Section(
            f"{each.evaluator} \N{MIDDLE DOT} {record.name} \N{MIDDLE DOT} step {each.step:,}", each.parts(), run > 0
        )
        for run, record in enumerate(records)
        for each in record.mistakes
    ]
    notes = [f"{record.name}: {note}" for record in records for note in record.notes]
    media = [_logged(record, each) for record in records for each in record.media]
    parts: dict[str, Sequence[Part]] = {
        "Runs": [_summary(records, names), _CLOCKS, *notes],
        "Curves": [curves(records) if any(record.metrics for record in records) else "Nothing has been logged yet."],
        "Mistakes": mistakes,
        "Where the time went": _time(records),
        "Config": _config(records),
        "Tables and images": [Section(*each, folded=len(media) > 6) for each in media],
    }
    return [Section(title, each) for title, each in parts.items() if each]


def _summary(records: Sequence[Record], names: Sequence[str]) -> Table:
    def last(record: Record, axis: str, form: Callable[[float], str]) -> str | None:
        return form(record.axes[axis].values[-1]) if axis in record.axes else None

    keys = {key for record in records for key in record.metrics if is_result(key) and "_by_class/" not in key}
    results = sorted((key for key in keys if key.startswith("metrics/") or key.endswith("/total")), key=key_order)
    cells = [
        {
            "Run": record.name,
            "Status": record.status,
            "Steps": _count(record.last_step),
            **{key: _result(record, key) if key in record.metrics else None for key in results},
            "Samples": last(record, "samples", _count),
            "Tokens": last(record, "tokens", _count),
            "Training time": last(record, "training time", _duration),
            "Wall time": last(record, "wall time", _duration),
            "Samples per second": _rate(record, "samples"),
            "Tokens per second": _rate(record, "tokens"),
            "Devices": _devices(record.environment),
            "Name": name if name != record.name else None,
        }
        for record, name in zip(records, names, strict=True)
    ]
    columns = [column for column in cells[0] if any(row[column] for row in cells)]
    rows = [[row[column] or ABSENT for column in columns] for row in cells]
    return Table(columns, rows, [colour(run) for run in range(len(records))])


def _result(record: Record, key: str) -> str:
    """The last value, and under it the best. That of training would be only its luckiest batch."""
    steps, values = record.metrics[key]
    if not is_evaluated(key) or len(values) == 1 or not np.isfinite(values).any():
        return _value(values[-1])
    kept = record.config.get("keep_best")
    mode = kept.get("mode") if isinstance(kept, dict) and kept.get("metric") == key else None
    is_low = mode == "min" if mode else lower_is_better(key)
    best = np.where(np.isfinite(values), values if is_low else -values, np.inf).argmin()
    return f"{_value(values[-1])}\nbest {_value(values[best])} at {steps[best]:,}"


def _rate(record: Record, axis: str) -> str | None:
    if axis not in record.axes:
        return None
    steps, counts = record.axes[axis]
    seconds = record.at("training time", steps[-1:])[0]
    if not seconds > 0:
        return None
    return _count(rate) if (rate := counts[-1] / seconds) >= 100 else f"{rate:.3g}"


def _devices(environment: Mapping[str, object]) -> str | None:
    kind = environment.get("device_kind")
    return f"{environment.get('num_devices', '?')} \N{MULTIPLICATION SIGN} {kind}" if kind else None


def _time(records: Sequence[Record]) -> list[Part]:
    timed = {run: record for run, record in enumerate(records) if sum(record.seconds.values())}
    if not timed:
        return []
    kinds = dict.fromkeys([*_TIME_COLOURS, *(kind for record in timed.values() for kind in record.seconds)])
    names = [kind for kind in kinds if any(kind in record.seconds for record in timed.values())]
    seconds = np.array([[record.seconds.get(kind, 0) for kind in names] for record in timed.values()])
    totals = seconds.sum(1)
    cells = [[f"{_duration(part)} ({part / row.sum():.0%})" for part in row] for row in seconds]
    unit, size = ("hours", 3600) if totals.max() > 10_800 else ("minutes", 60) if totals.max() > 300 else ("seconds", 1)
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": plotly_text(kind),
            "x": (seconds[:, column] / size).tolist(),
            "width": 0.42,
            "marker": {"color": _TIME_COLOURS.get(kind)},
            "hovertext": [f"{plotly_text(kind)}: {row[column]}" for row in cells],
            "hoverinfo": "text",
        }
        for column, kind in enumerate(names)
    ]
    above = {"x": 0, "xanchor": "left", "yanchor": "bottom", "showarrow": False}  # a phone has no room beside a bar
    layout = {
        "height": 120 + 48 * len(timed),
        "barmode": "stack",
        "margin": {"l": 10},
        "legend": {"orientation": "h", "traceorder": "normal", "x": 0, "y": 1, "yanchor": "bottom"},
        "xaxis": {"title": {"text": unit}},
        "yaxis": {"visible": False, "range": [len(timed) - 0.6, -0.7], "fixedrange": True},
        "annotations": [
            {"text": plotly_text(record.name), "y": row - 0.21, **above} for row, record in enumerate(timed.values())
        ],
    }
    rows = [[each.name, _duration(total), *row] for each, total, row in zip(timed.values(), totals, cells, strict=True)]
    return [Figure(bars, layout), Table(["Run", "total", *names], rows, list(map(colour, timed)))]


def _config(records: Sequence[Record]) -> list[Part]:
    parts: list[Part] = []
    for title, read in (("Settings", settings), ("Versions and hardware", environment)):
        if not (known := [(record.name, values) for record in records if (values := read(record))]):
            continue
        names, runs = zip(*known, strict=True)
        different, common = compared(runs)
        if different:
            parts.append(Section(f"{title} that differ", [Table(["Key", *names], different, prose=True)]))
        elif len(runs) > 1:
            parts.append(f"{title} do not differ.")
        if common:
            heading = f"{title} in common" if len(runs) > 1 else title
            parts.append(Section(heading, [Table(["Key", "Value"], common, prose=True)], folded=True))
    return parts


def _logged(record: Record, logged: Logged) -> tuple[str, list[Part]]:
    columns = list(dict.fromkeys(column for row in logged.rows for column in row))
    rows = [[str(number), *(shown(row.get(key, "")) for key in columns)] for number, row in enumerate(logged.rows, 1)]
    parts: list[Part] = [Gallery(logged.images) if logged.images else Table(["", *columns], rows, prose=True)]
    if (count := len(logged.images or rows)) < logged.count:
        parts.append(f"The first {count} of {logged.count:,}. All are in the run's folder.")
    return f"{logged.name} \N{MIDDLE DOT} {record.name} \N{MIDDLE DOT} step {logged.step:,}", parts


def _count(count: float) -> str:
    return f"{count:,.0f}"


def _value(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"


def _duration(seconds: float) -> str:
    if seconds < 99.95:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5997 else f"{seconds / 3600:,.1f} h"
