"""Splits examples into those for training and those for evaluation."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...utils.errors import JComposerError

__all__ = ["HOW_TO_HOLD_OUT", "Reserve", "held_out"]

HOW_TO_HOLD_OUT = (
    "Give both data sets one val_fraction, as with train_dataset.val_fraction=0.1 val_dataset.val_fraction=0.1, "
    "and the same val_seed. To score the training examples on purpose, set val_dataset.split=train."
)


def held_out(names: Sequence[str], classes: np.ndarray, fraction: float, seed: int, noun: str) -> np.ndarray:
    """A mask of that share of each class, but never all of one. New examples move few others across the line."""

    def rank(row: int) -> bytes:
        return hashlib.blake2b(os.fsencode(f"{seed} {names[row]}"), digest_size=8).digest()

    mask, order = np.zeros(len(names), bool), np.argsort(classes, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        mask[sorted(rows.tolist(), key=rank)[: min(round(fraction * len(rows)), len(rows) - 1)]] = True
    if not mask.any():
        raise JComposerError(f"val_fraction holds out no {noun}, since the classes are too small. Raise it.")
    return mask


@dataclass(frozen=True)
class Reserve:
    """A share of any training set, which training skips and evaluation reads alone. A row's number decides."""

    share: float = 0.0

    def rows(self, size: int, *, training: bool) -> np.ndarray:
        """A mask of those for this use."""
        return (np.random.RandomState(0).random(size) < self.share) != training
