"""ColOut: smaller images, by dropping random rows and columns (MosaicML)."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from ..core.arguments import BelowOne, checked
from ..core.model.job import Job
from ..core.random import needs_key
from ..core.step.method import Context, Method, Stage
from ..core.task.batch import Batch, Key, with_entry
from ..utils.errors import ConfigError, require
from .image_batches import check_images, check_smaller_images, image_key, is_map, is_per_pixel, per_pixel_target

__all__ = ["ColOut", "colout", "colout_batch"]

ResizeTarget = bool | Literal["auto"]

_NOT_PER_PIXEL = "needs a target with the height and width of the images."


@checked
def colout_batch(
    sample: Any,
    p_row: BelowOne = 0.15,
    p_col: BelowOne = 0.15,
    resize_target: ResizeTarget = "auto",
    *,
    key: jax.Array | None = None,
    per_batch: bool = True,
    kept: tuple[Any, Any] | None = None,
) -> Any:
    """NHWC images, one HWC image, or a pair of images and targets, without some rows and columns.

    The rows and columns to keep are `kept`, or drawn from `key`: once, or without `per_batch` for each image.
    `auto` cuts the targets alike if they have a value for each pixel.
    """
    is_pair = isinstance(sample, tuple | list)
    images, targets = sample if is_pair else (sample, None)
    check_images(images, may_be_one=True)
    if images.ndim == 3:
        batched = jax.tree.map(lambda x: jnp.asarray(x)[None], sample)
        return jax.tree.map(lambda x: x[0], colout_batch(batched, p_row, p_col, resize_target, key=key, kept=kept))

    def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        row_key, column_key = jax.random.split(key)
        return _draw_kept(row_key, images.shape[1], p_row), _draw_kept(column_key, images.shape[2], p_col)

    shared = per_batch or kept is not None
    if kept is None:
        kept = draw(needs_key(key)) if shared else jax.vmap(draw)(jax.random.split(needs_key(key), len(images)))
    cut = jax.vmap(lambda x, kept: x[kept[0]][:, kept[1]], in_axes=(0, None if shared else 0))
    if not is_pair:
        return cut(images, kept)
    per_pixel = is_per_pixel(targets, images)
    require(per_pixel or resize_target is not True, "resize_target", _NOT_PER_PIXEL)
    if resize_target and not per_pixel and is_map(targets, images):
        raise ConfigError(
            f"cannot drop the same rows and columns from images of shape {images.shape} and masks of shape "
            f"{sample[1].shape}. Give both one size, or set resize_target: false if these are not masks."
        )
    return cut(images, kept), cut(targets, kept) if resize_target and per_pixel else targets


colout = colout_batch


def _draw_kept(key: jax.Array, size: int, p: float) -> jax.Array:
    count = int(round((1 - p) * size, 6))  # in floats, (1 - 0.8) * 10 falls short of 2
    return jnp.sort(jax.random.permutation(key, size)[: max(1, count)])


@dataclass(frozen=True)
class ColOut(Method):
    """Drops random rows and columns of the images."""

    p_row: BelowOne = 0.15
    p_col: BelowOne = 0.15
    per_batch: bool = True
    resize_target: ResizeTarget = "auto"
    input_key: Key | None = None
    target_key: Key | None = None

    name = "colout"
    stage = Stage.AUGMENT + 40
    renamed: ClassVar[dict[str, str]] = {"batch": "per_batch"}  # a field called batch would hide the hook

    def __post_init__(self) -> None:
        require(self.resize_target in (True, False, "auto"), "resize_target", "must be true, false or auto.")

    def check(self, job: Job) -> None:
        input_key = image_key(job, self.input_key)
        if self.resize_target is True:
            require(per_pixel_target(job, input_key, self.target_key) is not None, "resize_target", _NOT_PER_PIXEL)
        smaller = jax.eval_shape(lambda batch: self._cut(job, batch, jax.random.key(0)), job.batch)
        check_smaller_images(job, smaller, input_key)

    def batch(self, context: Context, batch: Batch) -> Batch:
        return self._cut(context.job, batch, context.key)

    def _cut(self, job: Job, batch: Batch, key: jax.Array) -> Batch:
        input_key = image_key(job, self.input_key)
        target_key = per_pixel_target(job, input_key, self.target_key) if self.resize_target else None
        pair = batch[input_key], None if target_key is None else batch[target_key]
        images, targets = colout_batch(pair, self.p_row, self.p_col, key=key, per_batch=self.per_batch)
        batch = with_entry(batch, input_key, images)
        return batch if target_key is None else with_entry(batch, target_key, targets)
