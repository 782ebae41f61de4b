"""What Composer took as a dataloader, which brings its own batch size."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ...data import Examples
from ...utils.errors import ConfigError

__all__ = ["as_examples", "own_batch_size"]


@dataclass(frozen=True, eq=False)
class _Batches(Examples):
    batch_size: int = dataclasses.field(default=1, repr=False)


def as_examples(dataloader: Any) -> Any:
    """A list of finished batches as their examples, in order. Anything else is left as it is."""
    batches = dataloader if isinstance(dataloader, list) else []
    leaves = jax.tree.leaves(batches)
    if not leaves or hasattr(batches[0], "__array__") or not all(getattr(leaf, "ndim", 0) for leaf in leaves):
        return dataloader
    try:
        arrays = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    except ValueError:
        raise ConfigError("holds batches that differ in their keys or shapes. Pad them to one shape.") from None
    arrays = tuple(arrays) if isinstance(arrays, list) else arrays
    return _Batches(arrays, shuffle=False, drop_last=False, batch_size=len(leaves[0]))


def own_batch_size(dataset: Any) -> int | None:
    """Of such a list, or of a PyTorch `DataLoader`, which may lie inside `Examples`."""
    if isinstance(dataset, _Batches):
        return dataset.batch_size
    loader = dataset.data if isinstance(dataset, Examples) else dataset
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None
