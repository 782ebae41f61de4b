"""CutMix: pasting a box from another image (Yun et al. 2019, arXiv:1905.04899)."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arguments import NonNegative, TracedShare, checked
from ..core.model.job import Job
from ..core.random import needs_key
from ..core.step.method import Context, Method, Stage
from ..core.task.batch import Batch, Key, with_entry
from ..utils.errors import ConfigError, require
from .boxes import Size, box_around, box_mask, draw_centers, paste
from .image_batches import check_images, image_key, is_map
from .keys import input_key_of, target_key_of
from .mixing import check_mixable_targets, mix_targets, partners, with_weights

__all__ = ["CutMix", "cutmix_batch"]


@checked
def cutmix_batch(
    input: jax.Array,
    target: Any,
    length: TracedShare | None = None,
    alpha: NonNegative = 1.0,
    bbox: Any = None,
    indices: jax.Array | None = None,
    uniform_sampling: bool = False,
    *,
    key: jax.Array | None = None,
) -> tuple[jax.Array, Any, jax.Array, jax.Array]:
    """The mixed NHWC images, the partners' targets, the share of each image that is still its own, and the box.

    Train on `share * loss(target) + (1 - share) * loss(partners' targets)`. The box is `bbox`, as
    (top, left, bottom, right); or else has sides that are `length` of the image's; or else is drawn.
    """
    require(length is None or bbox is None, "length", "and bbox both set the box. Give one.")
    check_images(input)
    length_key, center_key, partner_key = (None,) * 3 if key is None else jax.random.split(key, 3)
    size = input.shape[1:3]
    if bbox is None:
        if length is None:
            length = jnp.sqrt(1 - jax.random.beta(needs_key(length_key), alpha, alpha)) if alpha else 0.0
        sides = box_sides(length, size)
        (center,) = draw_centers(needs_key(center_key), 1, sides, size, uniform_sampling)
        bbox = box_around(center, sides, size)
    other_input, other_target = partners((input, target), partner_key, indices)
    return paste(input, other_input, bbox), other_target, 1 - box_mask(bbox, size).mean(), jnp.asarray(bbox)


def box_sides(length: jax.typing.ArrayLike, size: Size) -> jax.Array:
    return (jnp.array(size) * length).astype(int)


@dataclass(frozen=True)
class CutMix(Method):
    """Pastes a box from another image into each, and mixes their targets by area."""

    alpha: NonNegative = 1.0
    interpolate_loss: bool = False
    uniform_sampling: bool = False
    input_key: Key | None = None
    target_key: Key | None = None
    num_classes: int | None = None  # old configs give it; the model's outputs tell

    name = "cutmix"
    stage = Stage.MIX

    def check(self, job: Job) -> None:
        input_key, target_key = image_key(job, self.input_key), target_key_of(job, self.target_key)
        if is_map(job.batch[target_key], job.batch[input_key]):
            require(not self.interpolate_loss, "interpolate_loss", "must be false: per-pixel targets are pasted.")
            _strides(job.batch[input_key], job.batch[target_key])
        else:
            check_mixable_targets(job, target_key, self.interpolate_loss)

    def batch(self, context: Context, batch: Batch) -> Batch:
        input_key, target_key = input_key_of(context.job, self.input_key), target_key_of(context.job, self.target_key)
        mix = functools.partial(cutmix_batch, alpha=self.alpha, uniform_sampling=self.uniform_sampling, key=context.key)
        images = batch[input_key]
        if is_map(batch[target_key], images):
            _, partner, _, box = mix(images, batch)
            return _paste_maps(batch, partner, box, images, batch[target_key])
        targets = with_weights(context.job, batch, target_key)
        mixed, partner, own_share, _ = mix(images, targets)
        targets = mix_targets(context.job, targets, partner, 1 - own_share, self.interpolate_loss)
        return with_entry(with_entry(batch, input_key, mixed), target_key, targets)


def _paste_maps(batch: Batch, partner: Batch, box: jax.Array, images: jax.Array, masks: jax.Array) -> Batch:
    """Into every entry of the images' or the masks' size. The box moves to whole cells of the coarser."""
    image_stride, mask_stride = (np.tile(stride, 2) for stride in _strides(images, masks))
    cells = (box + image_stride // 2) // image_stride
    boxes = {masks.shape[1:3]: cells * mask_stride, images.shape[1:3]: cells * image_stride}
    return jax.tree.map(lambda x, y: paste(x, y, boxes[x.shape[1:3]]) if x.shape[1:3] in boxes else x, batch, partner)


def _strides(images: jax.Array, masks: jax.Array) -> np.ndarray:
    """For the images and then the masks, how many rows and columns lie in a cell of the coarser."""
    sizes = np.array([images.shape[1:3], masks.shape[1:3]])
    strides = np.rint(sizes / sizes.min(0)).astype(int)
    if (abs(strides * sizes.min(0) - sizes) >= strides).any():
        raise ConfigError(
            f"cannot tell where masks of size {masks.shape[1:3]} lie in images of size {images.shape[1:3]}. "
            "Give both one size, or make one a whole multiple of the other."
        )
    return strides
