"""A transformer's feed-forward block, as a layer that methods can find."""

from collections.abc import Callable
from typing import ClassVar

import jax
from flax import nnx

__all__ = ["Activation", "FeedForward"]

Activation = Callable[[jax.Array], jax.Array]


class FeedForward(nnx.Module):
    """`c_proj(dropout(act_fn(c_fc(x))))`, under GPT-2's names. The norm and the residual stay outside."""

    tensor_plan: ClassVar[dict[str, str]] = {"c_fc": "colwise", "c_proj": "rowwise"}

    def __init__(
        self, c_fc: nnx.Linear, c_proj: nnx.Linear, act_fn: Activation = nnx.gelu, dropout: nnx.Module | None = None
    ) -> None:
        self.c_fc, self.c_proj = c_fc, c_proj
        self.act_fn, self.dropout = act_fn, dropout

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = self.act_fn(self.c_fc(x))
        return self.c_proj(hidden if self.dropout is None else self.dropout(hidden))
