"""What a model takes for granted about its data. Checkpoints keep it, and other data is held against it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.errors import ConfigError, printable, warn

__all__ = ["Conventions", "check_inputs", "check_targets", "has_other_tokenizer"]

# Plain data, with those that apply: `classes`, as numbers by name; `mean` and `std`; a `tokenizer`'s signature.
Conventions = Mapping[str, Any]

_MOST_SHOWN = 10  # classes


def check_targets(trained: Conventions, other: Conventions) -> None:
    own, theirs = trained.get("classes", {}), other.get("classes", {})
    index = own if len(own) <= _MOST_SHOWN else "that training had: `conventions.classes` in a checkpoint's manifest"
    fix = printable(f"Give it the class_index {index}.")
    if name := next((name for name, number in theirs.items() if own.get(name, number) != number), None):
        problem = f"numbers the class {name!r} {theirs[name]}, but train_dataset {own[name]}. {fix}"
        raise ConfigError(problem, ("val_dataset",))
    names = {number: name for name, number in own.items()}
    if name := next((name for name, number in theirs.items() if name not in own and number in names), None):
        warn(f"Training had no class {name!r}, which is scored as {names[theirs[name]]!r}. Rename or remove it.")


def has_other_tokenizer(trained: Conventions, other: Conventions) -> bool:
    return "tokenizer" in trained and "tokenizer" in other and trained["tokenizer"] != other["tokenizer"]


def check_inputs(trained: Conventions, other: Conventions) -> None:
    if has_other_tokenizer(trained, other):
        problem = "has another tokenizer than the model was trained with, so its ids mean something else. Use that one."
        raise ConfigError(problem, ("val_dataset",))

    def differs(key: str) -> bool:
        return np.shape(trained[key]) == np.shape(other[key]) and not np.allclose(trained[key], other[key])

    if "mean" in trained and "mean" in other and (differs("mean") or differs("std")):
        warn(
            f"These images are normalised with mean {other['mean']} and std {other['std']}, so their results mean "
            f"little. Give their data set training's own: mean: {trained['mean']}, std: {trained['std']}."
        )
