"""SAM: the gradient at a nearby worst-case point (Foret et al. 2021, arXiv:2010.01412)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..core.errors import require, warn
from ..core.job import Job
from ..core.method import Context, Gradient, Method

__all__ = ["SAM", "sam_gradient"]


def sam_gradient(
    value_and_grad: Callable[[Any], tuple[Any, Any]],
    params: Any,
    rho: float = 0.05,
    epsilon: float = 1e-12,
    *,
    active: jax.Array | bool = True,
) -> tuple[Any, Any]:
    """`value_and_grad(params)`, but with the gradient taken `rho` further uphill.

    The value, with any batch statistics in it, is from `params` itself. Where `active` is false, the
    second pass does not run.
    """
    value, grads = value_and_grad(params)

    def uphill() -> Any:
        reach = rho / (optax.tree.norm(optax.tree.cast(grads, jnp.float32)) + epsilon)
        return value_and_grad(jax.tree.map(lambda p, g: (p + reach * g).astype(p.dtype), params, grads))[1]

    return value, uphill() if active is True else jax.lax.cond(active, uphill, lambda: grads)


@dataclass(frozen=True)
class SAM(Method):
    """Seeks flat minima, at the cost of a second gradient every `interval` steps."""

    rho: float = 0.05
    epsilon: float = 1e-12
    interval: int = 1

    def __post_init__(self) -> None:
        require(self.rho >= 0, "rho", "must be 0 or more.")
        require(self.epsilon > 0, "epsilon", "must be above 0.")
        require(self.interval >= 1, "interval", "must be 1 or more.")

    def check(self, job: Job) -> None:
        if (total := job.timeline.planned_steps) and self.interval > total:
            warn(f"sam acts every {self.interval} steps, and this run has {total}. Try interval: 1.")

    def gradient(self, context: Context, gradient: Gradient) -> Gradient:
        active = self.interval == 1 or (context.step + 1) % self.interval == 0
        traced_once = jax.jit(gradient)
        return lambda params: sam_gradient(traced_once, params, self.rho, self.epsilon, active=active)
