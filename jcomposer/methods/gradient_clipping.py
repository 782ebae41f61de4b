"""Gradient clipping by norm (Pascanu et al. 2012, arXiv:1211.5063), by value, or adaptively (arXiv:2102.06171)."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ..core.arguments import NonNegative, Positive, checked
from ..core.model.job import Job
from ..core.paths import path_name
from ..core.step.method import Method, Stage
from ..core.step.update import taking_any_extras
from ..utils.errors import require

__all__ = ["GradientClipping", "apply_gradient_clipping"]

ClippingType = Literal["norm", "value", "adaptive"]

_MIN_WEIGHT_NORM = 1e-3  # or a parameter that starts at zero would never move


@checked
def apply_gradient_clipping(
    grads: Any, clipping_type: ClippingType, clipping_threshold: NonNegative, *, params: Any = None
) -> Any:
    """Clipped gradients. `adaptive` bounds each unit's gradient by its weights, so it needs `params`."""
    if clipping_type == "norm":
        norm = optax.tree.norm(optax.tree.cast(grads, jnp.float32))
        factor = jnp.minimum(1.0, clipping_threshold / (norm + 1e-6))
        return jax.tree.map(lambda grad: (factor * grad).astype(grad.dtype), grads)
    if clipping_type == "value":
        return jax.tree.map(lambda grad: jnp.clip(grad, -clipping_threshold, clipping_threshold), grads)
    require(params is not None, "params", "is needed for adaptive clipping.")
    if isinstance(params, nnx.Module) and isinstance(grads, nnx.State):
        params = nnx.state(params, nnx.Param)

    def clip_units(path: Any, grad: jax.Array, param: jax.Array) -> jax.Array:
        by_rows = path_name(path).endswith("embedding")
        limit = clipping_threshold * jnp.maximum(_unit_norms(param, by_rows), _MIN_WEIGHT_NORM)
        return (grad * (limit / jnp.maximum(_unit_norms(grad, by_rows), limit))).astype(grad.dtype)

    return jax.tree.map_with_path(clip_units, grads, params)


def _unit_norms(x: jax.Array, by_rows: bool) -> jax.Array:
    """A unit is an output of a kernel, a row of an embedding, or the whole of a vector."""
    axes = None if x.ndim < 2 else (-1,) if by_rows else tuple(range(x.ndim - 1))
    return jnp.sqrt(jnp.sum(jnp.square(x.astype(jnp.float32)), axes, keepdims=True))


@dataclass(frozen=True)
class GradientClipping(Method):
    """Bounds the gradient before the optimizer sees it."""

    clipping_type: ClippingType = "norm"
    clipping_threshold: Positive = 1.0

    stage = Stage.AVERAGE + 100  # last, so that other methods see the optimizer itself

    def optimizer(self, optimizer: optax.GradientTransformation, job: Job) -> optax.GradientTransformation:
        inner = taking_any_extras(optimizer)

        def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> Any:
            clipped = apply_gradient_clipping(grads, self.clipping_type, self.clipping_threshold, params=params)
            return inner.update(clipped, state, params, **extra)

        # No chain, which would rename the moments: clipping may then join a run in its middle.
        return optax.GradientTransformationExtraArgs(inner.init, update)
