"""The names of a classifier's classes in a `config.json`, and back."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from jcomposer.data.conventions import Conventions
from jcomposer.data.vision.class_index import class_name

__all__ = ["class_names", "classes_in", "label_maps"]


def classes_in(config: Mapping[str, Any]) -> dict[str, int]:
    """Numbers by name. Placeholders are left out, and a name for two classes, as ImageNet's crane, is numbered."""
    maps: list[Iterable[tuple[Any, Any]]] = []
    if "architecture" in config:  # timm's
        names = config.get("label_names") or config.get("pretrained_cfg", {}).get("label_names") or config.get("labels")
        maps = [names.items() if isinstance(names, Mapping) else enumerate(names or ())]
    elif any(name.endswith("Classification") for name in config.get("architectures") or ()):
        by_name = config.get("label2id") or {}
        maps = [(config.get("id2label") or {}).items(), zip(by_name.values(), by_name, strict=True)]
    for pairs in maps:  # many files keep placeholders in one of the two
        named = [(class_name(name), int(number)) for number, name in pairs if name != f"LABEL_{number}"]
        if counts := collections.Counter(name for name, _ in named):
            return {name if counts[name] == 1 else f"{name} ({number})": number for name, number in named}
    return {}


def class_names(trained: Conventions, count: int) -> list[str]:
    """For each of a model's outputs. Of classes that share a number, the first names it."""
    classes = trained.get("classes", {})
    fits = max(classes.values(), default=0) < count
    names = {number: name for name, number in reversed(classes.items()) if fits}
    return [names.get(number, f"LABEL_{number}") for number in range(count)]


def label_maps(trained: Conventions, count: int) -> dict[str, Any]:
    names = class_names(trained, count)
    return {"id2label": dict(enumerate(names)), "label2id": {name: number for number, name in enumerate(names)}}
