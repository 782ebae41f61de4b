"""Progressive resizing: small images first, full size at the end (fast.ai)."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arguments import Positive, PositiveInt, Range, Share, UpToOne, checked
from ..core.model.job import Job
from ..core.random import needs_key
from ..core.step.method import Context, Method, SearchSpace, Stage
from ..core.task.batch import Batch, Key, with_entry
from ..utils.errors import require, warn
from .image_batches import check_images, check_smaller_images, image_key, is_map, is_per_pixel, per_pixel_target
from .keys import target_key_of

__all__ = ["ProgressiveResizing", "resize_batch", "resize_inputs"]

Mode = Literal["resize", "bilinear", "crop"]


@checked
def resize_batch(
    input: jax.Array,
    target: Any,
    scale_factor: Positive | Fraction,
    mode: Mode = "resize",
    resize_targets: bool = False,
    *,
    key: jax.Array | None = None,
    offset: Any = None,
) -> tuple[jax.Array, Any]:
    """NHWC images, and on request their targets, shrunk by `scale_factor`, which must be a Python number.

    `resize` takes nearest neighbours. `bilinear` averages the images' pixels, and takes the nearest of the targets'.
    `crop` takes one window, at `offset` (top, left) or drawn from `key`.
    """
    require(
        not isinstance(scale_factor, jax.Array),
        "scale_factor",
        "decides the images' shape, so it cannot be traced. Pass a Python float.",
    )
    check_images(input)
    scale = Fraction(scale_factor).limit_denominator(10_000)  # in floats, 176 * (120 / 176) falls short of 120
    if scale >= 1:
        return input, target
    if mode == "crop" and offset is None:
        slack = np.array([side - _shrunk(side, scale) for side in input.shape[1:3]])
        offset = jax.random.randint(needs_key(key), (2,), 0, slack + 1)

    def shrink(x: jax.Array) -> jax.Array:
        if x.ndim < 3:  # such as the share of a blended target
            return x
        is_list = x.ndim == 3 and x.shape[-1] <= 4 and not is_map(x, input)
        require(not is_list, "resize_targets", f"is for masks, and targets of shape {x.shape} are boxes or points.")
        for axis in (1, 2):
            size = _shrunk(x.shape[axis], scale)
            if mode == "crop":
                start = offset[axis - 1] * x.shape[axis] // input.shape[axis]
                x = jax.lax.dynamic_slice_in_dim(x, start, size, axis)
            elif mode == "bilinear":
                x = jnp.take(x, (2 * np.arange(size) + 1) * x.shape[axis] // (2 * size), axis, mode="clip")
            else:
                x = jnp.take(x, np.arange(size) * scale.denominator // scale.numerator, axis, mode="clip")
        return x

    images = _averaged(input, scale) if mode == "bilinear" else shrink(input)
    return images, jax.tree.map(shrink, target) if resize_targets else target


resize_inputs = resize_batch


def _averaged(images: jax.Array, scale: Fraction) -> jax.Array:
    rows, height, width, *rest = images.shape
    small = jax.image.resize(images, (rows, _shrunk(height, scale), _shrunk(width, scale), *rest), "bilinear")
    return (small.round() if jnp.issubdtype(images.dtype, jnp.integer) else small).astype(images.dtype)


def _shrunk(side: int, scale: Fraction) -> int:
    return max(1, int(side * scale))


@dataclass(frozen=True)
class ProgressiveResizing(Method):
    """Trains on small images first, and grows them to full size."""

    mode: Mode = "resize"
    initial_scale: UpToOne = 0.5
    finetune_fraction: Share = 0.2
    delay_fraction: Share = 0.5
    size_increment: PositiveInt = 4
    resize_targets: bool = False
    input_key: Key | None = None
    target_key: Key | None = None
    buckets: Annotated[int, Range(2, advice="Or give null, for every size.")] | None = 4

    stage = Stage.RESIZE

    def __post_init__(self) -> None:
        fits = self.delay_fraction + self.finetune_fraction <= 1
        require(fits, "delay_fraction", "and finetune_fraction must add up to at most 1.")

    @classmethod
    def search_space(cls, job: Job) -> SearchSpace | None:
        if job.batch[image_key(job, None)].shape[2] < 32:
            return None
        stages = {"delay_fraction": (0.25, 0.5), "finetune_fraction": (0.1, 0.25), "buckets": (3, 2)}
        return {"mode": ("bilinear",), "initial_scale": (0.5, 0.75), **stages}

    def scale(self, progress: float, width: int) -> Fraction:
        """The scale for images of this width, once `progress` of the run is done."""
        ramp = 1 - self.finetune_fraction - self.delay_fraction
        grown = (progress - self.delay_fraction) / ramp if ramp > 1e-9 else float(progress >= self.delay_fraction)
        grown = min(max(grown, 0.0), 1.0)
        if self.buckets:
            grown = round(grown * (self.buckets - 1)) / (self.buckets - 1)
        if grown == 1:
            return Fraction(1)
        wanted = width * (self.initial_scale + (1 - self.initial_scale) * grown)
        snapped = max(1, round(wanted / self.size_increment)) * self.size_increment
        return Fraction(min(snapped, width), width)

    def check(self, job: Job) -> None:
        input_key = image_key(job, self.input_key)
        if (key := per_pixel_target(job, input_key, self.target_key)) is not None:
            # A model may answer at its masks' own size whatever it is given, but it cannot undo a crop.
            must_follow = self.mode == "crop" or is_per_pixel(job.batch[key], job.batch[input_key])
            require(self.resize_targets or not must_follow, "resize_targets", "must be true for per-pixel targets.")
        smallest = jax.eval_shape(
            lambda batch: self._resized(job, batch, self.phase(0, job), jax.random.key(0)), job.batch
        )
        check_smaller_images(job, smallest, input_key)
        if self.phase(0, job) == 1:
            warn("progressive_resizing starts at full size. Try initial_scale: 0.5, and a smaller size_increment.")

    def phase(self, step: int, job: Job) -> Fraction:
        return self.scale(job.timeline.progress(step), job.batch[image_key(job, self.input_key)].shape[2])

    def batch(self, context: Context, batch: Batch) -> Batch:
        batch = self._resized(context.job, batch, context.phase, context.key)
        _, height, width, _ = batch[image_key(context.job, self.input_key)].shape
        context.log("progressive_resizing/height", height)
        context.log("progressive_resizing/width", width)
        return batch

    def _resized(self, job: Job, batch: Batch, scale: Fraction, key: jax.Array) -> Batch:
        input_key = image_key(job, self.input_key)
        if not self.resize_targets:
            return with_entry(batch, input_key, resize_batch(batch[input_key], None, scale, self.mode, key=key)[0])
        target_key = target_key_of(job, self.target_key)
        images, targets = resize_batch(batch[input_key], batch[target_key], scale, self.mode, True, key=key)
        return with_entry(with_entry(batch, input_key, images), target_key, targets)
