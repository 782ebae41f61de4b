"""CutOut: square holes in the images (DeVries and Taylor 2017, arXiv:1708.04552)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ..core.arguments import NonNegative, NonNegativeInt, checked
from ..core.model.job import Job
from ..core.random import needs_key
from ..core.step.method import Context, Method, SearchSpace, Stage
from ..core.task.batch import Batch, Key, with_entry
from ..utils.errors import require, warn
from .boxes import Size, box_around, box_mask, draw_centers
from .image_batches import check_images, image_key

__all__ = ["CutOut", "cutout", "cutout_batch"]


@checked
def cutout_batch(
    input: jax.Array,
    num_holes: NonNegativeInt = 1,
    length: NonNegative = 0.5,
    uniform_sampling: bool = False,
    *,
    key: jax.Array | None = None,
    centers: Any = None,
) -> jax.Array:
    """NHWC images, or one HWC image, with the same squares set to 0: at `centers` (row, column) or drawn from `key`.

    A `length` below 1 is a fraction of the shorter side, and any other is in pixels.
    """
    check_images(input, may_be_one=True)
    size = input.shape[-3:-1]
    side = _side(length, size)
    if centers is None:
        centers = draw_centers(needs_key(key), num_holes, side, size, uniform_sampling)
    holes = jax.vmap(lambda center: box_mask(box_around(center, side, size), size))(jnp.asarray(centers))
    return jnp.where(holes.any(0)[..., None], 0, input)


cutout = cutout_batch


def _side(length: float, size: Size) -> int:
    return int(length * min(size) if length < 1 else length)


@dataclass(frozen=True)
class CutOut(Method):
    """Sets squares of the images to 0."""

    num_holes: NonNegativeInt = 1
    length: float = 0.5
    uniform_sampling: bool = False
    input_key: Key | None = None

    name = "cutout"
    stage = Stage.AUGMENT + 20
    renamed: ClassVar[dict[str, str]] = {"n_holes": "num_holes"}

    def __post_init__(self) -> None:
        is_length = 0 < self.length < 1 or (self.length >= 1 and self.length % 1 == 0)
        require(is_length, "length", "must be a fraction between 0 and 1, or a whole number of pixels.")

    @classmethod
    def search_space(cls, job: Job) -> SearchSpace | None:
        return {"length": (0.25, 0.5)} if job.timeline.planned_epochs >= 20 else None

    def check(self, job: Job) -> None:
        height, width = size = job.batch[image_key(job, self.input_key)].shape[1:3]
        side, advice = _side(self.length, size), "Try length: 0.5, which is half the shorter side."
        require(side <= max(size), "length", f"is {side} pixels, and the images are {height} by {width}. {advice}")
        if side < 2:
            warn(f"cutout's holes need a side of 2 pixels or more, and length {self.length} gives {side}. {advice}")

    def batch(self, context: Context, batch: Batch) -> Batch:
        key = image_key(context.job, self.input_key)
        images = cutout_batch(batch[key], self.num_holes, self.length, self.uniform_sampling, key=context.key)
        return with_entry(batch, key, images)
