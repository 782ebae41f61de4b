"""Mixed precision: weights stay in float32, and layers compute in 16 bits."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from ...utils.errors import ConfigError, suggest

__all__ = [
    "COMPUTE_TYPES",
    "LossScale",
    "Precision",
    "compute_in",
    "follows_precision",
    "resolve_precision",
    "storage_type",
]

Precision = Literal["fp32", "bf16", "fp16", "fp8"]

_SPELLINGS: dict[str, Precision] = {
    "fp32": "fp32",
    "bf16": "bf16",
    "fp16": "fp16",
    "fp8": "fp8",
    "amp_fp8": "fp8",
    "amp_bf16": "bf16",
    "amp_fp16": "fp16",
    "amp": "fp16",
}
COMPUTE_TYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16, "fp8": jnp.bfloat16}
_KEPT_IN_FLOAT32 = (nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)
_CLEAN_STEPS_TO_GROW = 2000


def resolve_precision(precision: str, device: Any) -> Precision:
    """`auto` is bf16 where the device has it in hardware, fp16 on older tensor cores, else fp32."""
    if precision in _SPELLINGS:
        return _SPELLINGS[precision]
    if precision != "auto":
        raise ConfigError(f"{precision!r} is unknown. {suggest(precision, ['auto', *_SPELLINGS])}", ("precision",))
    if device.platform == "gpu":
        major = str(device.compute_capability).partition(".")[0]
        if major.isdigit() and int(major) < 8:
            return "fp16" if major == "7" else "fp32"
    return "fp32" if device.platform == "cpu" else "bf16"


def storage_type(precision: Precision) -> Literal["fp32", "bf16"]:
    """For what can be kept in bf16 where the run computes in it anyway. float16 has too small a range."""
    return "bf16" if COMPUTE_TYPES[precision] == jnp.bfloat16 else "fp32"


def follows_precision(layer: nnx.Module) -> bool:
    """Flax layers leave `dtype` at None to say that the caller decides."""
    return getattr(layer, "dtype", True) is None and not isinstance(layer, _KEPT_IN_FLOAT32)


def compute_in(model: nnx.Module, precision: Precision) -> None:
    """Sets the layers' compute type, in place. Inputs are cast only where such a layer reads them."""
    if precision == "fp32":
        return
    layer: Any
    for _, layer in nnx.iter_modules(model):
        if follows_precision(layer):
            layer.dtype = COMPUTE_TYPES[precision]
            if isinstance(layer, nnx.BatchNorm):
                layer.promote_dtype = _uncast  # or Flax would round the running statistics


def _uncast(arrays: Any, /, **options: Any) -> Any:
    return arrays


class LossScale(NamedTuple):
    """Dynamic loss scaling for fp16, with PyTorch's constants."""

    scale: jax.Array
    clean_steps: jax.Array

    @classmethod
    def initial(cls) -> "LossScale":
        return cls(jnp.float32(2**16), jnp.int32(0))

    def adjusted(self, finite: jax.Array) -> "LossScale":
        """Halved after an overflow, and doubled after enough steps without one."""
        clean_steps = jnp.where(finite, self.clean_steps + 1, 0)
        grows = clean_steps == _CLEAN_STEPS_TO_GROW
        factor = jnp.where(finite, jnp.where(grows, 2.0, 1.0), 0.5)
        return LossScale(jnp.minimum(self.scale * factor, 2.0**64), jnp.where(grows, 0, clean_steps))
