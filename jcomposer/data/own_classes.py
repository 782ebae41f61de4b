"""The classes of a user's data set, where torchvision's or Hugging Face's attributes tell them without a read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

__all__ = ["classes_of", "count_classes"]

_WRAPPERS = ("DataLoader", "Subset")


def classes_of(data: Any) -> dict[str, int]:
    """Numbers by name, or none."""
    data = _unwrapped(data)
    if isinstance(index := getattr(data, "class_to_idx", None), Mapping):
        return {str(name): int(number) for name, number in index.items()}
    features = getattr(data, "features", None)
    label = features.get("label", features.get("labels")) if isinstance(features, Mapping) else None
    return {str(name): number for number, name in enumerate(getattr(label, "names", ()))}


def count_classes(data: Any) -> int | None:
    if classes := classes_of(data):
        return 1 + max(classes.values())
    data = _unwrapped(data)
    if isinstance(names := getattr(data, "classes", None), list | tuple):
        return len(names)
    labels = np.asarray(data.tensors[-1] if hasattr(data, "tensors") else getattr(data, "targets", ()))
    return int(labels.max()) + 1 if labels.ndim == 1 and labels.dtype.kind in "iu" else None


def _unwrapped(data: Any) -> Any:
    """None where the labels are changed on their way out."""
    while any(kind.__name__ in _WRAPPERS for kind in type(data).__mro__):
        data = data.dataset
    return None if getattr(data, "target_transform", None) else data
