"""Finds the scans of a folder, and pairs each with its labels by name."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..core.errors import JComposerError
from .nifti import is_nifti

__all__ = ["Classes", "Scan", "find_scans"]

Classes = Sequence[int | Sequence[int]]  # the label values of each foreground class

# FLAIR, T1, T1 with contrast and T2, which is the Decathlon's order too. BraTS renamed them in 2023.
_MODALITIES = {"_": ("flair", "t1", "t1ce", "t2"), "-": ("t2f", "t1n", "t1c", "t2w")}
_OLD_CLASSES = (1, 2, (3, 4))  # until then, it left out the value 3
_SEGMENTATION = re.compile(r"(.+)([_-])seg")


class Scan(NamedTuple):
    """The files of one volume. `classes` is how its layout numbers them, unless as they are."""

    images: tuple[Path, ...]
    label: Path
    classes: Classes | None = None


def find_scans(datadir: Path) -> list[Scan]:
    """Sorted by path, from the first layout that the folder has."""
    if not datadir.is_dir():
        raise JComposerError(f"{datadir} is no folder. Point datadir at the one that holds the volumes.")
    if scans := _array_pairs(datadir) or _decathlon(datadir) or _challenge(datadir):
        return scans
    raise JComposerError(
        f"Found no volumes in {datadir}. It should hold pairs of *_x.npy and *_y.npy, the folders imagesTr and "
        "labelsTr, or a folder for each case with its *_seg.nii.gz. Name any other files in images and labels."
    )


def _array_pairs(datadir: Path) -> list[Scan]:
    images, labels = (
        {path.name.removesuffix(ending): path for path in _visible(datadir.glob(f"*{ending}"))}
        for ending in ("_x.npy", "_y.npy")
    )
    return _paired(images, labels)


def _decathlon(datadir: Path) -> list[Scan]:
    return _paired(*(_by_name((datadir / folder).glob("*")) for folder in ("imagesTr", "labelsTr")))


def _challenge(datadir: Path) -> list[Scan]:
    scans = []
    for folder in _visible([*datadir.glob("*/"), *datadir.glob("*/*/")]):  # older years have HGG and LGG above them
        files = _by_name(folder.glob("*"))
        labelled = [match for name in files if (match := _SEGMENTATION.fullmatch(name))]
        if not labelled and any(name.endswith(("_flair", "-t2f")) for name in files):
            raise JComposerError(f"{folder} has no *_seg.nii.gz or *-seg.nii.gz. Add its labels, or move it away.")
        for match in labelled:
            names = [f"{match[1]}{match[2]}{modality}" for modality in _MODALITIES[match[2]]]
            if missing := [name for name in names if name not in files]:
                raise JComposerError(f"{folder} has no {missing[0]}.nii.gz. Add it, or move the case away.")
            classes = _OLD_CLASSES if match[2] == "_" else None
            scans.append(Scan(tuple(files[name] for name in names), files[match[0]], classes))
    return scans


def _paired(images: dict[str, Path], labels: dict[str, Path]) -> list[Scan]:
    if alone := sorted(images.keys() ^ labels.keys()):
        lacks = "labels" if alone[0] in images else "image"
        raise JComposerError(f"{(images | labels)[alone[0]]} has no {lacks} of the same name. Add that, or remove it.")
    return [Scan((path,), labels[name]) for name, path in images.items()]


def _by_name(paths: Iterable[Path]) -> dict[str, Path]:
    return {re.sub(r"(?i)\.nii(\.gz)?$", "", path.name): path for path in _visible(paths) if is_nifti(path)}


def _visible(paths: Iterable[Path]) -> list[Path]:
    """The Decathlon's archives hold a `._` file of macOS beside many a scan."""
    return sorted((path for path in paths if not path.name.startswith(".")), key=str)
