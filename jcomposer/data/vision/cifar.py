"""Reads CIFAR-10 in its binary and pickle layouts."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...utils import pickles
from ...utils.errors import JComposerError
from ..io.download import download_files
from ..io.files import REPLACE_IT, File
from ..io.search import Search

__all__ = ["read_cifar10"]

_IMAGE_BYTES = 3 * 32 * 32
_URL = "https://www.cs.toronto.edu/~kriz/"
_MD5S = {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"}
_TRAIN, _TEST = [f"data_batch_{i}" for i in range(1, 6)], ["test_batch"]
_NAMED = re.compile(r"cifar(?![-_ ]?100)", re.IGNORECASE)


def read_cifar10(datadir: Path, train: bool, download: bool = False) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Images (N, 32, 32, 3) and labels from the batches folder, an archive, or a folder holding either.

    Where there is a choice, unpacked files win over an archive, and then binary over pickle.
    """
    names, others = (_TRAIN, _TEST) if train else (_TEST, _TRAIN)
    binary = [f"{name}.bin" for name in names], [f"{name}.bin" for name in others]
    search = Search([binary, (names, others)], _NAMED)
    if (files := search.read(datadir)) is None and download:
        download_files(_URL, _MD5S, datadir)
        files = search.read(datadir)
    if files is None:
        raise JComposerError(
            f"Found no CIFAR-10 batches, such as {names[0]}.bin, in {datadir}. "
            "Point datadir at the folder or archive that holds them, or set download to true."
        )
    planes, labels = zip(*map(_parse_batch, files), strict=True)
    images = np.empty((sum(map(len, labels)), 32, 32, 3), np.uint8)

    def interleave(batch: np.ndarray, end: int) -> None:
        for channel in range(3):  # three times as fast as one transposing copy
            images[end - len(batch) : end, :, :, channel] = batch[:, channel]

    with ThreadPoolExecutor() as threads:
        list(threads.map(interleave, planes, np.cumsum(list(map(len, labels)))))
    return images, np.concatenate(labels)


def _parse_batch(file: File) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    pixels, labels = _parse_binary(file) if "bin" in file.path.name.lower() else _parse_pickle(file)
    if len(wrong := np.flatnonzero((labels < 0) | (labels > 9))):
        problem = f"has the label {labels[wrong[0]]} in row {wrong[0]}, outside 0 to 9"
        raise JComposerError(f"{file.path} {problem}. {REPLACE_IT}")
    return pixels.reshape(-1, 3, 32, 32), labels.astype(np.int32)


def _parse_binary(file: File) -> tuple[np.ndarray, np.ndarray]:
    size, record_size = len(file.content), 1 + _IMAGE_BYTES
    if not size or size % record_size:
        raise JComposerError(
            f"{file.path} is cut short or not a CIFAR-10 batch: it has {size:,} bytes, "
            f"and a record takes {record_size:,}. {REPLACE_IT}"
        )
    records = np.frombuffer(file.content, np.uint8).reshape(-1, record_size)
    return records[:, 1:], records[:, 0]


def _as_array(value: Any) -> np.ndarray:
    """A short pickle can hold one list many times within another, to any depth."""
    is_nested = isinstance(value, list | tuple) and any(isinstance(item, list | tuple) for item in value)
    return np.asarray(None if is_nested else value)


def _parse_pickle(file: File) -> tuple[np.ndarray, np.ndarray]:
    not_a_batch = JComposerError(
        f"{file.path} is not a CIFAR-10 batch, which is a dict of 'data' (uint8, N x {_IMAGE_BYTES}) "
        f"and 'labels' (N integers). {REPLACE_IT}"
    )
    try:
        batch = pickles.resolve(pickles.parse(io.BytesIO(file.content)))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise JComposerError(f"{file.path} is damaged, cut short or not a pickle. {REPLACE_IT}") from error
    try:
        pixels, labels = (_as_array(batch.get(key, batch.get(key.encode()))) for key in ("data", "labels"))
    except (AttributeError, TypeError, ValueError) as error:
        raise not_a_batch from error
    are_images = pixels.dtype == np.uint8 and pixels.shape[1:] == (_IMAGE_BYTES,) and pixels.size
    if not (are_images and labels.dtype.kind in "iu" and labels.ndim == 1):
        raise not_a_batch
    if len(pixels) != len(labels):
        raise JComposerError(f"{file.path} has {len(pixels):,} images but {len(labels):,} labels. {REPLACE_IT}")
    return pixels, labels
