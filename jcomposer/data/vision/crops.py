"""The square of a picture that a model sees: a random one in training, and the centre in evaluation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from PIL import Image

from ...utils.errors import JComposerError, printable
from ..io.limits import MOST_PIXELS
from .decoding import Picture

__all__ = ["MOST_SIDE", "Cropping", "random_box"]

MOST_SIDE = 8192  # of a crop

_AREAS = (0.08, 1.0)
_WIDEST = 4 / 3
_ATTEMPTS = 10


@dataclass(frozen=True)
class Cropping:
    """Makes squares of `size` pixels.

    Attributes:
        shorter_side: What a picture is resized to before it is cropped.
        reduced: Whether a JPEG may be decoded at a smaller size that still has enough pixels.
        rounding: Of a centre that falls between two pixels. torchvision rounds it, and transformers takes the floor.
        share: Of the shorter side, what the centre crop keeps, unless `shorter_side` is given.
        squashes: Whether both sides are resized alike before the centre is cropped.
    """

    size: int
    shorter_side: int | None = None
    interpolation: Image.Resampling = Image.Resampling.BILINEAR
    reduced: bool = False
    rounding: Callable[[float], int] = round
    share: float | None = None
    squashes: bool = False

    def centre(self, picture: Picture) -> Image.Image:
        side = self.shorter_side or (math.floor(self.size / self.share) if self.share else round(self.size * 256 / 224))
        image = self._resized(picture, side, squashed=self.squashes)
        left, top = (self.rounding((side - self.size) / 2) for side in image.size)
        return image.crop((left, top, left + self.size, top + self.size))

    def random(self, picture: Picture, rng: Random) -> Image.Image:
        """A random resized crop, mirrored half of the time."""
        if self.shorter_side:
            image = self._resized(picture, self.shorter_side)
            whole, (left, top, width, height) = image.size, random_box(*image.size, rng)
        else:
            whole, (left, top, width, height) = picture.size, random_box(*picture.size, rng)
            needed = math.ceil(whole[0] * self.size / width), math.ceil(whole[1] * self.size / height)
            image = picture.decode(needed if self.reduced else None)
        x0, x1 = (x * image.width / whole[0] for x in (left, left + width))
        y0, y1 = (y * image.height / whole[1] for y in (top, top + height))
        image = image.resize((self.size, self.size), self.interpolation, (x0, y0, x1, y1))
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else image

    def _resized(self, picture: Picture, shorter_side: int, *, squashed: bool = False) -> Image.Image:
        width, height = (shorter_side if squashed else x * shorter_side // min(picture.size) for x in picture.size)
        if width * height > MOST_PIXELS:
            problem = f"{picture.name} would be resized to {width} x {height}, which is over {MOST_PIXELS:,} pixels."
            raise JComposerError(printable(f"{problem} Lower crop_size or resize_size, or remove the picture."))
        return picture.decode((width, height) if self.reduced else None).resize((width, height), self.interpolation)


def random_box(width: int, height: int, rng: Random) -> tuple[int, int, int, int]:
    """The left, top, width and height of 8% to all of the area, with an aspect between 3/4 and 4/3."""
    # Only `random` and `uniform` are used, whose draws Python keeps the same in every release.
    for _ in range(_ATTEMPTS):
        area, aspect = width * height * rng.uniform(*_AREAS), _WIDEST ** rng.uniform(-1, 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return int(rng.random() * (width - w + 1)), int(rng.random() * (height - h + 1)), w, h
    w, h = min(width, round(height * _WIDEST)), min(height, round(width * _WIDEST))
    return (width - w) // 2, (height - h) // 2, w, h
