"""Batches of image files, decoded and cropped by Grain's threads. Pillow frees the GIL while it works."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import ClassVar

import numpy as np

from ...core.task.batch import Batch
from ...utils.errors import ConfigError, printable, warn
from ..conventions import Conventions
from ..pipeline.holding_out import HOW_TO_HOLD_OUT
from ..pipeline.source import Extreme, IndexedSource, Source
from .crops import Cropping
from .decoding import DamagedImageError, Picture
from .listing import Listing

__all__ = ["ImageSource", "available_workers", "crop_all", "without_damaged"]

_MOST_WORKERS = 32  # by default: the share of the work that holds the GIL does not spread
_MOST_ROWS_A_TASK = 8  # a task costs Grain tens of microseconds


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageSource(IndexedSource):
    """The images of a `Listing`.

    Attributes:
        seed: Of the random crops. Without one, it takes the centre.
        is_held_out: Whether it was asked for as the held-out split.
    """

    data: Listing
    cropping: Cropping
    upright: bool
    workers: int
    seed: int | None = None
    is_held_out: bool = False

    # All workers share one batch, so that memory does not grow with their number.
    readers: ClassVar[int] = 1
    probed: ClassVar[int] = 2

    def extremes(self) -> Sequence[Extreme]:
        row = int(self.data.labels.argmax())
        batch = {"image": self.known()["image"][:1], "label": self.data.labels[[row]]}
        return [Extreme(batch, lambda: self.data.path(row))]

    def labels(self) -> np.ndarray:
        return self.data.labels

    def fingerprint(self) -> str:
        return f"{self.size} images, {self.data.fingerprint()}"

    def checksum(self) -> str:
        return self.data.checksum

    def take(self, rows: np.ndarray, epoch: int) -> Batch:
        def picture(row: int) -> Picture:
            return Picture(self.data.read(row), self.data.path(row), self.upright)

        images = crop_all(picture, rows.tolist(), self.cropping, self.seed, epoch, self.workers)
        return {"image": images, "label": self.data.labels[rows]}

    def conventions(self, *, training: bool) -> Conventions:
        shown = {pack.labels for pack in self.data.packs if isinstance(pack.labels, str)}
        classes = {name: number for name, number in self.data.classes.items() if training or name in shown}
        return {**super().conventions(training=training), "classes": classes}

    def check_held_out(self, other: Source) -> None:
        if isinstance(other, ImageSource) and other.is_held_out and self.data.overlaps(other.data):
            raise ConfigError(f"has images that are also trained on. {HOW_TO_HOLD_OUT}", ("val_dataset",))


def crop_all(
    picture: Callable[[int], Picture], rows: list[int], cropping: Cropping, seed: int | None, epoch: int, workers: int
) -> np.ndarray:
    """At random, or without a `seed` at the centre."""
    size = cropping.size
    images = np.empty((len(rows), size, size, 3), np.uint8)

    def fill(index: int) -> None:
        whole = picture(row := rows[index])
        image = cropping.centre(whole) if seed is None else cropping.random(whole, Random(f"{seed} {epoch} {row}"))
        images[index] = np.asarray(image).reshape(size, size, -1)  # grey fills all three channels

    _for_each(fill, len(rows), workers)
    return images


def available_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


def without_damaged(listing: Listing, workers: int) -> Listing:
    """Decodes every file first. Skipping one as it comes up would shift batches, or count another twice."""
    sound = np.ones(len(listing), bool)

    def check(row: int) -> None:
        try:
            Picture(listing.read(row), "").decode(at_least=(1, 1))
        except DamagedImageError:
            sound[row] = False

    _for_each(check, len(listing), workers)
    if len(damaged := np.flatnonzero(~sound)):
        paths = ", ".join(map(listing.path, damaged[:5])) + (", ..." if len(damaged) > 5 else "")
        warn(printable(f"Skipped {len(damaged):,} of {len(listing):,} images as damaged: {paths}"))
    return listing.select(sound)


def _for_each(action: Callable[[int], None], count: int, workers: int) -> None:
    import grain

    step = max(1, min(count // (4 * workers or 1), _MOST_ROWS_A_TASK))

    def task(start: int) -> int:
        for index in range(start, min(start + step, count)):
            action(index)
        return start

    if workers <= 1:
        for index in range(count):
            action(index)
    elif count:
        options = grain.ReadOptions(num_threads=workers, prefetch_buffer_size=4 * workers)
        list(grain.MapDataset.range(0, count, step).map(task).to_iter_dataset(options))
