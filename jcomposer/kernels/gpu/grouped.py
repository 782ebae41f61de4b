"""Products in which each block of rows has a matrix of its own, as in MegaBlocks (Gale et al. 2022).

`x` is (blocks, rows, features), `matrices` is (groups, inputs, outputs), and `owners` gives each block's group,
in ascending order.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from .calling import call, dot

__all__ = ["matrix_grads", "product"]

_TILE, _STEP = 128, 64
_BAND = 8  # tiles that run side by side, so that they share their operands in the cache


def product(x: jax.Array, matrices: jax.Array, owners: jax.Array, *, transposed: bool = False) -> jax.Array:
    """Each block times its group's matrix, or that matrix's transpose."""
    (blocks, rows, inputs), outputs = x.shape, matrices.shape[1 if transposed else 2]
    width, step, band = math.gcd(outputs, _TILE), math.gcd(inputs, _STEP), math.gcd(blocks, _BAND)

    def grouped_product(x: Any, matrices: Any, owners: Any, out: Any) -> None:
        block, columns = pl.program_id(2) * band + pl.program_id(0), pl.ds(pl.program_id(1) * width, width)
        owner = owners[block]

        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            inner = pl.ds(index * step, step)
            if transposed:
                return total + dot(x[block, :, inner], matrices[owner, columns, inner], (1, 1))
            return total + dot(x[block, :, inner], matrices[owner, inner, columns])

        total = jax.lax.fori_loop(0, inputs // step, add, jnp.zeros((rows, width), jnp.float32))
        out[block, :, columns] = total.astype(out.dtype)

    like, grid = jax.ShapeDtypeStruct((blocks, rows, outputs), x.dtype), (band, outputs // width, blocks // band)
    return call(grouped_product, x, matrices, owners, out_shape=like, grid=grid, warps=4, stages=3)


def matrix_grads(x: jax.Array, grad: jax.Array, owners: jax.Array, groups: int) -> jax.Array:
    """For each group, the sum of `x.T @ grad` over its blocks."""
    (_, rows, inputs), outputs = x.shape, grad.shape[2]
    height, width, step = math.gcd(inputs, _TILE), math.gcd(outputs, _TILE), math.gcd(rows, _STEP)
    bounds = jnp.sum(owners < jnp.arange(groups + 1)[:, None], 1) * (rows // step)

    def grouped_matrix_grads(x: Any, grad: Any, bounds: Any, out: Any) -> None:
        down, across = pl.ds(pl.program_id(0) * height, height), pl.ds(pl.program_id(1) * width, width)
        group = pl.program_id(2)

        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            return total + dot(x[index, :, down], grad[index, :, across], (0, 0))

        total = jax.lax.fori_loop(bounds[group], bounds[group + 1], add, jnp.zeros((height, width), jnp.float32))
        out[group, down, across] = total.astype(out.dtype)

    operands = x.reshape(-1, step, inputs), grad.reshape(-1, step, outputs), bounds
    like, grid = jax.ShapeDtypeStruct((groups, inputs, outputs), x.dtype), (inputs // height, outputs // width, groups)
    return call(grouped_matrix_grads, *operands, out_shape=like, grid=grid, warps=4, stages=3)
