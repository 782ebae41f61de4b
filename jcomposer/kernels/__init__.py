"""Kernels for CPUs, written in Python and compiled by LLVM. `accelerate` gives them to a loop of your own."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from flax import nnx

from .rewriting import with_kernels

__all__ = ["accelerate"]

P = ParamSpec("P")
T = TypeVar("T")


def accelerate(step: Callable[P, T]) -> Callable[P, T]:
    """`step`, with faster convolutions, pools, norms and activations on a CPU. Elsewhere it is unchanged.

    Put it directly under `jax.jit` or `nnx.jit`, around the function that takes the gradient. Without a `jit` around
    it, or with a gradient around it, it changes nothing. `step` may update the nnx objects among its arguments.
    """

    @functools.wraps(step)
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> T:
        def pure() -> tuple[T, Any]:
            own_args, own_kwargs = own = nnx.clone((args, kwargs))
            return step(*own_args, **own_kwargs), nnx.state(own, nnx.Variable)

        result, variables = with_kernels(pure)
        nnx.update((args, kwargs), variables)
        return result

    return accelerated
