"""Finds the rows that a product can skip, from their values alone, so that it is right for any model.

A batch of text has many. Padding and a shared prompt repeat rows, and the gradient at padding is zero.
"""

from collections.abc import Callable
from typing import Any

import jax

from .compiler import launch
from .language import INDEX, INT32, Span, Value, Variable, builder, even, external, lanes, loop, select, tasks, when
from .memory import U32, Ref, copy, scratch

__all__ = ["distinct_rows", "nonzero_rows", "repeat_rows"]

_SLOTS_A_ROW = 8  # in the table of hashes
_GOLDEN_RATIO = 0x9E3779B1  # Knuth's multiplier


def distinct_rows(x: jax.Array, rows: int) -> list[jax.Array]:
    """An order that has the distinct rows first, their count, and for each row the one of those that it equals."""
    return launch(_distinct, _indices(rows, 1, rows), x)


def nonzero_rows(x: jax.Array, y: jax.Array, rows: int) -> list[jax.Array]:
    """An order that has first the rows in which neither array is all zeros, and their count."""
    return launch(_nonzero, _indices(rows, 1), x, y)


def repeat_rows(x: jax.Array, sources: jax.Array) -> jax.Array:
    """`x[sources]`, in place."""
    return launch(_repeat, jax.ShapeDtypeStruct(x.shape, x.dtype), x, sources, in_place={0: 0})


def _indices(*sizes: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((size,), U32) for size in sizes]


def _distinct(order: Ref, count: Ref, sources: Ref, x: Ref) -> None:
    """A slot holds the last distinct row with its hash. A repeat that a collision hides is only computed again."""
    x, slots = x.reshape(len(order), -1), scratch(2 ** (_SLOTS_A_ROW * len(order)).bit_length(), dtype=U32)
    for slot in loop(len(slots)):
        slots[slot] = 0

    def is_distinct(row: Any) -> Value:
        slot = slots[_hash(x[row]) & len(slots) - 1]
        earlier = slot.read()
        is_new = ~_matches(x[row], lambda span: x[earlier, span].read()) | (row == 0)
        slot.write(source := select(is_new, row, earlier))
        sources[row] = source
        return is_new

    _partition(order, count, is_distinct)


def _nonzero(order: Ref, count: Ref, x: Ref, y: Ref) -> None:
    x, y = (each.reshape(len(order), -1) for each in (x, y))
    _partition(order, count, lambda row: ~(_matches(x[row], lambda _: 0) | _matches(y[row], lambda _: 0)))


def _repeat(x: Ref, same: Ref, sources: Ref) -> None:
    x = x.reshape(len(sources), -1)
    for (rows,) in tasks(even(len(x), max(2**17 // x.shape[1], 1))):
        for row in loop(rows):
            for _ in when((source := sources[row].read()) != row):
                copy(x[row], x[source])


def _partition(order: Ref, count: Ref, is_needed: Callable[[Any], Value]) -> None:
    needed = Variable(Value(INDEX(0)))
    for row in loop(len(order)):
        keeps = is_needed(row)
        order[select(keeps, needed.value, len(order) - 1 - (row - needed.value))] = row
        needed.value += select(keeps, 1, 0)
    count[0] = needed.value


def _matches(row: Ref, expected: Callable[[Span], Any]) -> Value:
    """Most rows differ in their first numbers, and are read no further."""

    def agrees(span: Span) -> Value:
        return _reduced("and", row[span].read() == expected(span))

    matches = Variable(agrees(next(iter(lanes(len(row))))))
    for _ in when(matches.value):
        for span in loop(lanes(len(row))):
            matches.value &= agrees(span)
    return matches.value


def _hash(row: Ref) -> Value:
    bits = (row[next(iter(lanes(len(row))))].read() + 0.0).bitcast(INT32)  # the sum turns -0 into 0
    return Value(builder().zext(_reduced("add", bits).llvm, INDEX)) * _GOLDEN_RATIO >> 32


def _reduced(operation: str, x: Value) -> Value:
    element = x.llvm.type.element
    return external(f"llvm.vector.reduce.{operation}.v{len(x)}{element}", element, x.llvm)
