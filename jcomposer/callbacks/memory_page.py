"""One self-contained page on what holds a device's memory."""

import collections
import html
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from ..checkpoint.pieces import named_leaves, signature
from ..core.model.abstract_model import shapes_of
from ..core.task.batch import Batch
from ..parallel.memory import bytes_a_device
from ..utils.errors import format_bytes, printable
from .hlo import operations
from .memory_monitor import memory_stats
from .run import Run

__all__ = ["compiled_step", "memory_page"]

Row = tuple[int, tuple[str, ...]]  # bytes, and the other cells

_HOLDS_NOTHING_NEW = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_HOLDS_NOTHING_NEW |= {"while", "conditional", "call"}
_TEMPORARIES = ["count", "shape", "operation", "source"]
_PARTS = {"params": "parameters", "opt_state": "optimizer state", "methods": "methods' state"}
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }
h2 { margin: 1.6em 0 0 } p { margin: .4em 0 }
pre { white-space: pre-wrap; max-height: 12em; overflow: auto; background: #8882; padding: .6em }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .15em .6em; border-bottom: 1px solid #8884 }
th:first-child, td:first-child { text-align: right; white-space: nowrap; width: 11em }
td:first-child { background: linear-gradient(to right, #4a90d977 var(--share), transparent 0) }
"""


def compiled_step(run: Run, batch: Batch, done: int) -> jax.stages.Compiled:
    """JAX still has it, if it has run."""
    return run.train_step.trace(run.train_step.layout.as_put(shapes_of(batch)), done).lower().compile()


def memory_page(run: Run, title: str, compiled: jax.stages.Compiled | None, most_rows: int, lead: str = "") -> bytes:
    """It reads no array's values, so a failed step's state will do."""
    state = named_leaves(run.train_step.abstract_state)
    named = [(bytes_a_device(like), (name, signature(like))) for name, like in state.items()]
    others = list(_other_arrays(run))
    totals: collections.Counter[str] = collections.Counter({"other live arrays": sum(size for size, _ in others)})
    for size, (name, _) in named:
        totals[_PARTS.get(name.partition(".")[0], "buffers and counters")] += size
    if sizes := compiled and compiled.memory_analysis():
        totals["the step's temporaries, at their peak"] = sizes.temp_size_in_bytes

    stats = memory_stats(run.train_step.layout.mesh.local_devices)
    figures = {"in use": "bytes_in_use", "at most": "peak_bytes_in_use", "limit": "bytes_limit"}
    usage = ", ".join(f"{name} {format_bytes(stats[key])}" for name, key in figures.items() if key in stats)
    parts = [
        _tag("h1", title),
        _tag("p", f"{run.name}, process {run.world.rank}. Sizes are for one device. Memory: {usage}."),
        _tag("pre", lead) if lead else "",
        _table("Totals", ["what"], [(size, (name,)) for name, size in totals.items()], len(totals)),
        _table("The step's largest temporaries", _TEMPORARIES, _temporaries(compiled), most_rows) if compiled else "",
        _tag("p", "Not all of them exist at once." if compiled else "The step itself could not be compiled."),
        _table("Live arrays", ["name", "shape"], named + others, most_rows),
    ]
    head = f'<!doctype html><html lang="en"><meta charset="utf-8">{_tag("title", title)}<style>{_STYLE}</style>'
    return "\n".join([head, *parts]).encode()


def _temporaries(compiled: jax.stages.Compiled) -> list[Row]:
    alike = collections.Counter(
        (each.bytes, each.shape, each.title, each.origin.source)
        for each in operations(compiled.as_text() or "").values()
        if each.kind not in _HOLDS_NOTHING_NEW
    )
    return [(size, (str(count), *cells)) for (size, *cells), count in alike.items()]


def _other_arrays(run: Run) -> Iterator[Row]:
    live = jax.live_arrays(run.train_step.layout.device.platform)
    counted = {id(x) for x in jax.tree.leaves(run.state)} | {id(piece) for x in live for piece in _pieces(x)}
    names = {id(x): f"batch.{name}" for name, x in named_leaves(run.batch).items()}
    alike = collections.Counter(
        (names.get(id(x), "outside the state"), signature(x), bytes_a_device(x)) for x in live if id(x) not in counted
    )
    for (name, shape, size), count in alike.items():
        yield size * count, (name, f"{count} of {shape}" if count > 1 else shape)


def _pieces(array: jax.Array) -> list[Any]:
    """The shards that were once looked at, as a save does, are listed as arrays of their own."""
    return [shard.data for shard in vars(array).get("addressable_shards", ()) if shard.data is not array]


def _table(title: str, columns: Sequence[str], rows: Iterable[Row], most: int) -> str:
    ranked = sorted((row for row in rows if row[0]), key=lambda row: -row[0])
    lines = [_tag("h2", title), "<table><tr>" + "".join(_tag("th", name) for name in ["size", *columns])]
    for size, cells in ranked[:most]:
        bar = f'<td style="--share: {size / ranked[0][0]:.1%}">{format_bytes(size)}</td>'
        lines.append("<tr>" + bar + "".join(_tag("td", cell) for cell in cells))
    rest = _tag("p", f"And {len(ranked) - most} smaller ones.") if len(ranked) > most else ""
    return "\n".join([*lines, "</table>", rest])


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(printable(text))}</{name}>"
