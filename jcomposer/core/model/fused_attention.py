"""Attention as one GPU kernel: cuDNN's where it needs no mask, and otherwise jcomposer's own."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels.gpu.validation import is_valid
from ..task.batch import document_starts
from .layout import Layout

__all__ = ["FusedAttention", "valid_kernel"]

_HEADS = ("batch", None, "heads")
_TEST_LENGTH, _TEST_WINDOW = 320, 100  # several tiles, the last of them not full


@dataclass(frozen=True)
class FusedAttention:
    """A kind of attention, and the kernel for it. A query that sees no key gives zeros."""

    causal: bool
    window: int | None = None
    padded: bool = False
    packed: bool = False
    alibi: bool = False
    dropout: float = 0.0
    kernel: Literal["cuDNN", "Pallas"] = "Pallas"

    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        layout: Layout,
        *,
        present: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        slopes: np.ndarray | None = None,
        seeds: Sequence[jax.Array] = (),
    ) -> jax.Array:
        """Each device takes whole sequences for some of the heads. `seeds` are those of `Dropout.seeds`."""
        (rows, _, heads, _), groups, shards = query.shape, key.shape[2], layout.shards("heads")
        key, value = (jnp.broadcast_to(x, (rows, *x.shape[1:])) for x in (key, value))
        if groups % shards:  # a device needs the key heads of its own query heads
            split = math.lcm(groups, shards)
            key, value = (jnp.repeat(x, (heads if heads % split else split) // groups, axis=2) for x in (key, value))
        attend: Callable[..., jax.Array] = self._cudnn
        extras, axes = list[Any](), list[Any]()
        if self.kernel == "Pallas":
            present = None if present is None else jnp.broadcast_to(present != 0, key.shape[:2]).astype(jnp.int32)
            attend, extras = self._pallas, [*self._ranges(query, key, segment_ids), present, slopes, *seeds]
            axes = [*[("batch",)] * 3, ("heads",), *[("batch", "heads")] * len(seeds)]
        with jax.named_scope("causal_attention" if self.causal else "attention"):
            out = layout.per_device(attend, [_HEADS] * 3 + axes, _HEADS)(query, key, value, *extras)
        return out[:rows, :, :heads]

    def _cudnn(self, *operands: jax.Array) -> jax.Array:
        window = (self.window - 1, 0) if self.window else None
        return jax.nn.dot_product_attention(
            *operands, is_causal=self.causal, local_window_size=window, implementation="cudnn"
        )

    def _pallas(self, query: jax.Array, key: jax.Array, value: jax.Array, *pattern: Any) -> jax.Array:
        from ...kernels.gpu.flash import Pattern, flash_attention  # Pallas is slow to import

        return flash_attention(query, key, value, Pattern(*pattern), self.dropout)

    def _ranges(self, query: jax.Array, key: jax.Array, segment_ids: jax.Array | None) -> list[jax.Array]:
        """The first key that each query sees, and the one after its last."""
        at, keys = jnp.arange(query.shape[1]), key.shape[1]
        first: Any = 0 if segment_ids is None else document_starts(segment_ids)
        end: Any = keys if segment_ids is None else keys - document_starts(segment_ids[:, ::-1])[:, ::-1]
        first = jnp.maximum(first, at + 1 - self.window) if self.window else first
        end = jnp.minimum(end, at + 1) if self.causal else end
        return [jnp.broadcast_to(x, query.shape[:2]).astype(jnp.int32) for x in (first, end)]


def valid_kernel(
    form: FusedAttention,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    layout: Layout,
    fused: Callable[..., jax.Array],
    plain: Callable[..., jax.Array],
) -> FusedAttention | None:
    """`form` with the first kernel that takes such operands, and with which `fused` matches `plain` on a small input.

    Both are called as `(form, query, key, value, present=, segment_ids=)`.
    """
    if not (query.ndim == 4 and query.dtype == key.dtype == value.dtype and query.dtype.itemsize == 2):
        return None
    (_, queries, heads, size), (_, keys, groups, _) = query.shape, key.shape
    if len(query) < len(key) or size != value.shape[-1] or size > 256 or keys == 1 or (form.causal and queries != keys):
        return None
    # cuDNN refuses odd lengths under a gradient, and some of its versions take a window only in whole tiles.
    is_even = queries % 2 == 0 and keys % (64 if form.window else 2) == 0
    suits_cudnn = form == FusedAttention(form.causal, form.window) and is_even and size % 8 == 0 and size <= 128

    queries, keys = (min(length, _TEST_LENGTH + length % 2) for length in (queries, keys))
    shapes = [(2, queries, 2 * heads // groups, size), *[(2, keys, 2, size)] * 2]
    at = np.tile(np.arange(keys), (2, 1))
    rows = {
        "present": (at % 7 != 5) & (at < [[keys], [keys * 0.95]]) if form.padded else None,
        "segment_ids": at // np.array([[147], [70]]) if form.packed else None,
    }
    for kernel in ("cuDNN", "Pallas") if suits_cudnn else ("Pallas",):
        chosen = dataclasses.replace(form, kernel=kernel)
        small = dataclasses.replace(chosen, window=form.window and min(form.window, _TEST_WINDOW))
        traits = [name for name, trait in vars(form).items() if trait and name != "kernel"]
        name = f"{kernel}'s attention ({', '.join([*traits, f'{query.dtype}{list(shapes[0][1:])}', f'{keys} keys'])})"
        paths = [functools.partial(_where_present, path, small, **rows) for path in (fused, plain)]
        if is_valid(name, paths[0], paths[1], shapes, query.dtype, layout.device, layout.compiler_options):
            return chosen
    return None


def _where_present(
    path: Callable[..., jax.Array], form: FusedAttention, *operands: jax.Array, **rows: Any
) -> jax.Array:
    """A query at padding may see no key. The paths differ there, and nothing reads the result."""
    out, present = path(form, *operands, **rows), rows["present"]
    return out if present is None or present.shape != out.shape[:2] else out * present[..., None, None]
