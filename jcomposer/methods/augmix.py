"""AugMix: a blend of several augmented copies of each image (Hendrycks et al. 2020, arXiv:1912.02781)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from ..core.arguments import Positive, PositiveInt, checked
from ..core.model.job import Job
from ..core.step.method import Context, Method, Stage
from ..core.task.batch import Batch, Key, with_entry
from .augmenting import (
    AugmentationSet,
    PerChannel,
    Severity,
    check_augmentable,
    in_bytes,
    normalization,
    random_chain,
)
from .image_batches import image_key

__all__ = ["AugMix", "augment_and_mix", "augmix_image"]


@checked
def augmix_image(
    img: jax.Array,
    severity: Severity = 3,
    depth: int = -1,
    width: PositiveInt = 3,
    alpha: Positive = 1.0,
    augmentation_set: AugmentationSet = "all",
    *,
    key: jax.Array,
    mean: PerChannel = None,
    std: PerChannel = None,
) -> jax.Array:
    """NHWC images, or one HWC image, each blended with `width` copies that went through `depth` operations.

    A `depth` of 0 or less draws 1 to 3 for each copy. The images hold uint8, or floats, which may have been
    normalised from 0 to 1 with `mean` and `std`.
    """
    if severity == 0:
        return img
    chain_key, share_key = jax.random.split(key)

    def mix(images: jax.Array) -> jax.Array:
        own = images.astype(jnp.float32)

        def add_copy(mixed: jax.Array, drawn: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            key, share = drawn
            copy = random_chain(images, key, severity, depth if depth > 0 else (1, 3), augmentation_set)
            return mixed + share[:, None, None, None] * (copy - own), None  # exact where no copy differs

        drawn = jax.random.split(chain_key, width), _draw_shares(share_key, width, len(images), alpha)
        return jax.lax.scan(add_copy, own, drawn)[0].clip(0, 255).astype(jnp.uint8)

    return in_bytes(mix, img, mean, std)


augment_and_mix = augmix_image


def _draw_shares(key: jax.Array, width: int, count: int, alpha: float) -> jax.Array:
    """Beta times Dirichlet. Both are ratios of gamma variables, whose sampler is slow to compile twice."""
    logs = jax.random.loggamma(key, alpha, (width + 2, count), jnp.float32)
    return jax.nn.sigmoid(logs[0] - logs[1]) * jax.nn.softmax(logs[2:], axis=0)


@dataclass(frozen=True)
class AugMix(Method):
    """Blends each image with several randomly augmented copies of itself."""

    severity: Severity = 3
    depth: int = -1
    width: PositiveInt = 3
    alpha: Positive = 1.0
    augmentation_set: AugmentationSet = "all"
    input_key: Key | None = None
    mean: PerChannel = None
    std: PerChannel = None

    name = "augmix"
    stage = Stage.AUGMENT + 10

    def check(self, job: Job) -> None:
        check_augmentable(job, self.input_key, self.mean, self.std)

    def batch(self, context: Context, batch: Batch) -> Batch:
        key, (mean, std) = image_key(context.job, self.input_key), normalization(context.job, self.mean, self.std)
        settings = self.severity, self.depth, self.width, self.alpha, self.augmentation_set
        return with_entry(batch, key, augmix_image(batch[key], *settings, key=context.key, mean=mean, std=std))
