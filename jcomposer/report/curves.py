"""The data behind the curves: keys in groups, thinned values, and the methods' phases."""

import base64
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..utils.keys import is_result
from .lines import Series
from .parts import Curves, colour, plotly_text
from .records import Phase, Record
from .thinning import thin

__all__ = ["curves", "key_order"]

_AXES = ("samples", "tokens", "training time", "wall time")
_FEW_KEYS, _FEW_LAYERS = 12, 3  # a family of more gets a folded group of its own
_BUCKETS = (50, 300)  # the least and the most for one curve
_BUCKETS_A_GROUP = 20_000
_FEW_PHASES = 50  # of one method


class _Group(NamedTuple):
    title: str
    keys: list[str]
    folded: bool = False
    overview: bool = False  # whether one chart shows all its keys side by side


class _Span(NamedTuple):
    start: int
    end: int
    text: str


def curves(records: Sequence[Record]) -> Curves:
    """A point names a row of its run's table of axes, so that the page holds each step's place only once."""
    groups = []
    charts: list[tuple[str, dict[int, tuple[Series, Series | None]]]] = []
    for title, keys, folded, overview in _groups({key for record in records for key in record.metrics}):
        count = sum(key in record.metrics for key in keys for record in records)
        buckets = int(np.clip(_BUCKETS_A_GROUP // count, *_BUCKETS))
        numbered = dict(enumerate(keys, len(charts)))
        groups.append({"title": title, "charts": numbered, "folded": folded, "overview": overview})
        charts += [
            (key, {run: thin(each.metrics[key], buckets) for run, each in enumerate(records) if key in each.metrics})
            for key in keys
        ]

    axes = ["steps", *(axis for axis in _AXES if any(axis in record.axes for record in records))]
    runs, tables = [], []
    for run, record in enumerate(records):
        spans = _spans(record.phases, record.last_step)
        drawn = [series.steps for _, lines in charts for series in lines.get(run, ()) if series]
        edges = [step for span in itertools.chain(*spans.values()) for step in span[:2]]
        tables.append(steps := np.unique(np.concatenate([[0], np.array(edges, int), *drawn])))
        runs.append(_run(record, colour(run), {axis: record.at(axis, steps) for axis in axes}, spans))

    def line(run: int, points: Series, means: Series | None) -> dict[str, Any]:
        packed = {"run": run, "rows": _packed(np.searchsorted(tables[run], points.steps)), "y": _packed(points.values)}
        return packed | ({"means": line(run, means, None)} if means else {})

    data = [
        {"label": plotly_text(key), "lines": [line(run, *thinned) for run, thinned in lines.items()]}
        for key, lines in charts
    ]
    return Curves(axes, runs, data, groups)


def key_order(key: str) -> tuple[bool, list[Any]]:
    """The training loss and the learning rate first, and layer 2 before layer 10."""
    parts = [(len(part), part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", key))]
    return key not in ("loss/train/total", "lr"), parts


def _groups(keys: Iterable[str]) -> list[_Group]:
    families: dict[str, list[str]] = {}
    for key in (ordered := sorted(keys, key=key_order)):
        *folders, name = key.split("/")
        # `l2_norm/grad/global` stays in sight, while its layers are folded.
        families.setdefault("" if name in ("global", "total") else "/".join(folders[:2]), []).append(key)
    counters = families.pop("time", [])
    large = {
        name: keys
        for name, keys in families.items()
        if name and (len(keys) > _FEW_KEYS or sum("." in key for key in keys) > _FEW_LAYERS)
    }
    folded = set(itertools.chain(counters, *large.values()))
    others = [key for key in ordered if key not in folded and not is_result(key)]
    groups = [
        _Group("Losses and metrics", [key for key in ordered if key not in folded and is_result(key)]),
        _Group("Other keys", others, folded=len(others) > 3 * _FEW_KEYS),
        *(_Group(name, keys, folded=True, overview=True) for name, keys in large.items()),
        _Group("Counters", counters, folded=True),
    ]
    return [group for group in groups if group.keys]


def _run(record: Record, colour: str, axes: dict[str, np.ndarray], spans: dict[str, list[_Span]]) -> dict[str, Any]:
    def placed(span: _Span) -> dict[str, Any]:
        return span._asdict() | {"text": plotly_text(span.text), "rows": axes["steps"].searchsorted(span[:2]).tolist()}

    return {
        "name": record.name,
        "label": plotly_text(record.name),
        "colour": colour,
        "axes": {axis: _packed(values) for axis, values in axes.items()},
        "methods": [{"label": plotly_text(name), "spans": list(map(placed, each))} for name, each in spans.items()],
    }


def _spans(phases: Sequence[Phase], last_step: int) -> dict[str, list[_Span]]:
    """Each method's phases, as far as the run has come."""
    starts: dict[str, dict[int, str]] = {}
    for step, method, value in phases:
        if 0 <= step < last_step:
            starts.setdefault(method, {})[step] = value
    found = {}
    for method, values in starts.items():
        changes = [next(same) for _, same in itertools.groupby(values, values.get)]
        spans = [_Span(start, end, values[start]) for start, end in itertools.pairwise([*changes, last_step])]
        found[method] = spans if len(spans) <= _FEW_PHASES else _merged(spans, last_step / _FEW_PHASES)
    return found


def _merged(spans: Sequence[_Span], shortest: float) -> list[_Span]:
    """Selective backprop, say, changes its phase every few steps. Such a stretch becomes one span."""
    merged = []
    for is_short, group in itertools.groupby(spans, lambda span: span.end - span.start < shortest):
        stretch = list(group)
        if is_short and len(stretch) > 1:
            texts = list(dict.fromkeys(span.text for span in stretch))
            text = " / ".join(texts) if len(texts) <= 3 else f"{stretch[0].text} to {stretch[-1].text}"
            stretch = [_Span(stretch[0].start, stretch[-1].end, f"{text} ({len(stretch):,} phases)")]
        merged += stretch
    return merged


def _packed(values: np.ndarray) -> list[str]:
    """The name of the smallest JavaScript array that holds the values exactly, and its bytes in base64."""
    with np.errstate(invalid="ignore", over="ignore"):
        forms = {"Uint16": values.astype("<u2"), "Float32": values.astype("<f4"), "Float64": values.astype("<f8")}
    name = next(name for name, form in forms.items() if np.array_equal(form, values, equal_nan=True))
    return [name, base64.b64encode(forms[name].tobytes()).decode()]
