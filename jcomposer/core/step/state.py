"""Everything that a step reads and writes."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import optax

from ..model.precision import LossScale
from ..model.variables import Arrays, Variables

__all__ = ["TrainState"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    """A pytree of plain arrays. A step donates the state it is given, so use only the one it returns."""

    step: jax.Array  # updates done
    seed: jax.Array  # never changes: every key derives from it and the step
    params: Arrays
    buffers: Arrays
    opt_state: optax.OptState
    methods: dict[str, Any]  # each method's own state, by its name
    loss_scale: LossScale | None
    diverged_at: jax.Array  # the first step that was not finite, or 0; once set, it blocks updates
    amax_history: Arrays | None = None  # under fp8, what each linear layer's scales follow

    @property
    def variables(self) -> Variables:
        return Variables(self.params, self.buffers)

    def replace(self, **changes: Any) -> "TrainState":
        return dataclasses.replace(self, **changes)
