"""Numbers the classes that a table names."""

import re
import unicodedata
from collections.abc import Collection, Mapping

from ...utils.errors import JComposerError, printable, suggest

__all__ = ["check_classes", "number_classes"]

_WHOLE = re.compile(r"-?[0-9]{1,18}")


def number_classes(places: Mapping[str, str], index: Mapping[str, int] | None) -> dict[str, int]:
    """The number of each name in `places`, which tells where it first stands. Without an `index` they are sorted."""
    if index is None:
        ordered = sorted(places, key=int) if all(map(_WHOLE.fullmatch, places)) else sorted(places)
        return {name: number for number, name in enumerate(ordered)}
    if not any(map(_WHOLE.fullmatch, index)):  # then the table may hold the numbers that the index gives names to
        index = {**{str(number): number for number in index.values()}, **index}
    for name in (name for name in places if name not in index):
        hint = hint if len(hint := suggest(name, index)) < 200 else "Add it."
        raise JComposerError(printable(f"{places[name]}: class_index has no number for {name!r:.60}. {hint}"))
    return {name: index[name] for name in places}


def check_classes(places: Mapping[str, str], guessed: bool, *, is_numbered: bool, is_split: bool) -> None:
    """Refuses names that are probably not meant as classes of their own.

    Args:
        guessed: Whether the user has not said that the labels are classes.
        is_numbered: Whether a class_index has each of them.
        is_split: Whether cells were split at a label_separator.
    """
    seen: dict[str, str] = {}
    for name, place in () if is_numbered else places.items():
        problem = None
        if (twin := seen.setdefault(unicodedata.normalize("NFKC", name).casefold().removesuffix("."), name)) != name:
            problem = f"is nearly the same as {twin!r:.60}. Spell them alike, or give a class_index."
        elif guessed and re.fullmatch(r"-?\d*[.,]\d+", name):
            problem = "is not a whole number. Set task: regression, or label_type: class to take it as a class."
        elif not is_split and (separator := _separator(name, places)):
            fix = f"Set label_separator: '{separator}', or give a class_index to take it as one class."
            problem = f"looks like a list of labels. {fix}"
        if problem:
            raise JComposerError(printable(f"{place}: the label {name!r:.60} {problem}"))


def _separator(name: str, names: Collection[str]) -> str | None:
    if re.fullmatch(r"-?\d*,\d+", name) and name.partition(",")[2] not in names:  # a decimal comma
        return None
    return next((x for x in ";|," if x in name and any(part.strip() in names for part in name.split(x))), None)
