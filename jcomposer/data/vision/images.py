"""Images travel as uint8, and are augmented and normalised on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from ...core.task.batch import Batch
from ...utils.errors import require

__all__ = ["ImagePipeline", "check_normalization", "random_flip", "random_shift"]


@dataclass(frozen=True)
class ImagePipeline:
    """Turns `batch["image"]` into `(image / white - mean) / std`. Given a key, it augments first."""

    white: int = 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    shift: int = 0
    flip: bool = False

    def __call__(self, batch: Batch, key: jax.Array | None) -> Batch:
        images = batch["image"]
        if key is not None:
            shift_key, flip_key = jax.random.split(key)
            images = random_shift(images, self.shift, shift_key) if self.shift else images
            images = random_flip(images, flip_key) if self.flip else images
        return {**batch, "image": self.normalize(images)}

    @property
    def normalization(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.mean, self.std

    def normalize(self, images: jax.Array) -> jax.Array:
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        return (images.astype(jnp.float32) / self.white - mean) / std


def check_normalization(mean: Sequence[float], std: Sequence[float]) -> None:
    scale = "must be three numbers for red, green and blue, on a scale where white is 1."
    require(len(mean) == 3 and all(0 <= x <= 1 for x in mean), "mean", scale)
    require(len(std) == 3 and all(0 < x <= 1 for x in std), "std", scale)


def random_shift(images: jax.Array, pixels: int, key: jax.Array) -> jax.Array:
    """Pads each image with zeros, and crops it back to its size at a place of its own."""
    padded = jnp.pad(images, ((0, 0), (pixels, pixels), (pixels, pixels), (0, 0)))
    tops, lefts = jax.random.randint(key, (2, len(images)), 0, 2 * pixels + 1)

    def crop(image: jax.Array, top: jax.Array, left: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(image, (top, left, 0), images.shape[1:])

    return jax.vmap(crop)(padded, tops, lefts)


def random_flip(images: jax.Array, key: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, shape=(len(images), 1, 1, 1)), images[:, :, ::-1], images)
