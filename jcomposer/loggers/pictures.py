"""Images as loggers take them, and masks drawn over them."""

import colorsys
import io
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ..utils.errors import JComposerError
from .logger import Masks

__all__ = ["as_images", "as_masks", "as_pillow", "as_png", "pictures"]

# Steps of the golden ratio keep the hues of neighbouring classes apart.
_COLOURS = np.array([colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.9, 255) for index in range(256)], np.uint16)


def as_images(name: str, images: Any) -> np.ndarray:
    """A copy in uint8. Floats within [0, 1] and integers within [0, 255] keep their scale; others are stretched."""
    array = np.asarray(jax.device_get(images))
    if array.ndim != 4 or array.shape[-1] not in (1, 3, 4) or not array.size or array.dtype.kind in "OSUc":
        raise JComposerError(
            f"Cannot log the images {name!r}: they take numbers of the shape (count, height, width, 1, 3 or 4), "
            f"not {array.dtype}{list(array.shape)}."
        )
    if array.dtype == np.uint8:
        return array.copy()
    values, low, high = array.astype(np.float32), 0.0, 255.0 if array.dtype.kind in "iu" else 1.0
    finite = values[np.isfinite(values)]
    if finite.size and (finite.min() < -1e-3 or finite.max() > high + 1e-3):  # undoing a normalisation rounds
        low, high = float(finite.min()), float(finite.max())
    return np.rint(255 * np.clip(np.nan_to_num((values - low) / (high - low or 1)), 0, 1)).astype(np.uint8)


def as_masks(name: str, masks: Mapping[str, Any] | None, images: np.ndarray) -> Masks | None:
    if masks is None:
        return None
    if not isinstance(masks, Mapping):
        raise JComposerError(f"Cannot log the masks of {name!r}: give them by name, as {{'prediction': classes}}.")
    arrays = {str(key): np.asarray(jax.device_get(mask)) for key, mask in masks.items()}
    for key, mask in arrays.items():
        if mask.shape != images.shape[:3] or mask.dtype.kind not in "biu":
            raise JComposerError(
                f"Cannot log the mask {key!r} of {name!r}: it takes integer classes of the shape "
                f"{list(images.shape[:3])}, not {mask.dtype}{list(mask.shape)}."
            )
    return {key: mask.astype(np.int32) for key, mask in arrays.items()}


def pictures(images: np.ndarray, masks: Masks | None) -> Iterator[tuple[int, str | None, np.ndarray]]:
    """Each image by its index, then the same with each named mask over it. Classes below 1 stay clear."""
    for index, image in enumerate(images):
        yield index, None, image
        for name, mask in (masks or {}).items():
            colours, classes = np.broadcast_to(image[..., :3], (*image.shape[:2], 3)), mask[index]
            tinted = (colours + _COLOURS[classes % 256]) // 2
            yield index, name, np.where(classes[..., None] > 0, tinted, colours).astype(np.uint8)


def as_pillow(image: np.ndarray) -> Any:
    from PIL import Image

    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)


def as_png(image: np.ndarray) -> bytes:
    as_pillow(image).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()
