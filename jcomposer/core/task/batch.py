"""A batch is a dict or tuple of arrays with one row an example."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...utils.errors import ConfigError, suggest

__all__ = [
    "TARGET_NAMES",
    "Batch",
    "Key",
    "count_rows",
    "document_starts",
    "find_input",
    "find_target",
    "split_microbatches",
    "with_entry",
]

Batch = Any
Key = str | int

_INPUT_NAMES = ("image", "images", "x", "X", "input", "inputs", "features", "input_ids")
TARGET_NAMES = ("label", "labels", "y", "Y", "target", "targets")


def count_rows(batch: Batch) -> int:
    return jax.tree.leaves(batch)[0].shape[0]


def find_input(batch: Batch, key: Key | None = None) -> Key:
    """`key`, checked; or else the entry that is plainly the model's input."""
    return _find(batch, key, "input_key", 0, _INPUT_NAMES, TARGET_NAMES)


def find_target(batch: Batch, key: Key | None = None) -> Key:
    """`key`, checked; or else the entry that is plainly the target."""
    return _find(batch, key, "target_key", 1, TARGET_NAMES, _INPUT_NAMES)


def _find(
    batch: Batch, key: Key | None, setting: str, position: int, names: Sequence[str], others: Sequence[str]
) -> Key:
    entries: list[Key]
    if isinstance(batch, Mapping):
        entries = list(batch)
        found = [name for name in entries if name in names]
        if not found and len(entries) == 2:
            found = [name for name in entries if name not in others]
    else:
        entries = list(range(len(batch))) if isinstance(batch, tuple | list) else []
        found = [position] if len(entries) == 2 else []
    if key in entries:
        return key
    if key not in (None, position):  # Composer's defaults, 0 and 1, stand for the usual entries
        raise ConfigError(f"the batch has no entry {key!r}. {suggest(key, map(str, entries))}", (setting,))
    if len(found) != 1:
        raise ConfigError(
            f"cannot be guessed from the batch's entries {entries}. Set it to the right entry's name.", (setting,)
        )
    return found[0]


def with_entry(batch: Batch, key: Key, value: Any) -> Batch:
    """A copy of `batch` that holds `value` under `key`."""
    if isinstance(batch, Mapping):
        return {**batch, key: value}
    entries = [value if index == key else entry for index, entry in enumerate(batch)]
    return batch._make(entries) if hasattr(batch, "_make") else type(batch)(entries)


def split_microbatches(batch: Batch, count: int) -> list[Batch]:
    """Row i joins microbatch i mod `count`, which keeps every row on its device.

    Microbatches of one size are stacked for a scan. There are two stacks where the rows do not divide.
    """
    size, extra = divmod(count_rows(batch), count)

    def dealt(x: jax.Array) -> jax.Array:
        return x[: size * count].reshape(size, count, *x.shape[1:]).swapaxes(0, 1)

    def longer(x: jax.Array) -> jax.Array:
        return jnp.concatenate([dealt(x)[:extra], x[size * count :, None]], axis=1)

    stacks = [jax.tree.map(longer, batch)] if extra else []
    return [*stacks, jax.tree.map(lambda x: dealt(x)[extra:], batch)] if size else stacks


def document_starts(segment_ids: jax.Array) -> jax.Array:
    """For each token, the index at which its run of equal ids begins."""
    is_first = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    return jax.lax.cummax(jnp.where(is_first, jnp.arange(segment_ids.shape[1]), 0), axis=1)
