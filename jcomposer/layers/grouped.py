"""A linear layer in which each row chooses one of several matrices, at a cost that does not depend on the choices."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core.model.layout import Layout
from ..kernels.gpu.validation import is_valid

__all__ = ["Blocks", "grouped_product", "has_kernel"]

_KERNEL_ROWS, _FEWEST_ROWS = 128, 16  # of a block
_PLAIN_BLOCKS = 4  # a group at an even load; so at most a fifth of the rows are padding


class Blocks(NamedTuple):
    """Rows sorted by their group, with each group padded to whole blocks.

    Attributes:
        rows: (blocks, block size). The row at each place, or one past the last.
        places: Where each row lies.
        owners: Each block's group.
    """

    rows: jax.Array
    places: jax.Array
    owners: jax.Array

    @classmethod
    def of(cls, choices: jax.Array, groups: int, *, fused: bool) -> "Blocks":
        total = len(choices)
        size = _KERNEL_ROWS if fused else max(math.ceil(total / groups / _PLAIN_BLOCKS), min(total, _FEWEST_ROWS))
        most = math.ceil(total / size) + min(groups, total) - (0 if fused else 1)
        ranks = jnp.cumsum(jax.nn.one_hot(choices, groups, dtype=jnp.int32), axis=0)
        counts = -(-ranks[-1] // size)
        ends = jnp.cumsum(counts)
        places = (ends - counts)[choices] * size + jnp.take_along_axis(ranks, choices[:, None], 1)[:, 0] - 1
        rows = jnp.full(most * size, total).at[places].set(jnp.arange(total), unique_indices=True)
        return cls(rows.reshape(most, size), places, jnp.sum(ends[:-1] <= jnp.arange(most)[:, None], 1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def grouped_product(owners: jax.Array, fused: bool, matrices: jax.Array, x: jax.Array) -> jax.Array:
    """Each block of `x` times its owner's matrix."""
    return _paths(fused)[0](x, matrices, owners)


def _forward(owners: jax.Array, fused: bool, matrices: jax.Array, x: jax.Array) -> Any:
    return _paths(fused)[0](x, matrices, owners), (owners, matrices, x)


def _backward(fused: bool, saved: Any, grad: jax.Array) -> Any:
    (owners, matrices, x), (product, matrix_grads) = saved, _paths(fused)
    return None, matrix_grads(x, grad, owners, len(matrices)), product(grad, matrices, owners, transposed=True)


grouped_product.defvjp(_forward, _backward)


def has_kernel(inputs: int, outputs: int, dtype: Any, layout: Layout) -> bool:
    """Whether the GPU's kernel takes such matrices and their transposes, and has matched the plain path."""
    if jnp.dtype(dtype).itemsize != 2 or inputs % 16 or outputs % 16:
        return False
    inputs, outputs = (3 * math.gcd(size, 128) for size in (inputs, outputs))
    owners = np.array([0, 0, 0, 2, 3, 3])

    def there_and_back(fused: bool, first: jax.Array, second: jax.Array, x: jax.Array) -> jax.Array:
        return grouped_product(owners, fused, second / 16, grouped_product(owners, fused, first / 16, x))

    fused, plain = (functools.partial(there_and_back, fused) for fused in (True, False))
    shapes = [(4, inputs, outputs), (4, outputs, inputs), (len(owners), _KERNEL_ROWS, inputs)]
    name = f"The experts' grouped product ({jnp.dtype(dtype)}{[inputs, outputs]})"
    return is_valid(name, fused, plain, shapes, dtype, layout.device, layout.compiler_options)


def _paths(fused: bool) -> tuple[Any, Any]:
    if not fused:
        return _product, _matrix_grads
    from ..kernels.gpu import grouped  # Pallas is slow to import

    return grouped.product, grouped.matrix_grads


def _product(x: jax.Array, matrices: jax.Array, owners: jax.Array, *, transposed: bool = False) -> jax.Array:
    subscripts = "ri,oi->ro" if transposed else "ri,io->ro"
    return jax.lax.map(lambda block: jnp.einsum(subscripts, block[0], matrices[block[1]]), (x, owners))


def _matrix_grads(x: jax.Array, grad: jax.Array, owners: jax.Array, groups: int) -> jax.Array:
    def add(total: jax.Array, block: Any) -> tuple[jax.Array, None]:
        rows, grad, owner = block
        summed = total[owner] + jnp.einsum("ri,ro->io", rows, grad, preferred_element_type=total.dtype)
        return jax.lax.dynamic_update_index_in_dim(total, summed, owner, 0), None

    zeros = jnp.zeros((groups, x.shape[-1], grad.shape[-1]), jnp.promote_types(x.dtype, jnp.float32))
    return jax.lax.scan(add, zeros, (x, grad, owners))[0].astype(x.dtype)
