"""cuDNN's fused attention, swapped into the step's private copy of any model. A CPU has `kernels/` instead."""

from typing import Any

import jax
from flax import nnx

from .layout import Layout

__all__ = ["fits_cudnn", "use_fast_paths"]


def use_fast_paths(model: nnx.Module, layout: Layout) -> None:
    """Changes `model` in place. A kernel that the user chose themselves is left alone."""
    if not _has_fused_attention(layout.device):
        return
    layer: Any
    for _, layer in nnx.iter_modules(model):
        if getattr(layer, "attention_fn", None) is nnx.dot_product_attention:
            layer.attention_fn = _fused_attention
        if hasattr(layer, "use_cudnn"):
            layer.use_cudnn = True


def fits_cudnn(query: jax.Array, key: jax.Array, value: jax.Array) -> bool:
    """Whether cuDNN's fused attention takes these types and shapes, on every GPU that has it."""
    alike = query.dtype == key.dtype == value.dtype and query.shape[-1] == value.shape[-1]
    head_size = query.shape[-1]
    return alike and query.ndim == 4 and query.dtype.itemsize == 2 and head_size % 8 == 0 and head_size <= 128


def _has_fused_attention(device: Any) -> bool:
    """cuDNN's flash attention needs an NVIDIA GPU from Ampere on."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "gpu" and major.isdigit() and int(major) >= 8


def _fused_attention(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
    """`nnx.dot_product_attention`, through cuDNN where that computes the same thing."""
    drops = options.get("dropout_rate", 0.0) > 0 and not options.get("deterministic", False)
    needs_weights = drops or any(options.get(name) is not None for name in ("mask", "bias", "module"))
    if needs_weights or not fits_cudnn(query, key, value):
        return nnx.dot_product_attention(query, key, value, **options)
    causal = options.get("is_causal", False)
    return jax.nn.dot_product_attention(query, key, value, is_causal=causal, implementation="cudnn")
