"""UCI's 8 x 8 handwritten digits, which ship with the package. See digits.md for the credit."""

import gzip
from importlib import resources

import numpy as np
from numpy.typing import NDArray

__all__ = ["read_digits"]


def read_digits(train: bool) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Images (N, 8, 8, 1) with values 0 to 16, and labels. Every fifth of each class is held out."""
    packed = resources.files(__package__).joinpath("digits.csv.gz").read_bytes()
    rows = np.loadtxt(gzip.decompress(packed).decode().splitlines(), np.uint8, delimiter=",")
    images, labels = rows[:, :-1].reshape(-1, 8, 8, 1), rows[:, -1].astype(np.int32)
    held_out = np.zeros(len(labels), bool)
    for digit in range(10):
        held_out[np.flatnonzero(labels == digit)[4::5]] = True
    chosen = ~held_out if train else held_out
    return images[chosen], labels[chosen]
