"""Kernels for CPUs, written in Python and compiled by LLVM. `accelerate` gives them to a loop of your own."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from flax import nnx

from .rewriting import with_kernels

__all__ = ["accelerate"]

P = ParamSpec("P")
T = TypeVar("T")


def accelerate(step: Callable[P, T]) -> Callable[P, T]:
    """`step`, with faster convolutions, pools, norms and activations on a CPU. Elsewhere it is unchanged.

    Put it directly under `jax.jit` or `nnx.jit`, around the function that takes the gradient. Without a `jit` around
    it, or with a gradient around it, it changes nothing. `step` may change the nnx objects among its arguments.
    """

    @functools.wraps(step)
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> T:
        is_jitted = isinstance(jax.lax.neg(0), jax.core.Tracer)
        return _as_nnx_transform(step, args, kwargs) if is_jitted else step(*args, **kwargs)

    return accelerated


@nnx.update_context(__name__)
def _as_nnx_transform(step: Callable[..., T], args: Any, kwargs: Any) -> T:
    """`step` gets copies of the nnx objects, and what it does to those is then done to the caller's."""

    def split(nodes: Any) -> Any:
        with nnx.split_context(__name__) as context:
            return context.split(nodes)

    def merge(parts: Any, *, inner: bool) -> Any:
        with nnx.merge_context(__name__, inner) as context:
            return context.merge(*jax.tree.map(lambda leaf: leaf, parts))  # in Variables of this trace

    def pure() -> Any:
        own_args, own_kwargs = own = merge(given, inner=True)
        return split((own, step(*own_args, **own_kwargs)))

    given = split((args, kwargs))
    return merge(with_kernels(pure), inner=False)[1]
