"""Weight standardization: kernels with zero mean and unit variance (Qiao et al. 2019, arXiv:1903.10520)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.arguments import NonNegativeInt, checked
from ..core.model.job import Job
from ..core.model.modules import extend, layers_by_path
from ..core.step.method import Method, Stage
from ..layers.rewriting import in_call_order, trace_order
from ..layers.surgery import returns_copy
from ..utils.errors import ConfigError, warn

__all__ = ["StandardizedConv", "WeightStandardization", "apply_weight_standardization", "standardize_kernel"]


def standardize_kernel(kernel: jax.Array) -> jax.Array:
    """Gives each output channel, on the last axis, a mean of 0 and a variance of 1."""
    wide, axes = kernel.astype(jnp.promote_types(kernel.dtype, "float32")), tuple(range(kernel.ndim - 1))
    return ((wide - wide.mean(axes)) * jax.lax.rsqrt(wide.var(axes) + 1e-10)).astype(kernel.dtype)


class StandardizedConv(nnx.Conv):
    """Stores the raw kernel, and standardizes it on every call."""

    def __call__(self, *args: Any, **options: Any) -> jax.Array:
        layer = nnx.clone(self, variables=False)
        layer.kernel = nnx.Param(standardize_kernel(self.kernel[...]))
        return super(StandardizedConv, layer).__call__(*args, **options)


@returns_copy
@checked
def apply_weight_standardization(model: nnx.Module, n_last_layers_ignore: int = 0, *, sample: Any = None) -> nnx.Module:
    """A copy of `model` whose convolutions standardize their kernels.

    Args:
        sample: The model's input, or a tuple of them, which tells which convolutions run last.
    """
    return WeightStandardization(n_last_layers_ignore)._applied(model, lambda: trace_order(model, sample))


@dataclass(frozen=True)
class WeightStandardization(Method):
    """Normalises the kernels of convolutions."""

    n_last_layers_ignore: NonNegativeInt = 0

    stage = Stage.REWRITE + 70  # after every rewrite that builds convolutions
    by_hand = "jcomposer.functional.standardize_kernel on each convolution's kernel"

    def _applied(self, model: nnx.Module, order: Callable[[], Iterable[str]]) -> nnx.Module:
        model, spared = nnx.clone(model), self.n_last_layers_ignore
        convs = {path: layer for path, layer in layers_by_path(model).items() if isinstance(layer, nnx.Conv)}
        if 0 < len(convs) <= spared:
            warn(
                f"weight_standardization would skip all {len(convs)} convolutions of this model. "
                f"Try n_last_layers_ignore: {len(convs) // 2}."
            )
            return model
        chosen = in_call_order(convs, order())[:-spared] if convs and spared else convs
        plain = [convs[path] for path in chosen if not isinstance(convs[path], StandardizedConv)]
        if not plain:
            raise ConfigError("found nothing to change. The method looks for an nnx.Conv not yet standardized.")
        for conv in plain:
            extend(conv, StandardizedConv)
        return model

    def rewrite(self, model: nnx.Module, key: jax.Array, job: Job) -> nnx.Module:
        return self._applied(model, lambda: job.layers)
