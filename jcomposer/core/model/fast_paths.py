"""A GPU's fused kernels, swapped into the step's private copy of any model. A CPU's are swapped in as it is lowered."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import jax
from flax import nnx

from .fused_attention import FusedAttention, valid_kernel
from .layout import Layout, Sharded

__all__ = ["has_gpu_kernels", "use_fast_paths"]


def has_gpu_kernels(device: Any) -> bool:
    """They need an NVIDIA GPU from Ampere on."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "gpu" and major.isdigit() and int(major) >= 8


def use_fast_paths(model: nnx.Module, layout: Layout) -> None:
    """Changes `model` in place. A kernel that the user chose themselves is left alone."""
    if not has_gpu_kernels(layout.device):
        return
    attend = functools.partial(_dot_product_attention, layout)
    layer: Any
    for _, layer in nnx.iter_modules(model):
        if getattr(layer, "attention_fn", None) is nnx.dot_product_attention:
            layer.attention_fn = attend
        if isinstance(layer, Sharded):
            layer.gpu_kernels = True
        is_built_in = type(layer).__module__.startswith("jcomposer.")  # and so calls it with an array alone
        if is_built_in and isinstance(getattr(layer, "act_fn", None), FunctionType | functools.partial):
            layer.act_fn = _recomputed(layer.act_fn)


@functools.cache  # so that equal blocks stay equal
def _recomputed(activation: Callable[..., Any]) -> Any:
    """It costs less to compute again than its intermediates cost to keep."""
    return jax.checkpoint(activation)


def _dot_product_attention(layout: Layout, query: Any, key: Any, value: Any, *more: Any, **options: Any) -> jax.Array:
    """`nnx.dot_product_attention`, fused where it has no bias, no dropout, and no mask but one over the keys."""
    mask, causal = options.get("mask"), options.get("is_causal", False)
    drops = options.get("dropout_rate", 0.0) > 0 and not options.get("deterministic", False)
    is_simple = not (more or drops) and options.get("bias") is None and options.get("module") is None
    if is_simple and (mask is None or (mask.ndim == 4 and mask.shape[1:3] == (1, 1))):

        def plain(form: FusedAttention, *operands: Any, present: Any, segment_ids: None) -> jax.Array:
            query, key, value = operands
            mask = None if present is None else present[:, None, None, :]
            return nnx.dot_product_attention(query, key, value, mask=mask, is_causal=causal)

        def fused(form: FusedAttention, *operands: Any, present: Any, segment_ids: None) -> jax.Array:
            query, key, value = operands
            return form(query, key, value, Layout.single(), present=present)

        form = FusedAttention(causal=causal, padded=mask is not None)
        if kernel := valid_kernel(form, query, key, value, layout, fused, plain):
            present = None if mask is None else mask[:, 0, 0]
            return kernel(query, key, value, layout, present=present)
    with jax.named_scope("plain_attention"):
        return nnx.dot_product_attention(query, key, value, *more, **options)
