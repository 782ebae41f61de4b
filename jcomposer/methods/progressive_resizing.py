"""Progressive resizing: small images first, full size at the end (fast.ai)."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ..core.batch import Batch, Key, find_input, find_target, with_entry
from ..core.errors import ConfigError, require
from ..core.job import Job
from ..core.method import Context, Method, Stage
from .mixing import needs_key

__all__ = ["ProgressiveResizing", "resize_batch"]

Mode = Literal["resize", "crop"]


def resize_batch(
    input: jax.Array,
    target: Any,
    scale_factor: float | Fraction,
    mode: Mode = "resize",
    resize_targets: bool = False,
    *,
    key: jax.Array | None = None,
    offset: Any = None,
) -> tuple[jax.Array, Any]:
    """NHWC images, and on request their targets, shrunk by `scale_factor`, which must be a Python number.

    `resize` takes nearest neighbours. `crop` takes one window, at `offset` (top, left) or drawn from `key`.
    """
    scale = Fraction(scale_factor).limit_denominator(10_000)  # in floats, 176 * (120 / 176) falls short of 120
    if scale >= 1:
        return input, target
    if mode == "crop" and offset is None:
        slack = np.array([side - _shrunk(side, scale) for side in input.shape[1:3]])
        offset = jax.random.randint(needs_key(key), (2,), 0, slack + 1)

    def shrink(x: jax.Array) -> jax.Array:
        if x.ndim < 3:  # such as the share of a blended target
            return x
        for axis in (1, 2):
            size = _shrunk(x.shape[axis], scale)
            if mode == "crop":
                start = offset[axis - 1] * x.shape[axis] // input.shape[axis]
                x = jax.lax.dynamic_slice_in_dim(x, start, size, axis)
            else:
                x = jnp.take(x, np.arange(size) * scale.denominator // scale.numerator, axis, mode="clip")
        return x

    return shrink(input), jax.tree.map(shrink, target) if resize_targets else target


def _shrunk(side: int, scale: Fraction) -> int:
    return max(1, int(side * scale))


@dataclass(frozen=True)
class ProgressiveResizing(Method):
    """Trains on small images first, and grows them to full size."""

    mode: Mode = "resize"
    initial_scale: float = 0.5
    finetune_fraction: float = 0.2
    delay_fraction: float = 0.5
    size_increment: int = 4
    resize_targets: bool = False
    input_key: Key | None = None
    target_key: Key | None = None
    buckets: int | None = 4

    stage = Stage.RESIZE

    def __post_init__(self) -> None:
        require(self.mode in ("resize", "crop"), "mode", "must be resize or crop.")
        require(0 < self.initial_scale <= 1, "initial_scale", "must be above 0 and at most 1.")
        require(0 <= self.finetune_fraction <= 1, "finetune_fraction", "must lie between 0 and 1.")
        fits = self.delay_fraction >= 0 and self.delay_fraction + self.finetune_fraction <= 1
        require(fits, "delay_fraction", "must be 0 or more, and with finetune_fraction add up to at most 1.")
        require(self.size_increment >= 1, "size_increment", "must be 1 or more.")
        require(self.buckets is None or self.buckets >= 2, "buckets", "must be 2 or more, or null for every size.")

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
        images = job.batch[self._input_key(job)]
        if images.ndim != 4:
            raise ConfigError(f"needs NHWC images, but the input has shape {images.shape}.")

    def phase(self, step: int, job: Job) -> Fraction:
        return self.scale(job.timeline.progress(step), job.batch[self._input_key(job)].shape[2])

    def batch(self, context: Context, batch: Batch) -> Batch:
        job, input_key = context.job, self._input_key(context.job)
        targets = None
        if self.resize_targets:
            target_key = find_target(batch, job.task.target_key if self.target_key is None else self.target_key)
            targets = batch[target_key]
        images, targets = resize_batch(
            batch[input_key], targets, context.phase, self.mode, self.resize_targets, key=context.key
        )
        context.log("progressive_resizing/height", images.shape[1])
        context.log("progressive_resizing/width", images.shape[2])
        batch = with_entry(batch, input_key, images)
        return with_entry(batch, target_key, targets) if self.resize_targets else batch

    def _input_key(self, job: Job) -> Key:
        return find_input(job.batch, job.task.input_key if self.input_key is None else self.input_key)
