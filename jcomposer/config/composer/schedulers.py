"""Gathers the schedulers of an old list into the one that keeps their meaning."""

from collections.abc import Callable, Mapping
from typing import Any

from ...optim import Composed
from ...optim.composed import PARTS
from ...utils.errors import ConfigError, at, warn
from ...utils.validation import arguments_of, validate

__all__ = ["native_schedulers"]

_ONLY_IN_LISTS = {"interval", "verbose", "eta_min", "total_iters"}
_DEFAULT = [{"cosine_decay": {"T_max": "1dur"}}, {"warmup": {}}]


def native_schedulers(specs: list[Any], release: str | None, rate: Callable[[], float | None]) -> list[Any]:
    """`rate` gives the optimizer's, which `eta_min` is a part of."""
    is_early = release in ("0.2", "0.3")
    if is_early and not specs:
        warn("With no schedulers, Composer 0.2 warmed up and then decayed by a cosine. So does this run.")
        specs = _DEFAULT
    marks = _ONLY_IN_LISTS | ({"T_max", "T_0", "warmup_iters"} if release else set())
    is_list = is_early or any(marks & _named(spec)[1].keys() for spec in specs)
    parts, others = [], []
    for spec in specs:
        name, args = _named(spec)
        # In 0.4, exponential still fell in steps of an epoch.
        if name in PARTS.entries and (
            marks & args.keys() or ((is_list or (release == "0.4" and name == "exponential")) and _fits(name, args))
        ):
            with at(name):
                parts.append({name: _part(args, rate)})
        else:
            others.append(spec)
    if not parts:
        return specs
    paused = [*Composed.paused, *["cosine_warmrestart"] * (release == "0.4")]
    Composed(parts, paused)  # here a mistake is reported under the name that it was written with
    return [{"composed": {"parts": parts, "paused": paused}}, *others]


def _named(spec: Any) -> tuple[Any, Mapping[str, Any]]:
    name, args = next(iter(spec.items())) if isinstance(spec, Mapping) and len(spec) == 1 else (spec, None)
    return (name, args or {}) if isinstance(name, str) and isinstance(args, Mapping | None) else (None, {})


def _fits(name: str, args: Mapping[str, Any]) -> bool:
    """Whether an entry with no mark of the list form could be of it. Those of later releases are kept apart."""
    known = {*arguments_of(PARTS.entries[name]), "warmup_ratio" if name == "warmup" else ""}
    return name in ("constant", "step", "multistep", "exponential", "warmup") and args.keys() <= known


def _part(args: Mapping[str, Any], rate: Callable[[], float | None]) -> dict[str, Any]:
    part = {key: value for key, value in args.items() if key != "verbose"}
    if "warmup_ratio" in part:
        with at("warmup_ratio"):
            part = {"warmup_iters": f"{validate(float, part.pop('warmup_ratio')):.15f}dur", "interval": "batch"} | part
    if "milestones" in part and not isinstance(part["milestones"], list | tuple):
        part["milestones"] = [part["milestones"]]
    with at("eta_min"):
        if least := validate(float, part.pop("eta_min", 0)):
            if not (initial := rate()):
                raise ConfigError("needs an optimizer that has an lr. Give alpha_f, a fraction of the learning rate.")
            part["alpha_f"] = least / initial
    return part
