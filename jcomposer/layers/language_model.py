"""The base of models that map token ids to logits over a vocabulary."""

from typing import Any, ClassVar

import jax
from flax import nnx

from ..core.model.layout import Sharded

__all__ = ["LanguageModel"]


class LanguageModel(Sharded):
    """Subclass it, define these two methods and leave `__call__` alone: the loss is then computed in chunks.

    `generate` keeps a cache if `hidden_states` takes `position_ids` and attends through `Attention`.
    """

    default_task: ClassVar[str] = "language_modeling"

    def __init__(self) -> None:
        self.dtype: Any = None  # for `attend`, which the step sets up as it does a Linear

    def hidden_states(self, input_ids: jax.Array, attention_mask: jax.Array | None = None) -> jax.Array:
        """Of shape (rows, length, width). It also gets a batch's `token_type_ids` and `segment_ids`, by name."""
        raise NotImplementedError

    def head(self, hidden: jax.Array) -> jax.Array:
        """Logits. Each position's come from its own hidden state alone, with nothing drawn or stored."""
        raise NotImplementedError

    def __call__(self, input_ids: jax.Array, attention_mask: jax.Array | None = None, **details: Any) -> jax.Array:
        return self.head(self.hidden_states(input_ids, attention_mask, **details))

    def attend(self, hidden: jax.Array, embed: nnx.Embed) -> jax.Array:
        """The logits of a head that is tied to `embed`."""
        dtype = self.dtype or hidden.dtype
        kernel = embed.embedding[...].astype(dtype).T
        last_with_first = (((hidden.ndim - 1,), (0,)), ((), ()))
        return self.split_logits(jax.lax.dot_general(hidden.astype(dtype), kernel, last_with_first))

    def split_logits(self, logits: jax.Array) -> jax.Array:
        return self.shard(logits, *("batch", "length")[: logits.ndim - 1], "features")
