"""The mark by which a method tells an embedding of positions from one of tokens."""

from typing import Any

from flax import nnx

__all__ = ["holds_positions", "mark_positions"]


def mark_positions(embed: nnx.Embed) -> nnx.Embed:
    """Marks `embed` as learned positions, for `alibi` to find, and returns it. It stays a plain `nnx.Embed`."""
    embed.holds_positions = True  # type: ignore[attr-defined]
    return embed


def holds_positions(layer: Any) -> bool:
    return getattr(layer, "holds_positions", False)
