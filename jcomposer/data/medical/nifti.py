"""Turns NIfTI scans into arrays that can be read a slice at a time, which a compressed file cannot."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...utils.errors import JComposerError
from ..io.cache import Cache
from ..io.files import read_file

__all__ = ["as_classes", "converted", "is_nifti", "read_scan"]

_VERSION = 1  # of the conversion, so that a change to it leaves old copies unread


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def read_scan(images: Sequence[Path], label: Path) -> tuple[np.ndarray, np.ndarray]:
    """An image (channels, depth, height, width) and its labels (depth, height, width), in axial slices.

    Zero is the background. It is cropped away around the rest, which gets mean 0 and variance 1 in each channel.
    """
    labels, grid = _read(label)
    if len(labels) != 1:
        raise JComposerError(f"{label} has {len(labels)} channels. Give labels as one class per voxel.")
    labels, channels = as_classes(labels[0], label), []
    half_voxel = np.linalg.norm(grid[:3, :3], axis=0).min() / 2
    corners = np.vstack([np.diag(labels.shape[::-1]) @ np.eye(3, 4), np.ones(4)])
    for path in images:
        voxels, affine = _read(path)
        if voxels.shape[1:] != labels.shape or abs((affine - grid) @ corners).max() > half_voxel:
            raise JComposerError(
                f"{path} and {label} do not lie on one grid: their sizes or the affines in their headers differ. "
                "Resample the labels to the image, or mend the header."
            )
        channels.append(np.nan_to_num(voxels, nan=0, posinf=0, neginf=0))
    image = np.concatenate(channels)
    if not (filled := image.any(0)).any():
        raise JComposerError(f"{images[0]} holds only zeros. Leave it out.")
    box = _bounds(filled | (labels != 0))
    image = np.ascontiguousarray(image[:, *box])
    for channel in image:
        if (values := channel[channel != 0].astype(np.float64)).size:
            channel[channel != 0] = (values - values.mean()) / (values.std() or 1)
    return image, np.ascontiguousarray(labels[box])


def as_classes(labels: np.ndarray, path: Path) -> np.ndarray:
    """In the smallest type that holds them."""
    whole = labels.dtype.kind in "biu" or (labels.dtype.kind == "f" and (labels == labels.round()).all())
    if not whole or not 0 <= labels.min() <= labels.max() < 2**15:
        raise JComposerError(f"{path} is not a label volume: its values must be whole numbers from 0 to 32,767.")
    return labels.astype(np.min_scalar_type(int(labels.max())), copy=False)


def converted(images: Sequence[Path], label: Path, cache: Cache) -> tuple[Path, Path]:
    """`read_scan`'s arrays as two `.npy` files. They are made once, and again when a source has changed."""

    def build(folder: Path) -> None:
        for name, array in zip(("image.npy", "label.npy"), read_scan(images, label), strict=True):
            np.save(folder / name, array)

    sources = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in (*images, label)]
    folder = cache.entry([_VERSION, sources], build)
    return folder / "image.npy", folder / "label.npy"


def _read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Voxels as (channel, superior, anterior, right), however the file orders them, and the affine of (R, A, S)."""
    try:
        import nibabel
    except ImportError:
        raise JComposerError(f"Reading {path} needs nibabel. Run: pip install 'jcomposer[medical]'") from None
    faults = (nibabel.spatialimages.HeaderDataError, nibabel.wrapstruct.WrapStructError, OSError, ValueError)
    content = read_file(path).content  # nibabel would go by the suffix, and make room for whatever the header declares
    kind = nibabel.Nifti2Image if content[4:7] == b"n+2" else nibabel.Nifti1Image
    try:
        scan: Any = kind.from_bytes(content)
        dtype, shape = scan.get_data_dtype(), scan.shape
        if len(shape) not in (3, 4) or min(shape) < 1 or dtype.kind not in "iuf":
            raise JComposerError(f"{path} holds {dtype} of shape {shape}. Give a 3-D or 4-D scan.")
        if scan.dataobj.offset + math.prod(map(int, shape)) * dtype.itemsize > len(content):
            raise ValueError(f"it is too short for the shape {shape}")
        scan = nibabel.as_closest_canonical(scan)
        voxels = scan.get_fdata(dtype=np.float32)
    except (*faults, nibabel.orientations.OrientationError, OverflowError) as error:
        raise JComposerError(f"{path} cannot be read as NIfTI ({error}). Replace it, or leave it out.") from None
    return voxels.reshape(*voxels.shape[:3], -1).T, scan.affine


def _bounds(mask: np.ndarray) -> tuple[slice, ...]:
    filled = (np.flatnonzero(mask.any(others)) for others in ((1, 2), (0, 2), (0, 1)))
    return tuple(slice(indices[0], indices[-1] + 1) for indices in filled)
