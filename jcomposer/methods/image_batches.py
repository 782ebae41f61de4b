"""What the methods that change images ask of a job and its batches."""

from typing import Any

import jax

from ..core.batch import Batch, Key, find_input, find_target
from ..core.errors import ConfigError, JComposerError, warn
from ..core.job import Job
from ..core.variables import Variables

__all__ = [
    "check_smaller_images",
    "image_key",
    "is_per_pixel",
    "loss_shapes",
    "per_pixel_target",
    "warn_of_channels_first",
]


def image_key(job: Job, input_key: Key | None) -> Key:
    """A method's own key, or else the task's. It must lead to NHWC images."""
    key = find_input(job.batch, job.task.input_key if input_key is None else input_key)
    shape = getattr(job.batch[key], "shape", None)
    if shape is None or len(shape) != 4:
        found = "is not one array" if shape is None else f"has shape {shape}"
        raise ConfigError(f"needs NHWC images, but the input {found}. Grey images need a last axis of size 1.")
    return key


def warn_of_channels_first(images: jax.Array) -> None:
    if images.ndim in (3, 4) and images.shape[-3] in (1, 3) and min(images.shape[-2:]) > 4:
        warn(f"Images of shape {images.shape} seem to have their channels first. Use jnp.moveaxis(images, -3, -1).")


def is_per_pixel(target: Any, images: Any) -> bool:
    """Whether `target` has a value for each pixel of NHWC `images`, as in segmentation."""
    return getattr(target, "shape", ())[1:3] == images.shape[1:3]


def per_pixel_target(job: Job, input_key: Key, target_key: Key | None = None) -> Key | None:
    """The target's key, if the batch has a target and that has a value for each pixel."""
    named = job.task.target_key if target_key is None else target_key
    try:
        key = find_target(job.batch, named)
    except JComposerError:
        if named is None:  # a loss of one's own may do without targets
            return None
        raise
    return key if key != input_key and is_per_pixel(job.batch[key], job.batch[input_key]) else None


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
