"""A residual block whose branch methods can find."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

__all__ = ["Residual"]


class Residual(nnx.Module):
    """`x + branch(x)`, where the branch is `layers` in turn. Stochastic depth drops what `branch` returns.

    For any other block, subclass it: define `branch`, and call that from your own `__call__`. The subclass
    need not call this constructor, so its layers keep their names. To export it after stochastic depth, set
    `last_layer` to the path of the layer whose output `branch` returns.
    """

    last_layer: str | None = None

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        self.layers = nnx.List(layers)
        kept = [index for index, layer in enumerate(layers) if not isinstance(layer, nnx.Dropout)]
        self.last_layer = f"layers.{kept[-1]}" if kept else None

    def branch(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = layer(x)
        return x

    def __call__(self, x: jax.Array, *args: Any, **options: Any) -> jax.Array:
        return x + self.branch(x, *args, **options)
