"""Finds the scans of a folder, and pairs each with its labels by name."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...utils.errors import JComposerError
from ..io.files import list_folder
from .nifti import is_nifti

__all__ = ["Classes", "Scan", "find_scans"]

Classes = Sequence[int | Sequence[int]]  # the label values of each foreground class

# FLAIR, T1, T1 with contrast and T2, which is the Decathlon's order too. BraTS renamed them in 2023.
_MODALITIES = {"_": ("flair", "t1", "t1ce", "t2"), "-": ("t2f", "t1n", "t1c", "t2w")}
_ENDINGS = tuple(joint + modality for joint, names in _MODALITIES.items() for modality in names)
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
        raise JComposerError(f"{datadir} is not a folder. Point datadir at the one that holds the volumes.")
    if scans := _array_pairs(datadir) or _decathlon(datadir) or _challenge(datadir):
        return scans
    raise JComposerError(
        f"Found no volumes in {datadir}. It should hold pairs of *_x.npy and *_y.npy, the folders imagesTr and "
        "labelsTr, or a folder for each case with its *_seg.nii.gz. Name any other files in images and labels."
    )


def _array_pairs(datadir: Path) -> list[Scan]:
    images, labels = (
        {path.name[: -len(ending)]: path for path in list_folder(datadir) if _name(path).endswith(ending)}
        for ending in ("_x.npy", "_y.npy")
    )
    return _paired(images, labels)


def _decathlon(datadir: Path) -> list[Scan]:
    folders = {_name(folder): folder for folder in _folders(datadir)}
    return _paired(*(_by_name(folders[name]) if name in folders else {} for name in ("imagestr", "labelstr")))


def _challenge(datadir: Path) -> list[Scan]:
    scans = []
    below = [inner for folder in _folders(datadir) for inner in _folders(folder)]  # older years have HGG and LGG above
    for folder in sorted([*_folders(datadir), *below], key=str):
        files = {name.lower(): path for name, path in _by_name(folder).items()}
        labelled = [match for name in files if (match := _SEGMENTATION.fullmatch(name))]
        if not labelled and any(name.endswith(_ENDINGS) for name in files):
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


def _by_name(folder: Path) -> dict[str, Path]:
    return {re.sub(r"(?i)\.nii(\.gz)?$", "", path.name): path for path in list_folder(folder) if is_nifti(path)}


def _name(path: Path) -> str:
    return path.name.lower()


def _folders(folder: Path) -> list[Path]:
    return [path for path in list_folder(folder) if path.is_dir()]
