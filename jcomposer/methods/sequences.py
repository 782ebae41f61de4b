"""What the methods that change the length of sequences share."""

from typing import Any

import jax
import jax.numpy as jnp

from ..core.paths import path_name
from ..core.task.batch import Batch, Key, find_input
from ..utils.errors import ConfigError

__all__ = ["is_sequence", "reflow", "require_only_sequences", "sequence_length"]


def sequence_length(batch: Batch, input_key: Key | None) -> int:
    """The length of the input, which must be tokens (rows, length) or vectors (rows, length, features)."""
    inputs = batch[find_input(batch, input_key)]
    if inputs.ndim != 3 and not (inputs.ndim == 2 and jnp.issubdtype(inputs.dtype, jnp.integer)):
        raise ConfigError(
            f"needs sequences of tokens or of vectors, but the input is {inputs.dtype} of shape {inputs.shape}."
        )
    return int(inputs.shape[1])


def is_sequence(entry: Any, length: int) -> bool:
    return bool(entry.shape[1:2] == (length,))


def require_only_sequences(batch: Batch, length: int, advice: str) -> None:
    """Rows can be cut into more rows only if no entry, such as a class, speaks of a row as a whole."""
    for path, entry in jax.tree.leaves_with_path(batch):
        if not is_sequence(entry, length):
            raise ConfigError(
                f"cuts sequences of {length} into more rows, but the batch's entry '{path_name(path)}' "
                f"has shape {entry.shape}, and cannot be cut with them. {advice}"
            )


def reflow(batch: Batch, length: int) -> Batch:
    """Every entry's rows laid end to end and cut to rows of `length`. What does not fill a row is dropped."""

    def cut(entry: jax.Array) -> jax.Array:
        flat = entry.reshape(-1, *entry.shape[2:])
        return flat[: len(flat) // length * length].reshape(-1, length, *entry.shape[2:])

    return jax.tree.map(cut, batch)
