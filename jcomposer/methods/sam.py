"""SAM: the gradient at a nearby worst-case point (Foret et al. 2021, arXiv:2010.01412)."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ..core.arguments import NonNegative, Positive, Steps, are_alike
from ..core.model.job import Job
from ..core.step.method import Context, Gradient, Method
from ..utils.errors import ConfigError, require, warn

__all__ = ["SAM", "sam_gradient"]

_USAGE = "must return a loss and its gradients. Write sam_gradient(nnx.value_and_grad(loss), model), or use jax's."
_ALONE = "For nnx, write sam_gradient(nnx.value_and_grad(lambda model: loss(model, batch)), model)."


def sam_gradient(
    value_and_grad: Callable[[Any], tuple[Any, Any]],
    params: Any,
    rho: float = 0.05,
    epsilon: float = 1e-12,
    *,
    active: jax.Array | bool = True,
) -> tuple[Any, Any]:
    """`value_and_grad(params)`, but with the gradient taken `rho` further uphill.

    `params` is a pytree, or an nnx model for a function from `nnx.value_and_grad`. The value, and any batch
    statistics, are from `params` itself. Where `active` is false, the second pass does not run.
    """
    require(callable(value_and_grad) and not isinstance(value_and_grad, nnx.Module), "value_and_grad", _USAGE)
    before = nnx.clone(params) if isinstance(params, nnx.Module) else params  # so that both passes draw alike
    require(jnp.isscalar(rho), "rho", f"must be a number. {_ALONE}")
    try:
        result = value_and_grad(params)
    except TypeError as error:
        if not re.search("missing .*argument|(State|dict)' object is not callable|grad requires", str(error)):
            raise
        raise ConfigError(f"failed on params: {str(error)[:100]}. {_ALONE}", ("value_and_grad",)) from error
    require(isinstance(result, tuple) and len(result) == 2, "value_and_grad", _USAGE)
    value, grads = result
    is_state = isinstance(params, nnx.Module) and isinstance(grads, nnx.State)
    require(is_state or are_alike(grads, before), "value_and_grad", _USAGE)

    def uphill() -> Any:
        reach = rho / (optax.tree.norm(optax.tree.cast(grads, jnp.float32)) + epsilon)

        def moved(weights: Any) -> Any:
            return jax.tree.map(lambda p, g: (p + reach * g).astype(p.dtype), weights, grads)

        if not is_state:
            return value_and_grad(moved(before))[1]
        model, trained = nnx.clone(before), {path for path, _ in nnx.to_flat_state(grads)}
        nnx.update(model, moved(nnx.state(model, lambda path, _: path in trained)))
        return value_and_grad(model)[1]

    return value, uphill() if active is True else jax.lax.cond(active, uphill, lambda: grads)


@dataclass(frozen=True)
class SAM(Method):
    """Seeks flat minima, at the cost of a second gradient every `interval` steps."""

    rho: NonNegative = 0.05
    epsilon: Positive = 1e-12
    interval: Steps = 1

    def check(self, job: Job) -> None:
        if (total := job.timeline.planned_steps) and self.interval > total:
            warn(f"sam acts every {self.interval} steps, and this run has {total}. Try interval: 1.")

    def gradient(self, context: Context, gradient: Gradient) -> Gradient:
        active = self.interval == 1 or (context.step + 1) % self.interval == 0
        traced_once = jax.jit(gradient)
        return lambda params: sam_gradient(traced_once, params, self.rho, self.epsilon, active=active)
