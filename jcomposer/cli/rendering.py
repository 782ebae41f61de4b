"""`plan` and `inspect`, as text."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..config.text import dump_yaml
from ..utils.errors import format_bytes
from ..utils.keys import is_result

__all__ = ["render_forecast", "render_summary"]

_RECOMPUTED: dict[Any, str] = {
    False: "nothing",
    "full": "each block",
    "dots": "each block, apart from its matrix products",
    "offload": "each block, apart from its matrix products",
}
_ON_A_CPU = (
    "Estimates are from XLA's CPU compiler, for the largest phase. A GPU needs less memory. "
    "For its figures, add --target h100."
)
_ON_A_GPU = (
    "These figures are from XLA's GPU compiler, for the largest phase, and nothing ran. "
    "The time assumes fixed shares of the GPU's peak rates, and NVLink between all devices."
)


def render_forecast(forecast: Mapping[str, Any]) -> str:
    exact, estimated, compiles = forecast["exact"], forecast["estimated"], forecast["compiles"]
    memory = [(name.replace("_", " "), format_bytes(size), "exact") for name, size in exact.items()]
    memory.append(("activations and gradients", format_bytes(estimated["activations"]), "estimate"))
    memory.append(("total", format_bytes(sum(exact.values()) + estimated["activations"]), "estimate"))
    traffic = [
        (kind, f"{each['count']} x", format_bytes(each["bytes"])) for kind, each in estimated["collectives"].items()
    ]

    # Blocks that are laid out alike share a row.
    rows: dict[tuple[str, ...], list[str]] = {}
    for name, layout in forecast["layouts"].items():
        axes = " x ".join(
            f"{size}/{axis}" if axis else str(size) for size, axis in zip(layout["shape"], layout["axes"], strict=True)
        )
        rows.setdefault((_starred(name), axes, _starred(layout["rule"])), []).append(name)
    layouts = [(f"{row[0]} ({len(names)})" if names[1:] else names[0], *row[1:]) for row, names in rows.items()]
    return "\n\n".join(
        [
            f"{forecast['parameters']:,} parameters on {_mesh(forecast['mesh'])}, in {forecast['precision']}.\n"
            f"A step takes {forecast['microbatches']} microbatch(es) "
            f"of {forecast['microbatch_size']} example(s) per device, "
            f"and recomputes {_RECOMPUTED[forecast['activation_checkpointing']]}.",
            _table("Memory on each device", memory),
            _table("Collectives in a step, with their results' size on each device (estimate)", traffic),
            _table("Parameters (exact)", layouts),
            f"Compiles: {sum(compiles.values())} ({compiles['training']} for training, "
            f"{compiles['evaluation']} for evaluation, 1 for initialisation).",
            _on_a_gpu(forecast) if "target" in forecast else textwrap.fill(_ON_A_CPU, 80),
        ]
    )


def _on_a_gpu(forecast: Mapping[str, Any]) -> str:
    facts = [
        ("peak memory", f"{format_bytes(forecast['peak_bytes'])} of {format_bytes(forecast['memory_budget'])}"),
        ("fused attention", "yes" if forecast["fused_attention"] else "no"),
        ("sent in a step", format_bytes(forecast["wire_bytes"])),
        ("time of a step", f"{forecast['step_seconds']:.3g} s (estimate)"),
    ]
    return _table(f"On each {forecast['target']}", facts) + "\n\n" + textwrap.fill(_ON_A_GPU, 80)


def render_summary(summary: Mapping[str, Any]) -> str:
    def state(entry: Mapping[str, Any]) -> tuple[str, ...]:
        remarks = [f"score {entry['score']:.4g}" if entry["score"] is not None else "", "never deleted" * entry["kept"]]
        verdict = entry["problem"] or ("intact" if entry["sound"] else "not checked")
        return f"step {entry['step']}" if entry["step"] is not None else "", ", ".join(
            filter(None, [verdict, *remarks])
        )

    listed = _table("Checkpoints", map(state, summary["checkpoints"]))
    if "step" not in summary:
        return listed
    clock = summary["clock"]
    facts = [
        ("run", summary["run_name"]),
        (
            "step",
            f"{summary['step']} on a schedule of {summary['planned_steps'] or '?'}, in epoch {clock['epoch']}",
        ),
        ("parameters", f"{summary['parameters']:,}" + ", with buffers; weights only" * summary["weights_only"]),
        ("methods", ", ".join(summary["methods"]) or "none"),
        (
            "trained on",
            f"{_mesh(summary['mesh'])}, in {summary['precision']}, {summary['microbatches']} microbatch(es)",
        ),
        ("format", str(summary["format_version"])),
    ]
    results = [(key, f"{x:.4f}") for key, x in summary["metrics"].items() if is_result(key) and x is not None]
    sizes = [(name.replace("_", " "), format_bytes(size)) for name, size in summary["bytes"].items()]
    config = "Config\n" + textwrap.indent(
        dump_yaml({k: v for k, v in summary["config"].items() if v not in (None, [])}), "  "
    )
    return "\n\n".join(
        [
            config.rstrip(),
            _table(summary["path"], facts),
            _table("Metrics", results),
            _table("Sizes", sizes),
            listed,
        ]
    )


def _starred(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


def _mesh(sizes: Mapping[str, int]) -> str:
    return " x ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1) or "one device"


def _table(title: str, rows: Iterable[Sequence[str]]) -> str:
    rows = list(rows) or [("none",)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join([title, *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])
