"""Layer norm and group norm that read and write 16 bits, where mixed precision would keep them in float32."""

from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from ..core.arguments import checked
from ..core.model.job import Job
from ..core.model.precision import COMPUTE_TYPES, resolve_precision
from ..core.step.method import Method, Stage
from ..layers.surgery import replace_layers, returns_copy
from ..utils.errors import require, warn

__all__ = [
    "LowPrecisionGroupNorm",
    "LowPrecisionLayerNorm",
    "apply_low_precision_groupnorm",
    "apply_low_precision_layernorm",
]


@returns_copy
@checked
def apply_low_precision_layernorm(model: nnx.Module, precision: str = "bf16") -> nnx.Module:
    """A copy of `model` whose layer and RMS norms compute in `precision`. Weights and statistics stay in float32."""
    return _lowered(model, precision, nnx.LayerNorm, nnx.RMSNorm)


@returns_copy
@checked
def apply_low_precision_groupnorm(model: nnx.Module, precision: str = "bf16") -> nnx.Module:
    """A copy of `model` whose group norms compute in `precision`. Weights and statistics stay in float32."""
    return _lowered(model, precision, nnx.GroupNorm)


def _lowered(model: nnx.Module, precision: str, *kinds: Any) -> nnx.Module:
    resolved = resolve_precision(precision, jax.local_devices()[0])
    if resolved == "fp32":
        warn(f"low_precision_{kinds[0].__name__.lower()} changes nothing under fp32. Try precision: bf16.")
        return nnx.clone(model)

    def lowered(path: str, layer: Any) -> nnx.Module | None:
        if not isinstance(layer, kinds):
            return None
        layer.dtype = COMPUTE_TYPES[resolved]
        return layer

    return replace_layers(model, lowered, looking_for=" or ".join(f"an nnx.{kind.__name__}" for kind in kinds))


@dataclass(frozen=True)
class _LowPrecisionNorm(Method):
    apply_at: str = "init"  # Composer's three choices come to the same here, since no weight changes

    stage = Stage.REWRITE + 90  # after every rewrite that builds norms

    def __post_init__(self) -> None:
        known = self.apply_at.lower() in ("init", "before_load", "after_load")
        require(known, "apply_at", "must be 'init', 'before_load' or 'after_load'.")


@dataclass(frozen=True)
class LowPrecisionLayerNorm(_LowPrecisionNorm):
    """Keeps layer and RMS norms in the run's 16-bit type."""

    name = "low_precision_layernorm"
    by_hand = "LayerNorm(dtype=jnp.bfloat16)"

    def rewrite(self, model: nnx.Module, key: jax.Array, job: Job) -> nnx.Module:
        return apply_low_precision_layernorm(model, job.precision)


@dataclass(frozen=True)
class LowPrecisionGroupNorm(_LowPrecisionNorm):
    """Keeps group norms in the run's 16-bit type."""

    name = "low_precision_groupnorm"
    by_hand = "GroupNorm(dtype=jnp.bfloat16)"

    def rewrite(self, model: nnx.Module, key: jax.Array, job: Job) -> nnx.Module:
        return apply_low_precision_groupnorm(model, job.precision)
