"""A multi-layer perceptron."""

import itertools
from collections.abc import Sequence

import jax
from flax import nnx

from .parts import Initializer, Parts, flatten_channels_first
from .sizes import check_size, check_widths

__all__ = ["MLP"]


class MLP(nnx.Module):
    """Linear layers `fc1`, `fc2`, ... with ReLU between them, on the flattened input."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        hidden: Sequence[int] = (128,),
        initializers: Sequence[Initializer] = (),
        *,
        rngs: nnx.Rngs,
    ) -> None:
        check_size(num_classes, "num_classes")
        check_widths(hidden, "hidden", fewest=0)
        parts = Parts(rngs, initializers)
        self.depth = len(hidden) + 1
        for index, widths in enumerate(itertools.pairwise([in_features, *hidden, num_classes]), 1):
            setattr(self, f"fc{index}", parts.linear(*widths))

    @property
    def tensor_plan(self) -> dict[str, str]:
        """In pairs, each of which needs one all-reduce. A last layer without a partner stays whole, if it can."""
        paired = range(self.depth - self.depth % 2)
        plan = {f"fc{index + 1}": "rowwise" if index % 2 else "colwise" for index in paired}
        return plan or {"fc1": "rowwise"}

    def __call__(self, inputs: jax.Array) -> jax.Array:
        *hidden, head = (getattr(self, f"fc{index + 1}") for index in range(self.depth))
        x = flatten_channels_first(inputs)
        for layer in hidden:
            x = nnx.relu(layer(x))
        return head(x)
