"""What the methods that change images ask of a job and its batches."""

from typing import Any

import jax
import jax.numpy as jnp

from ..core.model.job import Job
from ..core.model.variables import Variables
from ..core.task.batch import Batch, Key, find_target
from ..utils.errors import ConfigError, JComposerError
from .keys import input_key_of

__all__ = [
    "check_images",
    "check_smaller_images",
    "image_key",
    "is_map",
    "is_per_pixel",
    "loss_shapes",
    "per_pixel_target",
]


def image_key(job: Job, input_key: Key | None) -> Key:
    """A method's own key, or else the task's. It must lead to NHWC images."""
    key = input_key_of(job, input_key)
    shape = getattr(job.batch[key], "shape", None)
    if shape is None or len(shape) != 4:
        found = "is not one array" if shape is None else f"has shape {shape}"
        raise ConfigError(f"needs NHWC images, but the input {found}. Grey images need a last axis of size 1.")
    check_images(job.batch[key])
    return key


def check_images(images: Any, *, may_be_one: bool = False) -> None:
    """Refuses shapes whose second and third axes, or a lone image's first two, are no height and width."""
    shape = images.shape
    if len(shape) < 3 or (len(shape) == 3 and not may_be_one and shape[-1] <= 4):
        wanted = "NHWC images or one HWC image" if may_be_one else "NHWC images"
        raise ConfigError(f"needs {wanted}, and these have the shape {shape}.")
    if len(shape) in (4, 4 - may_be_one) and shape[-3] in (1, 3) and min(shape[-2:]) > 4:
        raise ConfigError(
            f"needs images with their channels last, and those of shape {shape} have their channels first. Turn "
            "them with jnp.moveaxis(images, -3, -1), or give the data as Examples(data, channels_first=True)."
        )


def is_per_pixel(target: Any, images: Any) -> bool:
    """Whether `target` has a value for each pixel of NHWC `images`, as in segmentation."""
    return getattr(target, "shape", ())[1:3] == images.shape[1:3]


def is_map(target: Any, images: Any) -> bool:
    """Whether `target` is laid out like NHWC `images`, at their size or another. Boxes and key points are not."""
    if getattr(target, "ndim", 0) != 3:
        return getattr(target, "ndim", 0) > 3
    (height, width), (rows, columns) = images.shape[1:3], target.shape[1:3]
    is_in_proportion = abs(rows * width - columns * height) < max(height, width)
    return bool(is_in_proportion or (min(rows, columns) > 4 and not jnp.issubdtype(target.dtype, jnp.floating)))


def per_pixel_target(job: Job, input_key: Key, target_key: Key | None = None) -> Key | None:
    """The target's key, if the batch has a target and that is a map of the image, such as a mask."""
    named = job.task.target_key if target_key is None else target_key
    try:
        key = find_target(job.batch, named)
    except JComposerError:
        if named is None:  # a loss of one's own may do without targets
            return None
        raise
    return key if key != input_key and is_map(job.batch[key], job.batch[input_key]) else None


def loss_shapes(job: Job, batch: Batch) -> Any:
    def losses(variables: Variables, batch: Batch) -> Any:
        return job.task.losses(job.skeleton.merge(variables, jax.random.key(0)), batch, jax.random.key(0))

    return jax.eval_shape(losses, job.variables, batch)


def check_smaller_images(job: Job, smaller: Batch, input_key: Key) -> None:
    """Refuses a model or a loss that is tied to the size of the images."""
    try:
        loss_shapes(job, smaller)
    except (TypeError, ValueError, JComposerError) as error:
        loss_shapes(job, job.batch)  # a fault at full size is not the method's
        raise ConfigError(
            f"shrinks the input to {smaller[input_key].shape}, which the model or its loss does not take: {error}"
        ) from error
