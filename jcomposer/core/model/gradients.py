"""Which parameters a loss does not depend on, told while tracing."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from .variables import Arrays

__all__ = ["noting_gradients", "without_gradient"]


def noting_gradients(params: Arrays, reached: set[str]) -> Arrays:
    """`params` as they are. Differentiating through them adds to `reached` those that get a gradient."""

    @jax.custom_vjp
    def noted(params: Arrays) -> Arrays:
        return params

    def forward(params: Any) -> tuple[Arrays, None]:
        return {name: param.value for name, param in params.items()}, None

    def backward(_: None, grads: Any) -> tuple[Any]:
        reached.update(name for name, grad in grads.items() if not isinstance(grad, SymbolicZero))
        return (grads,)

    noted.defvjp(forward, backward, symbolic_zeros=True)
    return noted(params)


def without_gradient(loss: Callable[..., jax.Array], params: Arrays, *shapes: Any) -> set[str]:
    """The parameters that `loss(params, *shapes)` does not use, or uses behind `stop_gradient`."""
    reached: set[str] = set()
    jax.eval_shape(jax.grad(lambda params, *rest: loss(noting_gradients(params, reached), *rest)), params, *shapes)
    return params.keys() - reached
