"""F1 by entity, for tags such as B-PER, I-PER and O."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .losses import IGNORE_INDEX
from .metrics import Metric, classes_of, has_nan

__all__ = ["EntityF1"]


class EntityF1(Metric):
    """An entity is found if its type and both its ends are. As seqeval's default, it takes IOB, IOE and IOBES tags.

    Any other tag but O, such as a part of speech or a number, makes each of its words an entity.
    """

    def __init__(self, names: Mapping[int, str] | None = None) -> None:
        self.names = dict(names or {})

    def for_classes(self, names: Mapping[int, str]) -> "EntityF1":
        return EntityF1(self.names or names)

    def observe(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(has_nan(outputs), -1, outputs.argmax(-1)), classes_of(targets, outputs)

    def init(self) -> np.ndarray:
        return np.zeros(2, np.int64)

    def update(self, state: np.ndarray, *observed: Any) -> np.ndarray:
        for best, labels in zip(*map(np.asarray, observed), strict=True):
            rows = (row[labels != IGNORE_INDEX].tolist() for row in (best, labels))
            predicted, true = ({*_entities([self.names.get(tag, str(tag)) for tag in row])} for row in rows)
            state = state + np.array([len(predicted & true), len(predicted) + len(true)])
        return state

    def compute(self, state: np.ndarray) -> float:
        return float(2 * state[0] / state[1]) if state[0] else 0.0


def _entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each one's type, start and stop."""
    start, last_prefix, last_type = 0, "O", ""
    for place, tag in enumerate([*tags, "O"]):
        prefix, type_ = (tag[0], tag[2:]) if re.fullmatch("O|[BIES]([-_].*)?", tag) else ("S", tag)
        if not (last_prefix in "BI" and prefix in "IE" and type_ == last_type):
            if last_prefix != "O":
                yield last_type, start, place
            start = place
        last_prefix, last_type = prefix, type_
