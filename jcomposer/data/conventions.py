"""What a model takes for granted about its data. Checkpoints keep it, and other data is held against it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.errors import ConfigError, printable, warn

__all__ = ["Conventions", "check_fine_tuning", "check_inputs", "check_targets", "has_other_tokenizer"]

# Plain data, with those that apply: `classes`, as numbers by name; `mean` and `std`; a `tokenizer`'s signature.
Conventions = Mapping[str, Any]

_MOST_SHOWN = 10  # classes
_SOON_LEARNT = 0.02  # of a mean or std


def check_targets(trained: Conventions, other: Conventions) -> None:
    own, theirs = trained.get("classes", {}), other.get("classes", {})
    index = own if len(own) <= _MOST_SHOWN else "that training had: `conventions.classes` in a checkpoint's manifest"
    fix = printable(f"Give it the class_index {index}.")
    if name := _renumbered(own, theirs):
        problem = f"numbers the class {name!r} {theirs[name]}, but train_dataset {own[name]}. {fix}"
        raise ConfigError(problem, ("val_dataset",))
    if name := _displacing(own, theirs):
        scored = next(old for old, number in own.items() if number == theirs[name])
        warn(f"Training had no class {name!r}, which is scored as {scored!r}. Rename or remove it.")


def check_inputs(trained: Conventions, other: Conventions) -> None:
    if has_other_tokenizer(trained, other):
        problem = "has another tokenizer than the model was trained with, so its ids mean something else. Use that one."
        raise ConfigError(problem, ("val_dataset",))
    if _has_other_scale(trained, other):
        warn(
            f"These images are normalised with {_scale(other)}, so their results mean little. "
            f"Give their data set training's own: mean: {trained['mean']}, std: {trained['std']}."
        )


def check_fine_tuning(trained: Conventions, other: Conventions) -> None:
    """Only warns, since the model may be meant to learn them anew."""
    if has_other_tokenizer(trained, other):
        warn(
            "train_dataset has another tokenizer than the loaded weights had. "
            "Unless the embedding starts afresh, some ids mean something else."
        )
    if _has_other_scale(trained, other, _SOON_LEARNT):
        warn(f"The loaded weights were trained on images with {_scale(trained)}, but these have {_scale(other)}.")
    own, theirs = trained.get("classes", {}), other.get("classes", {})
    if name := _renumbered(own, theirs):
        warn(
            f"train_dataset numbers the class {name!r} {theirs[name]}, and the loaded weights {own[name]}, "
            "so they score badly until they have learnt that. A class_index keeps the numbers."
        )


def has_other_tokenizer(trained: Conventions, other: Conventions) -> bool:
    if not ((own := trained.get("tokenizer")) and (theirs := other.get("tokenizer"))):
        return False
    appended = own["appended"], theirs["appended"]
    return own["digest"] != theirs["digest"] or bool(_renumbered(*appended) or _displacing(*appended))


def _has_other_scale(trained: Conventions, other: Conventions, tolerance: float = 1e-8) -> bool:
    pairs = ((trained[key], other[key]) for key in ("mean", "std") if key in trained and key in other)
    return any(np.shape(a) == np.shape(b) and not np.allclose(a, b, atol=tolerance) for a, b in pairs)


def _scale(conventions: Conventions) -> str:
    return f"mean {conventions['mean']} and std {conventions['std']}"


def _renumbered(old: Mapping[str, int], new: Mapping[str, int]) -> str | None:
    return next((name for name, number in new.items() if old.get(name, number) != number), None)


def _displacing(old: Mapping[str, int], new: Mapping[str, int]) -> str | None:
    """A new name with an old number."""
    taken = set(old.values())
    return next((name for name, number in new.items() if name not in old and number in taken), None)
