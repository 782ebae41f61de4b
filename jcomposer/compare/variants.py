"""A baseline, and the configs to hold against it."""

import itertools
import json
import shlex
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..config import Config, parse_override, with_overrides
from ..config.composer.keys import RENAMED
from ..config.kinds import name_of
from ..config.resolve import resolve
from ..methods import METHODS
from ..storage.credentials import scrub
from ..utils.components import as_list
from ..utils.errors import JComposerError, warn

__all__ = ["Variant", "keys_of", "plan_variants", "shown"]


class Variant(NamedTuple):
    """`overridden` are the keys that the user has set for this comparison, which no trial may set otherwise."""

    name: str
    config: Config
    overridden: frozenset[str] = frozenset()


def plan_variants(
    config: Config,
    *,
    methods: Sequence[str] = (),
    each: bool = False,
    leave_out: bool = False,
    given: Sequence[str] = (),
    grid: Sequence[str] = (),
    others: Sequence[Variant] = (),
    overridden: frozenset[str] = frozenset(),
) -> list[Variant]:
    """The baseline comes first. It is `config` without the methods under study.

    Args:
        methods: Those under study, which are tried together. With nothing else to try, they are the config's own.
        each: Whether to try each of them alone.
        leave_out: Whether to try all but one, for each.
        given: Variants of the baseline, each as methods to add and overrides, such as `mixup optimizer.lr=0.2`.
        grid: Overrides with several values, such as `optimizer.lr=0.1,0.2`. Every combination is a variant.
        others: Whole configs.
        overridden: The keys that were set for them all.
    """
    listed = as_list(config.methods)
    specs = {_name(spec): spec for spec in listed}
    methods = list(dict.fromkeys(map(_name, methods)))
    if not methods and (each or leave_out or not (given or grid or others)):
        methods = list(specs)
        if not methods:
            raise JComposerError("There is nothing to compare. Give --methods, --variant, --grid or --against.")
    kept = [spec for spec in listed if _name(spec) not in methods]
    baseline = with_overrides(config, {"methods": kept})

    def adding(names: Sequence[str]) -> Config:
        new = (name for name in map(_name, names) if name not in map(_name, kept))
        return with_overrides(baseline, {"methods": [*kept, *(specs.get(name, name) for name in new)]})

    variants = [Variant("baseline", baseline)]
    variants += [Variant(name, adding([name])) for name in methods if each]
    if methods:
        variants.append(
            Variant(" + ".join(methods) if len(methods) < 3 else f"all {len(methods)} methods", adding(methods))
        )
    for name in methods if leave_out and len(methods) > 1 + each else ():
        variants.append(Variant(f"without {name}", adding([other for other in methods if other != name])))
    for words in [*map(_words, given), *(itertools.product(*map(_values, grid)) if grid else ())]:
        changes = [parse_override(word) for word in words if "=" in word]
        added = adding([word for word in words if "=" not in word])
        variants.append(Variant(shown(words), with_overrides(added, changes), keys_of(changes)))
    return _distinct([each._replace(overridden=each.overridden | overridden) for each in [*variants, *others]])


def keys_of(changes: Iterable[tuple[str, Any]]) -> frozenset[str]:
    keys = (path.partition(".")[0].replace("-", "_") for path, _ in changes)
    return frozenset(RENAMED.get(key) or key for key in keys)


def shown(words: Sequence[str]) -> str:
    """Methods and overrides, without their secrets."""
    return scrub(" ".join(words), dict(parse_override(word) for word in words if "=" in word))


def _name(method: Any) -> str:
    return METHODS.canonical(name_of(method)) or ""


def _words(variant: str) -> list[str]:
    try:
        return shlex.split(variant)
    except ValueError as error:
        raise JComposerError(f"Cannot read --variant {variant}: {error}.") from None


def _values(axis: str) -> list[str]:
    path, _, values = axis.partition("=")
    parsed = parse_override(f"values=[{values}]")[1]
    if not path or not parsed:
        raise JComposerError(f"Cannot read --grid {axis}. Write it like optimizer.lr=0.1,0.2.")
    return [f"{path}={value if isinstance(value, str) else json.dumps(value)}" for value in parsed]


def _distinct(variants: Sequence[Variant]) -> list[Variant]:
    """This also checks each, before any has cost time."""
    seen: list[tuple[Variant, Any]] = []
    for variant in variants:
        written = resolve(variant.config).settings
        if not written["val_dataset"]:
            raise JComposerError(f"{variant.name} has no val_dataset, so its quality cannot be measured. Add one.")
        if twin := next((earlier for earlier, settings in seen if settings == written), None):
            if twin.name != variant.name:
                warn(f"'{variant.name}' is the same as '{twin.name}', and runs once.")
        elif variant.name in (earlier.name for earlier, _ in seen):
            raise JComposerError(f"Two different variants are called '{variant.name}'. Rename one's file.")
        else:
            seen.append((variant, written))
    if len(seen) < 2:
        raise JComposerError("Every variant is the same as the baseline, so there is nothing to compare.")
    return [variant for variant, _ in seen]
