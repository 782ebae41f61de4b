"""PyTorch keeps an image's channels before its rows, and Flax after its columns."""

from typing import Any

import jax
import numpy as np

from ...core.paths import path_name
from ...core.task.batch import Batch
from ...utils.errors import JComposerError

__all__ = ["IF_ANY", "channels_last", "has_channels", "refuse_channels_first"]

IF_ANY: Any = "if any"  # a value of `channels_first`, for data that may have no images


def channels_last(batch: Batch, *, required: bool = True) -> Batch:
    """Moves axis 1 to the end in every array that `has_channels`."""
    if required and all(x.ndim < 4 for x in jax.tree.leaves(batch)):
        raise JComposerError("channels_first is set, but no array of a batch has four axes or more. Remove it.")
    return jax.tree.map(lambda x: np.moveaxis(x, 1, -1) if has_channels(x, batch) else x, batch)


def has_channels(x: Any, batch: Batch) -> bool:
    """An array of four axes or more does, unless it holds a class for each voxel of the batch's volumes."""
    is_labels = x.dtype.kind in "iub" and any(other.ndim > x.ndim for other in jax.tree.leaves(batch))
    return x.ndim >= 4 and not is_labels


def refuse_channels_first(batch: Batch) -> None:
    """A model that is sized from the data would train on such images, with their columns for channels."""
    for path, x in jax.tree.leaves_with_path(batch):
        if x.ndim >= 4 and x.shape[1] <= 4 < x.shape[-1]:
            raise JComposerError(
                f"'{path_name(path)}' has examples of shape {x.shape[1:]}, but Flax takes channels last. Pass "
                "jcomposer.data.Examples(data, channels_first=True) to move them, or False to leave them as they are."
            )
