"""The gradient of a batch, summed over its microbatches in a scan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..model.layout import Layout
from ..model.variables import Arrays
from ..task.batch import Batch, count_rows, split_microbatches

__all__ = ["Forward", "accumulate"]


class Forward(NamedTuple):
    """What a forward pass leaves behind: shares of the batch's metrics, the new buffers, and fp8's magnitudes."""

    metrics: Arrays
    buffers: Arrays
    amax: Arrays | None = None


Objective = Callable[[Arrays, Arrays, Arrays, Batch, jax.Array], tuple[jax.Array, Forward]]


def accumulate(
    objective: Objective, params: Arrays, amax: Arrays, buffers: Arrays, batch: Batch, count: int, layout: Layout
) -> tuple[Forward, Arrays]:
    """Adds up `objective(params, amax, buffers, microbatch, index)`'s metrics and gradients.

    Buffers pass from one microbatch to the next, as batch-norm statistics do in Composer.
    """

    def differentiate(buffers: Arrays, microbatch: Batch, index: jax.Array) -> tuple[Forward, Arrays]:
        inputs = buffers, layout.split_inputs(microbatch), index
        (grads, observed), forward = jax.grad(objective, (0, 1), has_aux=True)(params, amax, *inputs)
        return forward._replace(amax=observed), layout.scatter(grads)

    def add(carry: tuple[Arrays, Arrays], inputs: Any) -> tuple[tuple[Arrays, Arrays], Any]:
        buffers, total = carry
        forward, grads = differentiate(buffers, *inputs)
        return (forward.buffers, jax.tree.map(jnp.add, total, grads)), (forward.metrics, forward.amax)

    if count == 1:
        return differentiate(buffers, batch, jnp.int32(0))

    # Sums are kept in float32 even where the weights are not.
    total = layout.scatter(
        {name: jnp.zeros_like(p, jnp.promote_types(p.dtype, "float32")) for name, p in params.items()}
    )
    shares, first = [], 0
    for stack in split_microbatches(batch, count):
        indices = first + jnp.arange(count_rows(stack))
        (buffers, total), share = jax.lax.scan(add, (buffers, total), (stack, indices))
        shares.append(share)
        first += len(indices)
    metrics, observed = jax.tree.map(lambda *parts: jnp.concatenate(parts), *shares)
    forward = Forward(jax.tree.map(jnp.sum, metrics), buffers, {path: x.max(0) for path, x in observed.items()})
    return forward, {name: total[name].astype(p.dtype) for name, p in params.items()}
