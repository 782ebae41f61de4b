"""Where each token stands: in its row or its document, and as learned positions, rotations or ALiBi tell a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..core.task.batch import document_starts
from ..utils.errors import ConfigError, JComposerError, require

__all__ = [
    "Rotary",
    "Rotation",
    "Sequences",
    "alibi_bias_for",
    "alibi_slopes",
    "distance_penalty",
    "holds_positions",
    "mark_positions",
    "rotate",
]

Rotation = tuple[jax.Array, jax.Array] | None  # cosines and sines

_SCALINGS = {
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


class Sequences(NamedTuple):
    """What a model is told of its rows besides their tokens. As in Hugging Face's, padding moves no position.

    Attributes:
        is_read: The tokens whose states matter. The others may be made alike, and a CPU then computes them once.
    """

    attention_mask: jax.Array | None = None
    segment_ids: jax.Array | None = None
    position_ids: jax.Array | None = None
    is_read: jax.Array | None = None

    def positions(self, length: int) -> jax.Array:
        """Of shape (rows or 1, length)."""
        if self.position_ids is not None:
            return self.position_ids
        positions = jnp.arange(length)[None] - (0 if self.segment_ids is None else document_starts(self.segment_ids))
        return positions if self.is_read is None else positions * self.is_read

    def where_read(self, x: jax.Array) -> jax.Array:
        return x if self.is_read is None else jnp.where(self.is_read[..., None], x, 0)

    def embed(self, table: Any, length: int) -> jax.Array:
        """Their learned positions, in float32."""
        if length > table.num_embeddings:
            problem = f"sequences have {length} tokens, but the model has {table.num_embeddings} positions."
            if not isinstance(table, nnx.Embed):
                raise ConfigError(f"{problem} Raise this limit.", ("methods", "alibi", "max_sequence_length"))
            raise JComposerError(f"The {problem} Lower seq_len, or raise n_positions or max_position_embeddings.")
        if self.position_ids is None and self.segment_ids is None:
            return table.embedding[:length].astype(jnp.float32)
        return jnp.take(table.embedding[...], self.positions(length), axis=0).astype(jnp.float32)


def mark_positions(embed: nnx.Embed) -> nnx.Embed:
    """Marks `embed` as learned positions, for `alibi` to find, and returns it. It stays a plain `nnx.Embed`."""
    embed.holds_positions = True  # type: ignore[attr-defined]
    return embed


def holds_positions(layer: Any) -> bool:
    return getattr(layer, "holds_positions", False)


class Rotary(nnx.Module):
    """Turns positions into the angles for `rotate` (Su et al. 2021). `alibi` empties its frequencies.

    Args:
        scaling: As Hugging Face's `rope_scaling`, with the `rope_type` `llama3` or `linear`.
    """

    most_positions: int | None = None  # `alibi` sets it, in place of the model's own limit

    def __init__(self, head_size: int, theta: float = 10_000.0, scaling: Mapping[str, Any] | None = None) -> None:
        require(head_size % 2 == 0, "head_dim", f"must be even for rotary positions, and is {head_size}.")
        frequencies = 1 / np.float32(theta) ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size)
        self.frequencies = nnx.static(tuple((_scaled(frequencies, scaling) if scaling else frequencies).tolist()))

    def __call__(self, positions: jax.Array) -> Rotation:
        if not self.frequencies:
            return None
        angles = positions[..., None, None] * np.array(self.frequencies, np.float32)
        return jnp.cos(angles), jnp.sin(angles)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Queries or keys of shape (batch, length, heads, head size), each feature paired with one in the other half."""
    if rotation is None:
        return x
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _scaled(frequencies: np.ndarray, scaling: Mapping[str, Any]) -> np.ndarray:
    kind = scaling.get("rope_type")
    require(
        kind in _SCALINGS, "rope_scaling", f"has the rope_type {kind}. Only {' and '.join(_SCALINGS)} are built in."
    )
    needed = _SCALINGS[str(kind)]
    require(scaling.keys() - {"rope_type"} == needed, "rope_scaling", f"takes {', '.join(sorted(needed))} for {kind}.")
    if kind == "linear":
        return frequencies / scaling["factor"]
    # Llama 3 slows the waves that are longer than its first context, and leaves the short ones alone.
    turns = frequencies * scaling["original_max_position_embeddings"] / (2 * np.pi)
    kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
    return frequencies * (kept + (1 - kept) / scaling["factor"])


def alibi_slopes(n_heads: int) -> np.ndarray:
    """Each head's penalty for one step of distance. Heads beyond a power of two fall between the others."""
    whole = 2 ** (n_heads.bit_length() - 1)
    ranks = np.concatenate([np.arange(whole) + 1, np.arange(n_heads - whole) + 0.5])
    return np.exp2(-8 * ranks / whole).astype(np.float32)


def distance_penalty(heads: int, queries: int, keys: int) -> jax.Array:
    """(heads, queries, keys), in float32. The queries are taken to be the last positions."""
    distances = jnp.abs(jnp.arange(keys - queries, keys)[:, None] - jnp.arange(keys))
    return -alibi_slopes(heads)[:, None, None] * distances.astype(jnp.float32)


def alibi_bias_for(query: jax.Array, key: jax.Array) -> jax.Array:
    (queries, heads), keys = query.shape[-3:-1], key.shape[-3]
    if queries not in (1, keys):
        raise ConfigError(f"alibi is for self-attention, but a layer has {queries} queries and {keys} keys.")
    # One query against a cache may not be last. That shifts all its scores alike, which softmax ignores.
    return jnp.expand_dims(distance_penalty(heads, queries, keys), range(query.ndim - 3))
