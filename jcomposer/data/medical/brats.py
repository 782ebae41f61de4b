"""BraTS, and any other labelled medical volumes, as slices for a 2-D model."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import numpy as np

from ...core.fingerprint import fingerprint
from ...storage.disk import cache_folder
from ...utils.components import as_list
from ...utils.errors import ConfigError, JComposerError, require
from ...utils.validation import expand_path
from ..dataset import Dataset
from ..io.cache import Cache
from ..pipeline.source import Extreme, RecordSource, Source
from ..vision.crops import MOST_SIDE
from .brats_files import Classes, Scan, find_scans
from .brats_patches import Patches, Tiles
from .brats_volume import Volume
from .nifti import converted, is_nifti

__all__ = ["BraTS"]

_FOLDS = 5
_THREADS = 4
_MOST_PATCHES = 10**6


@dataclass(frozen=True, eq=False)
class BraTS(Dataset):
    """Labelled medical volumes, as `.npy` pairs or NIfTI. Training draws patches, and evaluation reads every slice.

    Attributes:
        images: In place of `datadir`, each volume's file, or a list of its channels' files.
        labels: With `images`, each volume's label file.
        classes: The label value, or values, of each foreground class. All others are then background.
        hold_out: Whether a fifth of the volumes is the held-out split. By default it is, of a `datadir` or if
            `split` is given; otherwise the volumes are used whole.
        oversampling: The chance that a patch is placed on an object, rather than anywhere.
        cache_dir: Where NIfTI scans are kept once converted. By default, in the user's cache.
        limit: Only the split's first so many volumes.
    """

    datadir: Path | str | None = None
    _: KW_ONLY
    images: Sequence[Path | str | Sequence[Path | str]] = ()
    labels: Sequence[Path | str] = ()
    classes: Classes | None = None
    hold_out: bool | None = None
    patch_size: tuple[int, int] = (192, 160)
    patches_per_volume: int = 1
    oversampling: float = 0.33
    augment: bool = True
    cache_dir: Path | str | None = None

    def __post_init__(self) -> None:
        require(
            (self.datadir is None) == bool(self.images),
            "datadir",
            "must be given, or else images and labels, but not both.",
        )
        require(len(self.images) == len(self.labels), "labels", "must name one file for each entry of images.")
        require(all(self.images), "images", "has an entry without a file.")
        require(len(self.patch_size) == 2 and min(self.patch_size) >= 1, "patch_size", "must be a height and a width.")
        require(max(self.patch_size) <= MOST_SIDE, "patch_size", f"must be at most {MOST_SIDE:,} pixels a side.")
        require(1 <= self.patches_per_volume <= _MOST_PATCHES, "patches_per_volume", f"must be 1 to {_MOST_PATCHES:,}.")
        require(0 <= self.oversampling <= 1, "oversampling", "must lie between 0 and 1.")
        if self.classes is not None:
            members = [as_list(values) for values in self.classes]
            values = [value for values in members for value in values]
            distinct = members and all(members) and len(set(values)) == len(values) and min(values) >= 0
            require(distinct, "classes", "must list label values of 0 or more for each class, and none twice.")
        self._expand_paths("datadir", "cache_dir")
        images = [[expand_path(file, "images") for file in as_list(files)] for files in self.images]
        object.__setattr__(self, "images", images)
        object.__setattr__(self, "labels", [expand_path(file, "labels") for file in self.labels])
        super().__post_init__()

    def read(self, train: bool) -> Source:
        return _source(Tiles(self._volumes(train), self.patch_size), is_held_out=not train)

    def source(self, seed: int, *, training: bool) -> Source:
        if not training:
            return super().source(seed, training=False)
        volumes = self._volumes(self.takes_train_split(training))
        return _source(
            Patches(volumes, self.patch_size, self.patches_per_volume, self.oversampling, self.augment, seed)
        )

    def _volumes(self, train: bool) -> list[Volume]:
        if self.datadir is None:
            scans = [Scan(tuple(as_list(x)), Path(y)) for x, y in zip(self.images, self.labels, strict=True)]
        else:
            scans = find_scans(Path(self.datadir))
        if bool(self.datadir or self.split) if self.hold_out is None else self.hold_out:
            require(len(scans) > 1, "hold_out", "cannot split a single volume. Set it to false.")
            held_out = _first_fold(len(scans))
            scans = [scan for index, scan in enumerate(scans) if (index not in held_out) == train]
        with ThreadPoolExecutor(_THREADS) as pool:
            volumes = list(pool.map(self._open, scans[: self.limit]))
        if odd := next((volume for volume in volumes if volume.channels != volumes[0].channels), None):
            raise JComposerError(
                f"{odd.name} has {odd.channels} channels, and {volumes[0].name} has {volumes[0].channels}. "
                "Give every volume the same ones."
            )
        if train and not any(volume.counts[1:].any() for volume in volumes):
            raise JComposerError(f"All labels are background, as in {scans[0].label}. Check the files, and classes.")
        return volumes

    def _open(self, scan: Scan) -> Volume:
        files = [*scan.images, scan.label]
        if missing := next((path for path in files if not path.is_file()), None):
            raise JComposerError(f"There is no file {missing}. Check its path.")
        if all(map(is_nifti, files)):
            image, label = converted(scan.images, scan.label, Cache(self.cache_dir or cache_folder("volumes")))
        elif [path.suffix.lower() for path in files] == [".npy", ".npy"]:
            image, label = files
        else:
            raise JComposerError(f"{files[0]} and its labels must be NIfTI files, or one .npy file each.")
        return Volume(image, label, self.classes or scan.classes, name=files[0])


@dataclass(frozen=True, eq=False)
class _VolumeSource(RecordSource):
    is_held_out: bool = False

    def extremes(self) -> Sequence[Extreme]:
        volume = max(self.data.volumes, key=lambda volume: np.flatnonzero(volume.counts)[-1])
        batch = self.take(np.arange(1), epoch=0)
        batch["label"][:] = np.flatnonzero(volume.counts)[-1]
        return [Extreme(batch, lambda: f"The labels of {volume.name}")]

    def fingerprint(self) -> str:
        """Also of all the labels' counts, since the first few slices of any scan may be blank."""
        counts = [np.append(volume.counts, volume.shape) for volume in self.data.volumes]
        return f"{super().fingerprint()}, {fingerprint(counts)}"

    def checksum(self) -> str:
        return fingerprint(np.array([volume.checksum() for volume in self.data.volumes]))

    @property
    def is_sampled(self) -> bool:
        return False

    def check_held_out(self, other: Source) -> None:
        trained = {volume.name.resolve() for volume in self.data.volumes}
        for volume in other.data.volumes if isinstance(other, _VolumeSource) and other.is_held_out else ():
            if volume.name.resolve() in trained:
                fix = "Set hold_out: true on both data sets, or split: train to score it on purpose."
                raise ConfigError(f"has {volume.name}, which is also trained on. {fix}", ("val_dataset",))


def _source(examples: Patches | Tiles, *, is_held_out: bool = False) -> Source:
    volumes = examples.volumes
    facts = {"in_channels": volumes[0].channels, "num_classes": max(len(volume.counts) for volume in volumes)}
    origin = os.path.commonpath([volume.name for volume in volumes])
    return _VolumeSource(examples, len(examples), facts=facts, origin=origin, is_held_out=is_held_out)


def _first_fold(count: int) -> set[int]:
    """Of scikit-learn's `KFold(5, shuffle=True, random_state=0)`, which Composer holds out."""
    return set(np.random.RandomState(0).permutation(count)[: math.ceil(count / _FOLDS)].tolist())
