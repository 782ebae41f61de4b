"""RandAugment: a random chain of image operations (Cubuk et al. 2020, arXiv:1909.13719)."""

from dataclasses import dataclass

import jax

from ..core.arguments import NonNegativeInt, checked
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

__all__ = ["RandAugment", "randaugment", "randaugment_image"]


@checked
def randaugment_image(
    img: jax.Array,
    severity: Severity = 9,
    depth: NonNegativeInt = 2,
    augmentation_set: AugmentationSet = "all",
    *,
    key: jax.Array,
    mean: PerChannel = None,
    std: PerChannel = None,
) -> jax.Array:
    """NHWC images, or one HWC image, each after `depth` operations of its own.

    They hold uint8, or floats, which may have been normalised from 0 to 1 with `mean` and `std`.
    """
    if severity == 0 or depth == 0:
        return img
    return in_bytes(lambda images: random_chain(images, key, severity, depth, augmentation_set), img, mean, std)


randaugment = randaugment_image


@dataclass(frozen=True)
class RandAugment(Method):
    """Puts each image through a few random operations, such as a rotation or a change of contrast."""

    severity: Severity = 9
    depth: NonNegativeInt = 2
    augmentation_set: AugmentationSet = "all"
    input_key: Key | None = None
    mean: PerChannel = None
    std: PerChannel = None

    name = "randaugment"
    stage = Stage.AUGMENT

    def check(self, job: Job) -> None:
        check_augmentable(job, self.input_key, self.mean, self.std)

    def batch(self, context: Context, batch: Batch) -> Batch:
        key, (mean, std) = image_key(context.job, self.input_key), normalization(context.job, self.mean, self.std)
        settings = self.severity, self.depth, self.augmentation_set
        return with_entry(batch, key, randaugment_image(batch[key], *settings, key=context.key, mean=mean, std=std))
