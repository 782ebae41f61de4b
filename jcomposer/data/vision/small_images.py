"""The sets of small images in ten classes, which are held in memory."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from ...core.task.batch import Batch
from ...utils.errors import ConfigError, require, warn
from ..conventions import Conventions
from ..dataset import Dataset
from ..pipeline.source import ArraySource, Source, checked
from .cifar import read_cifar10
from .digits import read_digits
from .images import ImagePipeline, check_normalization
from .mnist import read_mnist

__all__ = ["CIFAR10", "MNIST", "Digits"]

Labelled = tuple[np.ndarray, np.ndarray]

_MOST_SHIFT = 128


@dataclass(frozen=True, eq=False)
class _Images(ArraySource):
    rows: range = range(0)  # which of the official training images these are, if any
    val_fraction: float | None = None
    alternates: bool = False  # whether each is mirrored in every second epoch

    def take(self, rows: np.ndarray, epoch: int) -> Batch:
        batch = super().take(rows, epoch)
        if self.alternates:
            mirrored = (rows + epoch) % 2 == 1
            batch["image"][mirrored] = batch["image"][mirrored, :, ::-1]
        return batch

    def conventions(self, *, training: bool) -> Conventions:
        return {**super().conventions(training=training), "crop_size": self.data["image"].shape[1], "crop_pct": 1}

    def check_held_out(self, other: Source) -> None:
        if not isinstance(other, _Images) or other.origin != self.origin:
            return
        if 0 < other.rows.start < self.rows.stop:
            problem = "has images that are also trained on. Give both data sets one val_fraction."
            raise ConfigError(problem, ("val_dataset",))
        if self.val_fraction and not (other.rows or other.val_fraction):
            warn("Training holds out images, but evaluation reads the test set. Give both data sets one val_fraction.")


def _ten_classes(images: np.ndarray, labels: np.ndarray, pipeline: ImagePipeline, origin: str | None = None) -> _Images:
    examples = checked({"image": images, "label": labels})
    return _Images(examples, len(labels), pipeline, {"num_classes": 10}, origin=origin)


@dataclass(frozen=True, eq=False)
class Digits(Dataset):
    """UCI's 1,797 handwritten digits of 8 x 8 pixels, shipped in the package."""

    def read(self, train: bool) -> Source:
        images, labels = read_digits(train)
        return _ten_classes(images[: self.limit], labels[: self.limit], ImagePipeline(white=16))


@dataclass(frozen=True, eq=False)
class _Downloadable(Dataset):
    datadir: Path | str
    download: bool = False
    _: KW_ONLY
    val_fraction: float | None = None  # held out, from the end of the training images

    def __post_init__(self) -> None:
        self._expand_paths("datadir")
        require(self.val_fraction is None or 0 < self.val_fraction < 1, "val_fraction", "must lie between 0 and 1.")
        super().__post_init__()

    def _split(self, read: Callable[[Path, bool, bool], Labelled], train: bool, pipeline: ImagePipeline) -> _Images:
        of_training = train or (self.val_fraction is not None and self.split != "test")
        images, labels = read(Path(self.datadir), of_training, self.download)
        rows = range(len(labels))
        if of_training and self.val_fraction:
            kept = len(rows) - round(self.val_fraction * len(rows))
            require(0 < kept < len(rows), "val_fraction", f"splits the {len(rows):,} images so that one part is empty.")
            rows = rows[:kept] if train else rows[kept:]
        rows = rows[: self.limit]
        source = _ten_classes(
            images[rows.start : rows.stop], labels[rows.start : rows.stop], pipeline, str(self.datadir)
        )
        return dataclasses.replace(source, rows=rows if of_training else range(0), val_fraction=self.val_fraction)


@dataclass(frozen=True, eq=False)
class MNIST(_Downloadable):
    """MNIST, or anything in its IDX format."""

    shift: int = 0

    def read(self, train: bool) -> Source:
        require(0 <= self.shift <= _MOST_SHIFT, "shift", f"must be 0 to {_MOST_SHIFT} pixels.")
        return self._split(read_mnist, train, ImagePipeline(shift=self.shift))


@dataclass(frozen=True, eq=False)
class CIFAR10(_Downloadable):
    """CIFAR-10, in its binary or its pickle layout.

    Attributes:
        flip: With `alternate`, any two epochs in a row show each image both ways (Jordan 2024, arXiv:2404.00498).
        mean: With `std`, by default those that the model was trained with, or else CIFAR-10's own.
    """

    shift: int = 4
    flip: bool | Literal["alternate"] = True
    _: KW_ONLY
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    usual: ClassVar[Mapping[str, Any]] = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.247, 0.243, 0.261)}

    def read(self, train: bool) -> _Images:
        require(0 <= self.shift <= _MOST_SHIFT, "shift", f"must be 0 to {_MOST_SHIFT} pixels.")
        check_normalization(mean := tuple(self.setting("mean")), std := tuple(self.setting("std")))
        pipeline = ImagePipeline(255, mean, std, self.shift, self.flip is True)
        return self._split(read_cifar10, train, pipeline)

    def source(self, seed: int, *, training: bool) -> Source:
        images = self.read(self.takes_train_split(training))
        return dataclasses.replace(images, alternates=training and self.flip == "alternate")
