"""One labelled volume on disk, of which only the slices in use are read."""

import math
import zlib
from pathlib import Path

import numpy as np

from ...core.task.losses import IGNORE_INDEX
from ...utils.errors import JComposerError
from .brats_files import Classes
from .nifti import as_classes

__all__ = ["Box", "Example", "Volume"]

Box = tuple[slice, ...]
Example = dict[str, np.ndarray]

_MOST_BYTES_READ = 2**21  # of an image, for its checksum


class Volume:
    """An image (channels, depth, height, width) and its labels, in two `.npy` files.

    Attributes:
        name: The user's file, for messages.
        shape: Depth, height and width.
        counts: The voxels of each class.
    """

    def __init__(self, image: Path, label: Path, classes: Classes | None, name: Path) -> None:
        self._image, self._label, self.name = image, label, name
        voxels, labels = _open(image), _open(label)
        if voxels.ndim != 4 or not voxels.size or labels.shape not in (voxels.shape[1:], (1, *voxels.shape[1:])):
            raise JComposerError(
                f"{image} has shape {voxels.shape} and {label} has {labels.shape}. "
                "Give (channels, depth, height, width) and (1, depth, height, width)."
            )
        self.channels, *self.shape = voxels.shape
        flat = as_classes(labels, label).ravel()
        values, self._labels_checksum = np.bincount(flat), zlib.crc32(flat.data)
        self._class_of = _numbering(len(values), classes)
        self.counts = np.bincount(self._class_of, values, len(classes or ()) + 1).astype(np.int64)
        self._largest: dict[int, list[Box]] = {}

    def window(self, depth: int, top: int, left: int, size: tuple[int, int]) -> Example:
        """Part of a slice, with channels last. Beyond the slice's end, the image is 0 and the labels are ignored."""
        where = depth, slice(top, top + size[0]), slice(left, left + size[1])
        part = np.moveaxis(_open(self._image)[:, *where], 0, -1)
        image, label = np.zeros((*size, self.channels), np.float32), np.full(size, IGNORE_INDEX, np.int16)
        image[: part.shape[0], : part.shape[1]] = part
        label[: part.shape[0], : part.shape[1]] = self._classes(where)
        if not np.isfinite(image).all():
            raise JComposerError(f"Slice {depth} of {self.name} has values that are not finite. Set them to 0.")
        return {"image": image, "label": label}

    def checksum(self) -> int:
        """Of all the labels, and of the image: of evenly spaced slices, if it is large."""
        voxels = _open(self._image)
        step = min(math.ceil(voxels.nbytes / _MOST_BYTES_READ), voxels.shape[1])
        return zlib.crc32(np.ascontiguousarray(voxels[:, step // 2 :: step]).data, self._labels_checksum)

    def largest_components(self, label: int) -> list[Box]:
        """The bounds of the two connected parts of a class that have the most voxels."""
        from scipy import ndimage  # type: ignore[import-untyped]

        if label not in self._largest:
            components, _ = ndimage.label(self._classes(()) == label)
            boxes, sizes = ndimage.find_objects(components), np.bincount(components.ravel())[1:]
            self._largest[label] = [boxes[index] for index in np.argsort(sizes, kind="stable")[-2:]]
        return self._largest[label]

    def _classes(self, where: tuple[int | slice, ...]) -> np.ndarray:
        labels = _open(self._label)
        return self._class_of[(labels[0] if labels.ndim == 4 else labels)[where].astype(np.int16)]


def _numbering(values: int, classes: Classes | None) -> np.ndarray:
    """Each label value's class. One that `classes` do not name is background."""
    table = np.arange(values, dtype=np.int16)
    if classes is not None:
        table = sum((number * np.isin(table, members) for number, members in enumerate(classes, 1)), 0 * table)
    return table.astype(np.int16)


def _open(path: Path) -> np.ndarray:
    """Mapped anew for each read, since a thousand volumes would use up a process's open files."""
    try:
        array = np.lib.format.open_memmap(path, "r")  # which cannot unpickle
    except Exception as error:  # a damaged header is evaluated as Python, and can raise nearly anything
        raise JComposerError(f"{path} is not a complete .npy array of numbers ({error}). Replace it.") from None
    if array.dtype.kind not in "biuf":
        raise JComposerError(f"{path} holds {array.dtype}. Give real numbers.")
    return np.asarray(array)
