"""What a model takes for granted about its data. Checkpoints keep it, and other data follows it or is refused."""

import re
import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..utils.errors import ConfigError, printable, suggest, warn

__all__ = [
    "PREPROCESSING",
    "Conventions",
    "Heritage",
    "check_fine_tuning",
    "check_inputs",
    "check_targets",
    "class_index_for",
    "has_other_tokenizer",
    "heritage_of",
    "names_classes",
    "with_heritage",
]

# Plain data, with those that apply: `classes`, as numbers by name; a `tokenizer`'s signature; and `PREPROCESSING`.
Conventions = Mapping[str, Any]

# Each under the name of the data sets' setting.
PREPROCESSING = ("mean", "std", "crop_size", "crop_pct", "crop_mode", "interpolation", "center_crop")

_MOST_SHOWN = 10  # classes
_SOON_LEARNT = 0.02  # of a mean or std
_WORDNET_ID = re.compile(r"n\d{8}")

Model = TypeVar("Model")


class Heritage(NamedTuple):
    """What came with a model's weights: their conventions, and the name of their tokenizer."""

    conventions: Conventions
    tokenizer: str | None = None


# Beside the models, since an attribute would set their trees apart from those of the user's own.
_HERITAGES: weakref.WeakKeyDictionary[Any, Heritage] = weakref.WeakKeyDictionary()


def with_heritage(model: Model, conventions: Conventions, tokenizer: str | None) -> Model:
    """`model` itself. A run or an export that is handed this very object knows both."""
    _HERITAGES[model] = Heritage(conventions, tokenizer)
    return model


def heritage_of(model: Any) -> Heritage:
    return next((heritage for known, heritage in _HERITAGES.items() if known is model), Heritage({}))


def class_index_for(names: Collection[str], trained: Conventions, *, of_all: bool = False) -> dict[str, int] | None:
    """The model's numbers, if it knows all these `names` in some letter case; with `of_all`, and no others."""
    own = trained.get("classes", {})
    by_case = {name.casefold(): name for name in own}
    spellings = {name if name in own else by_case.get(name.casefold()): name for name in names}
    if not names or None in spellings or len(spellings) < len(own if of_all else ()) or len(spellings) < len({*names}):
        return None
    return {spellings.get(name, name): number for name, number in own.items()}


def names_classes(conventions: Conventions) -> bool:
    """Whether its classes have names that say more than their numbers."""
    return any(name != str(number) for name, number in conventions.get("classes", {}).items())


def check_targets(trained: Conventions, other: Conventions, *, is_numbered: bool = False) -> None:
    """Data that `is_numbered` by a `class_index` may call the model's classes otherwise."""
    own, theirs = trained.get("classes", {}), other.get("classes", {})
    index = own if len(own) <= _MOST_SHOWN else "that training had: `conventions.classes` in a checkpoint's manifest"
    known = {name.casefold(): name for name in own}
    theirs = {name if name in own else known.get(name.casefold(), name): number for name, number in theirs.items()}
    new = [name for name in theirs if name.casefold() not in known]
    # ImageNet's folders, which sort as its classes are numbered, beside a model that spells those out.
    is_imagenet = len(new) == len(theirs) and all(map(_WORDNET_ID.fullmatch, new))
    is_imagenet = is_imagenet and not any(map(_WORDNET_ID.fullmatch, own))
    if new and names_classes(trained) and names_classes(other) and not (is_numbered or is_imagenet):
        hint = hint if len(hint := suggest(new[0], own)) < 200 else ""
        fix = "Rename or remove it, or give a class_index with the model's number for it."
        raise ConfigError(printable(f"has the class {new[0]!r}, which the model lacks. {fix} {hint}"), ("val_dataset",))
    if name := _renumbered(own, theirs):
        problem = f"numbers the class {name!r} as {theirs[name]}, but the model was trained with it as {own[name]}."
        raise ConfigError(printable(f"{problem} Give it the class_index {index}."), ("val_dataset",))


def check_inputs(trained: Conventions, other: Conventions) -> None:
    if has_other_tokenizer(trained, other):
        problem = "has another tokenizer than the model was trained with, so its ids mean something else."
        raise ConfigError(f"{problem} Use the model's tokenizer.", ("val_dataset",))
    if _has_other_scale(trained, other):
        problem = f"is normalised with {_scale(other)}, but the model was trained with {_scale(trained)}."
        raise ConfigError(f"{problem} Remove mean and std to use the model's.", ("val_dataset",))


def check_fine_tuning(trained: Conventions, other: Conventions) -> None:
    """Only warns: these differ only where the user says so, and the model may be meant to learn them anew."""
    if has_other_tokenizer(trained, other):
        warn(
            "train_dataset has another tokenizer than the loaded weights had. "
            "Unless the embedding is newly initialised, some ids mean something else."
        )
    if _has_other_scale(trained, other, _SOON_LEARNT):
        warn(f"The loaded weights were trained on images with {_scale(trained)}, but these have {_scale(other)}.")
    own, theirs = trained.get("classes", {}), other.get("classes", {})
    if name := _renumbered(own, theirs):
        warn(
            f"train_dataset numbers the class {name!r} as {theirs[name]}, but the loaded weights as {own[name]}. "
            "They will score badly until they have learnt the new numbers. Set class_index to keep the old ones."
        )


def has_other_tokenizer(trained: Conventions, other: Conventions) -> bool:
    if not ((own := trained.get("tokenizer")) and (theirs := other.get("tokenizer"))):
        return False
    appended = own["appended"], theirs["appended"]
    return own["digest"] != theirs["digest"] or bool(_renumbered(*appended) or _displacing(*appended))


def _has_other_scale(trained: Conventions, other: Conventions, tolerance: float = 1e-6) -> bool:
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
