"""What RandAugment and AugMix share: random chains of operations, and the way to 8 bits and back."""

from collections.abc import Callable
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arguments import Range
from ..core.model.job import Job
from ..core.task.batch import Key
from ..utils.errors import ConfigError, require
from .image_batches import check_images, image_key, is_per_pixel, per_pixel_target
from .image_operations import OPERATIONS, SAFE_OPERATIONS, amounts, operate, pick

__all__ = [
    "AugmentationSet",
    "PerChannel",
    "Severity",
    "check_augmentable",
    "in_bytes",
    "normalization",
    "random_chain",
]

AugmentationSet = Literal["all", "safe", "original"]
Severity = Annotated[float, Range(0, 10)]
PerChannel = float | tuple[float, ...] | None


def random_chain(
    images: jax.Array, key: jax.Array, severity: float, depth: int | tuple[int, int], augmentation_set: AugmentationSet
) -> jax.Array:
    """NHWC uint8 images after `depth` operations each, or after a number drawn from a range (fewest, most)."""
    fewest, most = depth if isinstance(depth, tuple) else (depth, depth)
    choices = len(SAFE_OPERATIONS if augmentation_set == "safe" else OPERATIONS)
    choice, strength, coin, length = jax.random.uniform(key, (4, most, len(images)))
    operations = (choice * choices).astype(int)
    arguments = amounts(strength, coin > 0.5, severity, images.shape[1:3], augmentation_set == "original")
    is_used = jnp.arange(most)[:, None] < fewest + (length[:1] * (most - fewest + 1)).astype(int)

    def link(image: jax.Array, operation: jax.Array, amount: jax.Array, is_used: jax.Array) -> jax.Array:
        return jnp.where(is_used, operate(image, operation, amount), image)

    links = operations, pick(operations, arguments), is_used
    return jax.lax.scan(lambda images, drawn: (jax.vmap(link)(images, *drawn), None), images, links)[0]


def in_bytes(
    augment: Callable[[jax.Array], jax.Array], images: jax.Array, mean: PerChannel, std: PerChannel
) -> jax.Array:
    """Runs `augment`, which works on NHWC uint8, on images of either rank that may be `(0 to 1 - mean) / std`."""
    images = jnp.asarray(images)
    check_images(images, may_be_one=True)
    if images.ndim == 3:
        return in_bytes(augment, images[None], mean, std)[0]
    _check_values(images, mean, std)
    if images.dtype == jnp.uint8:
        return augment(images)
    shift, scale = (
        np.asarray(0 if mean is None else mean, np.float32),
        np.asarray(1 if std is None else std, np.float32),
    )
    values = images.astype(jnp.float32) * scale + shift
    # An image that reaches past 0 to 1 widens its own range, so that nothing is clipped.
    black = values.min((1, 2, 3), keepdims=True, initial=0)
    level = (values.max((1, 2, 3), keepdims=True, initial=1) - black) / 255
    values = augment(jnp.round((values - black) / level).astype(jnp.uint8)) * level + black
    return ((values - shift) / scale).astype(images.dtype)


def normalization(job: Job, mean: PerChannel, std: PerChannel) -> tuple[PerChannel, PerChannel]:
    """A method's own mean and standard deviation, or else the data set's."""
    return job.normalization if job.normalization and mean is None and std is None else (mean, std)


def check_augmentable(job: Job, input_key: Key | None, mean: PerChannel, std: PerChannel) -> None:
    key = image_key(job, input_key)
    _check_values(job.batch[key], mean, std)
    has_mask = any(x.ndim == 3 and is_per_pixel(x, job.batch[key]) for x in jax.tree.leaves(job.batch))
    if has_mask or per_pixel_target(job, key) is not None:
        raise ConfigError("rotates, shears and shifts images, so per-pixel targets would no longer line up with them.")


def _check_values(images: jax.Array, mean: PerChannel, std: PerChannel) -> None:
    is_float, channels = jnp.issubdtype(images.dtype, jnp.floating), images.shape[-1]
    if not (is_float or images.dtype == jnp.uint8):
        raise ConfigError(f"needs images of floats or uint8, not of {images.dtype}.")
    require(std is None or np.all(np.asarray(std) > 0), "std", "must be above 0.")
    for name, values in (("mean", mean), ("std", std)):
        if values is not None:
            require(is_float, name, "is for normalised floats, and these images are uint8. Leave it out.")
            require(np.size(values) in (1, channels), name, f"needs one value, or one for each of {channels} channels.")
