"""Linear layers whose products run in 8 bits, on Flax's operator, with delayed scaling (Micikevicius et al. 2022).

A layer's scales follow the largest magnitudes (amax) that its input, kernel and output gradient had in recent steps.
Flax returns the new magnitudes as the gradient with respect to the old ones.
"""

import re
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.linen.fp8_ops import fp8_scaled_dot_general

from ...utils.errors import require
from ..task.task import weighted_sums
from .gradients import without_gradient
from .job import Job
from .modules import extend, layers_by_path
from .precision import compute_in, follows_precision
from .variables import Arrays, Variables

__all__ = ["first_histories", "fp8_layers", "measured_layers", "recent_amax", "use_fp8", "with_observed"]

_HISTORY = 16  # steps
_in_head = ContextVar("in_head", default=False)


def fp8_layers(model: nnx.Module) -> list[str]:
    """The paths of those that a GPU can run so, which takes sizes that are multiples of 16."""

    def suits(layer: Any) -> bool:
        is_linear = isinstance(layer, nnx.Linear | nnx.LinearGeneral) and follows_precision(layer)
        is_stock = is_linear and layer.dot_general in (None, jax.lax.dot_general)
        is_stacked = is_stock and layer.kernel.ndim != np.size(layer.in_features) + np.size(layer.out_features)
        return is_stock and not is_stacked and layer.kernel.shape[0] % 16 == layer.kernel.shape[-1] % 16 == 0

    return [path for path, layer in layers_by_path(model).items() if suits(layer)]


def measured_layers(job: Job) -> list[str]:
    """Those of `fp8_layers` that a gradient reaches. The others, such as a teacher's, would never get a scale."""

    def loss(amax: Arrays, variables: Variables, batch: Any) -> jax.Array:
        model = job.skeleton.merge(variables, jax.random.key(0))
        compute_in(model, "fp8")
        use_fp8(model, amax)
        return weighted_sums(job.losses(model, batch), job.task.loss_weights(batch))["total"]

    amax = recent_amax(first_histories(job.inspect(fp8_layers)))
    is_nested = re.search("e5m2|custom_lin", str(jax.make_jaxpr(loss)(amax, job.variables, job.batch)))
    require(not is_nested, "precision", "is fp8, which has no second derivative, and this loss needs one. Use bf16.")
    return sorted(amax.keys() - without_gradient(loss, amax, job.variables, job.batch))


def first_histories(paths: list[str]) -> Arrays:
    """Without a guess, the first step's gradients would all lie below what 8 bits can hold."""
    return {path: jnp.zeros((_HISTORY, 3)).at[-1, 2].set(1.0) for path in paths}


def recent_amax(histories: Arrays) -> Arrays:
    return {path: history.max(0) for path, history in histories.items()}


def with_observed(histories: Arrays, amax: Arrays) -> Arrays:
    return histories | {path: jnp.concatenate([new[None], histories[path][:-1]]) for path, new in amax.items()}


def use_fp8(model: nnx.Module, amax: Arrays) -> None:
    """Changes `model` in place."""
    layers = layers_by_path(model)
    for path, own in amax.items():
        layers[path].dot_general = nnx.data(_Product(own))
    if amax and callable(getattr(type(model), "head", None)):
        extend(model, _HeadIn16Bits)


class _Product(nnx.Module):
    def __init__(self, amax: jax.Array) -> None:
        self.amax = nnx.Variable(amax)

    def __call__(self, x: jax.Array, kernel: jax.Array, dimensions: Any, **options: Any) -> jax.Array:
        if _in_head.get():
            return jax.lax.dot_general(x, kernel, dimensions, **options)
        state: dict[str, Any] = {}
        for index, operand in enumerate(("lhs", "rhs", "grad")):
            state |= {f"{operand}_scale": jnp.ones(1), f"{operand}_amax_history": self.amax[index][None]}
        return fp8_scaled_dot_general(x, kernel, dimensions, None, x.dtype, quantize_compute_type=x.dtype, **state)


class _HeadIn16Bits(nnx.Module):
    """Logits need the precision. Their gradient is also taken chunk by chunk, which would add up the magnitudes."""

    def head(self, *args: Any, **options: Any) -> Any:
        token = _in_head.set(True)
        try:
            return super().head(*args, **options)  # type: ignore[misc]
        finally:
            _in_head.reset(token)
