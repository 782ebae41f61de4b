"""Image files as 8-bit pictures, whatever their format, mode or name."""

import contextlib
import functools
import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import Image

from ...utils.errors import JComposerError, printable
from ..io.limits import MOST_ELONGATION, MOST_PIXELS

__all__ = ["IMAGE_SUFFIXES", "DamagedImageError", "Picture", "is_image"]

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif"),
)

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")  # not EPS, which is a program
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError)
_PALE = 240
_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class DamagedImageError(JComposerError):
    """A file was read, but holds no picture that can be decoded."""


class Picture:
    """A file whose header has been read, so that a crop can be chosen before its pixels are decoded.

    Args:
        name: What errors call the file.
        upright: Whether to turn it as its EXIF orientation says.
    """

    def __init__(self, content: bytes, name: str, upright: bool = False) -> None:
        self.name, self._is_empty = name, not content
        with self._decoding():
            self._image = Image.open(io.BytesIO(content), formats=_formats())
            _check_size(*self._image.size)
        self._orientation = _orientation(self._image) if upright else 1
        self.size = self._turned(*self._image.size)

    def decode(self, at_least: tuple[int, int] | None = None) -> Image.Image:
        """In the mode RGB or L. A JPEG may come out 2, 4 or 8 times smaller, while it keeps `at_least` that size."""
        with self._decoding():
            if at_least:
                self._image.draft(None, self._turned(*at_least))
            self._image.load()
            image = _eight_bits(self._image)
        return image.transpose(_UPRIGHT[self._orientation]) if self._orientation in _UPRIGHT else image

    def _turned(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self._orientation in (5, 6, 7, 8) else (width, height)

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            is_unknown = isinstance(error, Image.UnidentifiedImageError)
            problem = "is cut short or not an image" if is_unknown else f"cannot be decoded ({str(error).rstrip('.')})"
            raise DamagedImageError(
                f"{printable(self.name)} {'is empty' if self._is_empty else problem}. "
                "Replace or remove it, or set skip_damaged: true."
            ) from error


def is_image(file: BinaryIO) -> bool:
    """Whether it starts as an image does."""
    try:
        return bool(Image.open(file, formats=_formats()))
    except _DAMAGE as error:
        return isinstance(error, Image.DecompressionBombError)


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise ValueError(f"{width} x {height} is more than {MOST_PIXELS:,} pixels")
    if max(width, height) > MOST_ELONGATION * min(width, height):
        raise ValueError(f"of {width} x {height} pixels, one side is over {MOST_ELONGATION:,} times the other")


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF" or "exif" not in image.info:  # Pillow turns a TIFF by itself
        return 1
    with contextlib.suppress(*_DAMAGE):  # a broken tag does not spoil the pixels
        return image.getexif().get(_ORIENTATION, 1)
    return 1


def _eight_bits(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # `convert` would clip these at 255
        values = np.asarray(image)
        is_bytes = 0 < values.max() < 2**8  # as 16 bits, these would all be black
        if image.mode == "F" or is_bytes or values.min() < 0 or values.max() >= 2**16:
            raise ValueError("its pixels have no known range; save it with 8 bits, or with white at 65,535")
        return Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return _on_a_ground(image.convert("RGBA"))
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def _on_a_ground(image: Image.Image) -> Image.Image:
    """On white, or on black if that would show nothing. An icon's or a signature's shape may lie in alpha alone."""
    alpha = image.getchannel("A")
    if alpha.getextrema() in ((0, 0), (255, 255)):  # some programs leave zeros in a channel that they do not use
        return image.convert("RGB")
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=alpha)
    if np.min(flat.getextrema()) >= _PALE:
        flat = Image.new("RGB", image.size, "black")
        flat.paste(image, mask=alpha)
    return flat
