"""Volumes as 2-D examples: random patches to train on, and tiles that cover every voxel once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.task.losses import IGNORE_INDEX
from .brats_volume import Example, Volume

__all__ = ["Patches", "Tiles", "augment"]

_CHANCE = 0.15  # of each change to the intensities


@dataclass(frozen=True, eq=False)
class Patches:
    """`per_volume` patches of each volume an epoch. Indices go on into later epochs, which draw anew."""

    volumes: Sequence[Volume]
    size: tuple[int, int]
    per_volume: int
    oversampling: float
    augmented: bool
    seed: int

    def __len__(self) -> int:
        return len(self.volumes) * self.per_volume

    def __getitem__(self, index: int) -> Example:
        # NumPy keeps the legacy generator's draws the same in every release. The 1 sets them apart from the shuffle's.
        rng = np.random.RandomState([self.seed, *divmod(index, len(self)), 1])
        volume = self.volumes[index % len(self.volumes)]
        box = tuple(slice(0, length) for length in volume.shape)
        if (present := np.flatnonzero(volume.counts[1:]) + 1).size and rng.rand() < self.oversampling:
            boxes = volume.largest_components(int(rng.choice(present)))
            box = boxes[rng.randint(len(boxes))]
        depth, top, left = (_start(*axis, rng) for axis in zip(box, (1, *self.size), volume.shape, strict=True))
        patch = volume.window(depth, top, left, self.size)
        return augment(patch, rng) if self.augmented else patch


def _start(span: slice, size: int, length: int, rng: np.random.RandomState) -> int:
    """Of a window that holds all of `span`, or else lies within it."""
    first, last = np.clip(sorted([span.start, span.stop - size]), 0, max(length - size, 0))
    return int(rng.randint(first, last + 1))


def augment(example: Example, rng: np.random.RandomState) -> Example:
    """Flips, then noise, blur, brightness and contrast, each now and then."""
    from scipy import ndimage  # type: ignore[import-untyped]

    flipped = tuple(axis for axis in (0, 1) if rng.rand() < 0.5)
    image, label = np.flip(example["image"], flipped), np.flip(example["label"], flipped)
    if rng.rand() < _CHANCE:
        image = image + rng.normal(0, rng.uniform(0, 0.33), image.shape)
    if rng.rand() < _CHANCE:
        image = ndimage.gaussian_filter(image, rng.uniform(0.5, 1.5), mode="mirror", radius=1, axes=(0, 1))
    if rng.rand() < _CHANCE:
        image = image * rng.uniform(0.7, 1.3)
    if rng.rand() < _CHANCE:
        image = np.clip(image * rng.uniform(0.65, 1.5), image.min(), image.max())
    return {"image": image.astype(np.float32), "label": label}


class Tiles:
    """Every slice of each volume in turn, in windows of one size, with the number of its `volume`.

    One size means one compile, and the statistics that instance norms saw in training. A slice's last window moves
    back to end with it, and ignores the labels that the window before it had.
    """

    def __init__(self, volumes: Sequence[Volume], size: tuple[int, int]) -> None:
        self.volumes, self.size = volumes, size
        self._grids = [(d, -(-h // size[0]), -(-w // size[1])) for d, h, w in (volume.shape for volume in volumes)]
        self._starts = [0, *itertools.accumulate(d * h * w for d, h, w in self._grids)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        index %= len(self)
        number = int(np.searchsorted(self._starts, index, "right")) - 1
        volume = self.volumes[number]
        depth, *place = np.unravel_index(index - self._starts[number], self._grids[number])
        wanted = np.multiply(place, self.size)
        top, left = np.minimum(wanted, np.subtract(volume.shape[1:], self.size).clip(0))
        tile = volume.window(int(depth), top, left, self.size)
        tile["label"][: wanted[0] - top] = tile["label"][:, : wanted[1] - left] = IGNORE_INDEX
        return tile | {"volume": np.array(number, np.int32)}
