"""Matrix products: the one inside a kernel, which every convolution comes down to, and a kernel of its own."""

import dataclasses
import functools
import math
from typing import Any

import jax
from llvmlite import ir

from . import processor
from .compiler import launch
from .language import (
    BFLOAT,
    FLOAT,
    INT32,
    Blocks,
    Value,
    Variable,
    builder,
    even,
    external,
    fma,
    lanes,
    loop,
    tasks,
    vector,
    when,
)
from .memory import BF16, F32, Ref, copied, copy, scratch, staggered
from .repeats import distinct_rows, nonzero_rows, repeat_rows

__all__ = ["dot", "matmul", "panels", "parts_of_sum", "total"]

_DEPTH = 256  # of a panel of `b`, which then stays in the nearest caches
_ROWS, _COLUMNS = 192, 512  # of a task's share of a product
_TASKS, _TERMS = 32, 1024  # a sum is cut until there are this many tasks, or its parts are this short
_LEAST_WEIGHTS = 100_000  # in a product whose rows are worth looking at first


def matmul(c: Ref, a: Ref, b: Ref, add: Value | bool = False) -> None:
    """`c = a @ b`, or `c += a @ b`. `c` is float32, and `a` and `b` may be transposed."""
    paired = a.dtype == b.dtype == BF16 and processor.host().multiplies_bf16 and len(b) % 2 == 0
    for depth in loop(even(len(b), _DEPTH * (1 + paired), 2)):
        left = _pairs(a[:, depth].T).T if paired else _floats(a[:, depth])
        terms = (b[depth].rows_needed + paired) // (1 + paired)
        for columns in loop(panels(b.shape[1])):
            right = _pairs(b[depth, columns]) if paired else b[depth, columns]
            blocks = even(len(a), _tile_rows(columns.size))
            is_dense = right.strides[0] == columns.size * F32.itemsize and right.dtype == F32
            if right.taken or not right.is_row_major or (len(blocks) > 2 and not is_dense):
                right = copied(right)
            for rows in loop(blocks):
                for _ in when(a[rows].rows_needed > 0):
                    adds = add | (depth.start > 0)
                    _tile(c[rows, columns], left[rows], right, terms, adds, _dot_pairs if paired else fma)


def panels(columns: int) -> Blocks:
    """The widths of the register tile."""
    host = processor.host()
    return even(columns, host.registers // 8 * host.lanes, host.lanes)


def _tile_rows(columns: int) -> int:
    """As many as leave registers for a row of `b`, and for a number from `a`."""
    vectors = len(lanes(columns))
    return min((processor.host().registers - vectors - 1) // vectors, 16)


def _tile(c: Ref, a: Ref, b: Ref, terms: Value | int, add: Value | bool, multiply_add: Any) -> None:
    spans, lefts = list(lanes(c.shape[1])), [a[row] for row in range(len(c))]
    sums = {(row, span): Variable(vector(0)) for row in range(len(c)) for span in spans}
    for _ in when(add):
        for place, held in sums.items():
            held.value = c[place].read()
    for k in loop(terms):
        factors = {span: b[k, span].read() for span in spans}
        for row, left in enumerate(lefts):
            number = vector(left[k].read())
            for span in spans:
                sums[row, span].value = multiply_add(number, factors[span], sums[row, span].value)
    for place, held in sums.items():
        c[place] = held.value


def _floats(x: Ref) -> Ref:
    return x if x.dtype == F32 else copied(x) if x.is_row_major else copied(x.T).T


def _pairs(x: Ref) -> Ref:
    """Each two rows of bfloat16 as one row of 32-bit words, which is how the processor multiplies them."""
    rows, columns = len(x) // 2, x.shape[1]
    if x.T.is_row_major:
        return dataclasses.replace(x, dtype=F32, shape=(rows, columns), strides=(F32.itemsize, x.strides[1]))
    words = scratch(rows, columns)
    for row in loop(rows):
        for span in loop(lanes(columns)):
            low, high = (x[2 * row + i, span].read().bitcast(INT32) for i in range(2))
            words[row, span] = (low >> 16 & 0xFFFF | high).bitcast(FLOAT)
    return words


def _dot_pairs(a: Value, b: Value, c: Value) -> Value:
    halves = (builder().bitcast(x.llvm, ir.VectorType(BFLOAT, 32)) for x in (a, b))
    return external("llvm.x86.avx512bf16.dpbf16ps.512", c.llvm.type, c.llvm, *halves)


def dot(a: jax.Array, b: jax.Array, sizes: tuple[int, ...], transposed: tuple[bool, bool], like: Any) -> jax.Array:
    """`a @ b`, for `sizes` of (batch, rows, depth, columns). Each is read as such matrices, or as their transposes."""
    batch, rows, depth, columns = sizes
    blocks = _shares(batch, rows, depth, columns)
    parts = parts_of_sum(depth, math.prod([batch, *map(len, blocks)]))

    def product(*order: jax.Array) -> jax.Array:
        run = functools.partial(launch, _dot, transposed=transposed, grid=(parts, *blocks))
        if len(parts) == 1:
            return run(jax.ShapeDtypeStruct(like.shape, like.dtype), a, b, *order)
        return total(run(jax.ShapeDtypeStruct((len(parts), *like.shape), F32), a, b, *order), like.dtype)

    if batch == 1 and not transposed[0] and depth * columns >= _LEAST_WEIGHTS:
        *order, sources = distinct_rows(a, rows)
        return repeat_rows(product(*order), sources)
    if batch == 1 and transposed == (True, False) and rows * columns >= _LEAST_WEIGHTS:
        return product(*nonzero_rows(a, b, depth))
    return product()


def _shares(batch: int, rows: int, depth: int, columns: int) -> tuple[Blocks, Blocks]:
    """Large, to use each number often, but halved until there are tasks for a few threads."""
    tall, wide = even(rows, max(_ROWS, 2**20 // (depth * columns)), 6), even(columns, _COLUMNS, 64)
    while batch * len(tall) * len(wide) * -(-depth // _TERMS) < 4 and max(tall.size, wide.size) > 64:
        is_tall = tall.size > wide.size
        tall, wide = (even(rows, tall.size // 2 + 5, 6), wide) if is_tall else (tall, even(columns, wide.size // 2, 64))
    return tall, wide


def _dot(c: Ref, a: Ref, b: Ref, *order: Ref, transposed: tuple[bool, bool], grid: tuple[Blocks, ...]) -> None:
    """An `order` is that of the rows of `a` as it is stored, and how many of them are needed."""
    parts, tall, wide = grid
    a = a.reshape(-1, parts.total, tall.total).T if transposed[0] else a.reshape(-1, tall.total, parts.total)
    b = b.reshape(-1, wide.total, parts.total).T if transposed[1] else b.reshape(-1, parts.total, wide.total)
    c = c.reshape(len(parts), -1, tall.total, wide.total)
    for index, part, rows, columns in tasks(len(a), *grid):
        out, left, right = c[part.start // parts.size, index], a[index], b[index]
        if order:
            take = functools.partial(Ref.take, indices=order[0], needed=order[1][0].read())
            out, left, right = (out, take(left.T).T, take(right)) if transposed[0] else (take(out), take(left), right)
        for _ in when(left[rows].rows_needed > 0):
            _block(out[rows, columns], left[rows, part], right[part, columns], is_part=rows.size < tall.total)


def _block(c: Ref, a: Ref, b: Ref, *, is_part: bool) -> None:
    sums = c if c.dtype == F32 else staggered(*c.shape)
    for depth in loop(even(len(b), _DEPTH * F32.itemsize // a.dtype.itemsize, 2)):
        for _ in when((depth.start == 0) | (b[depth].rows_needed > 0)):
            left = a[:, depth]
            if not left.is_row_major and left.dtype == F32 and (is_part or left.taken):
                copy(near := staggered(depth.size, len(a)), left.T)
                left = near.T
            matmul(sums, left, b[depth], depth.start > 0)
    if sums is not c:
        copy(c, sums)


def parts_of_sum(terms: int, other_tasks: int, least: int = _TERMS) -> Blocks:
    """Where outputs are few, their terms are shared among tasks too. Shapes alone decide, so the bits never vary."""
    return even(terms, max(least, -(-terms * other_tasks // _TASKS)), 2)


def total(parts: jax.Array, dtype: Any) -> jax.Array:
    """The sum over the first axis, in order."""
    if len(parts) == 1:
        return parts.reshape(parts.shape[1:]).astype(dtype)
    return launch(_total, jax.ShapeDtypeStruct(parts.shape[1:], dtype), parts)


def _total(result: Ref, parts: Ref) -> None:
    result, parts = result.reshape(-1), parts.reshape(len(parts), -1)
    for (share,) in tasks(even(len(result), 2**16 // len(parts), 256)):
        sums = copied(parts[0, share])
        for part in loop(len(parts) - 1):
            for span in loop(lanes(share.size)):
                sums[span] = sums[span].read() + parts[part + 1, share][span].read()
        copy(result[share], sums)
