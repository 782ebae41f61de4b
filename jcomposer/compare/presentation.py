"""A comparison as text, as plain data, and as a section of a report."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..report import Figure, Section, Table, plotly_text
from ..report.parts import colour
from .verdicts import Comparison, Standing

__all__ = ["describe", "frontier_section", "summary"]

_MEANS = "and time, as mean \N{PLUS-MINUS SIGN} standard deviation (*: no other row is both faster and better)"


def describe(comparison: Comparison, metric: str, lengths: Sequence[float]) -> str:
    tables = (_qualities(comparison, lengths), _verdicts(comparison))
    quality, verdicts = (_aligned([table.columns, *table.rows]) for table in tables)
    notes = [textwrap.fill(note, 79) for note in _notes(comparison)]
    return "\n\n".join([f"{metric} {_MEANS}", quality, _heading(comparison, metric), verdicts, *notes])


def summary(comparison: Comparison, metric: str, lengths: Sequence[float]) -> dict[str, Any]:
    """For JSON, in which a time that never comes is null."""
    variants = {
        name: {
            "verdict": each.verdict,
            **{key: _finite(getattr(each, key)) for key in ("seconds", "seconds_range", "speedup", "speedup_range")},
            "runs": {key: _finite(values) for key, values in each.runs._asdict().items()},
        }
        for name, each in comparison.standings.items()
    }
    facts = {"metric": metric, "target": comparison.target, "lengths": list(lengths), "winner": comparison.winner}
    return facts | {"frontier": comparison.frontier(), "variants": variants}


def frontier_section(comparison: Comparison, metric: str, lengths: Sequence[float]) -> Section:
    times, qualities = zip(*comparison.frontier(), strict=True)
    step = {"color": "#c9ced6", "width": 6, "shape": "hv"}
    traces: list[dict[str, Any]] = [{"name": "frontier", "x": times, "y": qualities, "mode": "lines", "line": step}]
    for index, (name, standing) in enumerate(comparison.standings.items()):
        shared = {"name": plotly_text(name), "legendgroup": str(index), "marker": {"color": colour(index), "size": 8}}
        seeds = {axis: _finite(values.ravel()) for axis, values in zip("xy", standing.runs, strict=True)}
        means = {axis: _finite(values.mean(1)) for axis, values in zip("xy", standing.runs, strict=True)}
        traces += [
            shared | seeds | {"mode": "markers", "opacity": 0.3, "showlegend": False},
            shared | means | {"mode": "lines+markers"},
        ]
    target = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": comparison.target, "y1": comparison.target}
    layout = {
        "height": 460,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "xaxis": {"title": {"text": "seconds, with compiling"}, "rangemode": "tozero"},
        "yaxis": {"title": {"text": plotly_text(metric)}},
        "shapes": [target | {"line": {"color": "#5d6877", "width": 1, "dash": "dot"}}],
    }
    legend = "A faint point is one seed, a line joins a variant's lengths, and the dotted one is the target."
    tables: list[Any] = [
        _heading(comparison, metric),
        _verdicts(comparison),
        *_notes(comparison),
        f"{metric} {_MEANS}",
        _qualities(comparison, lengths),
    ]
    return Section("Quality against time", [Figure(traces, layout), legend, *tables])


def _finite(values: Any) -> Any:
    return np.where(np.isfinite(values), values, np.array(None)).tolist()


def _heading(comparison: Comparison, metric: str) -> str:
    return f"Time to {metric} {comparison.target:.4f}, with compiling, and its 95% range"


def _qualities(comparison: Comparison, lengths: Sequence[float]) -> Table:
    front, rows = comparison.frontier(), []
    for name, standing in comparison.standings.items():
        for length, seconds, quality in zip(lengths, *standing.runs, strict=True):
            mark = " *" if (seconds.mean(), quality.mean()) in front else ""
            score = "diverged" if np.isnan(quality).any() else _spread(quality, ".4f") + mark
            rows.append([name * (length == lengths[0]), f"{length:g}", _spread(seconds, ",.1f"), score])
    return Table(["Variant", "Length", "Seconds", "Quality"], rows)


def _verdicts(comparison: Comparison) -> Table:
    def row(name: str, each: Standing) -> list[str]:
        is_noisy, is_baseline = each.runs.seconds.shape[1] > 1, each.verdict == "baseline"
        low, high = (f"{x:,.1f}" if math.isfinite(x) else "never" for x in each.seconds_range)
        seconds = f"{'<' * (each.length == 0)}{each.seconds:,.1f}" if each.length is not None else "not reached"
        speedup = f"{each.speedup:.2f}" + " ({:.2f} to {:.2f})".format(*each.speedup_range) * is_noisy
        seconds += f" ({low} to {high})" if is_noisy and each.length is not None else ""
        return [name, seconds, "" if is_baseline or each.length is None else speedup, each.verdict * (not is_baseline)]

    rows = [row(*pair) for pair in comparison.standings.items()]
    return Table(["Variant", "Seconds", "Speed-up", "Verdict"], rows, [colour(index) for index in range(len(rows))])


def _notes(comparison: Comparison) -> list[str]:
    standings = comparison.standings.values()
    notes = {
        "With one seed, a difference may be only noise. Raise --seeds.": next(iter(standings)).runs.seconds.shape[1]
        == 1,
        "A time after < is an upper bound. Add shorter --lengths to find it.": any(
            each.length == 0 for each in standings
        ),
        "No run reaches the target. Is it in the metric's unit?": all(each.length is None for each in standings),
        "More seeds, or a length above 1, would tell whether a variant reaches the target.": any(
            each.verdict in ("may fall short", "faster, if as good") for each in standings
        ),
    }
    return [note for note, applies in notes.items() if applies]


def _spread(values: np.ndarray, form: str) -> str:
    return f"{values.mean():{form}}" + (f" \N{PLUS-MINUS SIGN} {values.std(ddof=1):{form}}" if len(values) > 1 else "")


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
