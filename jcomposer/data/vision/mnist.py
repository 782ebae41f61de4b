"""Reads MNIST, and data sets in its format such as Fashion-MNIST."""

import math
import re
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...utils.errors import JComposerError
from ..io.download import download_files
from ..io.files import REPLACE_IT, File
from ..io.search import Search

__all__ = ["read_mnist"]

_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
_MD5S = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
_TRAIN = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte")
_TEST = ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
# Look-alikes such as FashionMNIST/ use the same file names, so they are read only when pointed at.
_NAMED = re.compile(r"mnist(?!.*fashion)", re.IGNORECASE)


def read_mnist(datadir: Path, train: bool, download: bool = False) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Images (N, 28, 28, 1) and labels from the IDX files in a folder or a tar or zip archive."""
    names, others = (_TRAIN, _TEST) if train else (_TEST, _TRAIN)
    search = Search([(names, others)], _NAMED)
    if (files := search.read(datadir)) is None and download:
        download_files(_URL, _MD5S, datadir / "MNIST" / "raw")
        files = search.read(datadir)
    if files is None:
        raise JComposerError(
            f"Found no {names[0]} in {datadir}. "
            "Point datadir at the folder or archive that holds it, or set download to true."
        )
    image_file, label_file = files
    images, labels = _parse_idx(image_file, (28, 28)), _parse_idx(label_file, ())
    if len(images) != len(labels):
        raise JComposerError(
            f"{image_file.path} has {len(images):,} images, but {label_file.path} has {len(labels):,} "
            "labels. Take both files from the same data set."
        )
    if labels.max() > 9:
        row = int(np.argmax(labels > 9))
        raise JComposerError(
            f"{label_file.path} has the label {labels[row]} in row {row}, outside 0 to 9. {REPLACE_IT}"
        )
    return images[..., None].copy(), labels.astype(np.int32)


def _parse_idx(file: File, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    rank = 1 + len(item_shape)
    header = struct.Struct(f">4x{rank}I")
    if len(file.content) < header.size or not file.content.startswith(bytes([0, 0, 8, rank])):
        kind = "images" if item_shape else "labels"
        raise JComposerError(f"{file.path} is not an IDX file of {kind}. {REPLACE_IT}")
    shape = header.unpack_from(file.content)
    if shape[1:] != item_shape:
        raise JComposerError(f"{file.path} holds {shape[1]} x {shape[2]} images. Use ones of 28 x 28.")
    values = np.frombuffer(file.content, np.uint8, offset=header.size)
    if len(values) != math.prod(shape):
        raise JComposerError(
            f"{file.path} declares {math.prod(shape):,} bytes of data but holds {len(values):,}. {REPLACE_IT}"
        )
    if not len(values):
        raise JComposerError(f"{file.path} holds no examples. {REPLACE_IT}")
    return values.reshape(shape)
