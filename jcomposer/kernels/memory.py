"""Strided views of memory, indexed as NumPy's are. Every load and store of a kernel goes through one."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from . import processor
from .language import (
    BFLOAT,
    BOOL,
    FLOAT,
    INDEX,
    INT32,
    Span,
    Value,
    alike,
    all_of,
    builder,
    external,
    lanes,
    loop,
    select,
    shuffle,
    trace,
    vector,
    when,
)

__all__ = ["BF16", "F32", "U32", "Ref", "clear", "copied", "copy", "rounded", "scratch"]

F32, BF16, U32, PRED = map(np.dtype, (np.float32, jnp.bfloat16, np.uint32, bool))
CACHE_LINE = 64

_BYTE = ir.IntType(8)
_STORED = {F32: FLOAT, BF16: ir.IntType(16), U32: INT32, PRED: _BYTE}


class _Taken(NamedTuple):
    axis: int
    indices: "Ref"
    needed: Value


@dataclass(frozen=True)
class Ref:
    """A view. One of no axes reads as a scalar, and one of a register's length or less as a vector.

    Attributes:
        strides: In bytes.
        padding: The axes that may be indexed out of range. There, reads give a fill and writes are dropped.
        inside: Whether the indices taken so far on such axes are in range.
        taken: The axis that is read through a table of indices, if there is one.
    """

    pointer: ir.Value
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: frozenset[int] = frozenset()
    inside: Any = True
    taken: _Taken | None = None

    @classmethod
    def dense(cls, pointer: ir.Value, dtype: Any, shape: tuple[int, ...]) -> "Ref":
        dtype = np.dtype(dtype)
        return cls(pointer, dtype, shape, tuple(dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape))))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Ref":
        indices = list(key) if type(key) is tuple else [key]
        indices += [slice(None)] * (len(self.shape) - len(indices))
        offset, inside, taken, kept = 0, self.inside, None, list[Any]()
        for axis, (index, length, stride) in enumerate(zip(indices, self.shape, self.strides, strict=True)):
            if self.taken and axis == self.taken.axis:
                if isinstance(index, slice | Span):
                    span = index if isinstance(index, Span) else Span(0, length)
                    taken = _Taken(len(kept), self.taken.indices[span], self.taken.needed - span.start)
                    kept.append((span.size, stride, False))
                else:
                    offset = offset + self.taken.indices[index].read() * stride
                continue
            if isinstance(index, slice):
                kept.append((length, stride, axis in self.padding))
                continue
            start, size = index if isinstance(index, Span) else (index, 1)
            kept += [(size, stride, False)] * isinstance(index, Span)
            offset = offset + start * stride
            if axis in self.padding:
                inside = all_of(inside, _fits(start, size, length))
            elif trace().checks_bounds:
                _require(_fits(start, size, length))
        pointer = builder().gep(self.pointer, alike(offset), source_etype=_BYTE)
        shape, strides, padded = zip(*kept, strict=True) if kept else ((), (), ())
        return Ref(pointer, self.dtype, shape, strides, frozenset(np.flatnonzero(padded).tolist()), inside, taken)

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].write(value)

    def read(self, fill: float = 0.0) -> Value:
        """As float32, as booleans, or as one index. Lanes past the view's end repeat its first."""
        if self.inside is False:
            return vector(fill)
        pointer = self.pointer if self.inside is True else builder().select(self.inside.llvm, self.pointer, _zeros())
        value = Value(builder().load(pointer, align=1, typ=self._stored_type))
        if self.dtype == U32:
            return Value(builder().zext(value.llvm, INDEX))
        if self.shape:
            picks = [lane if lane < len(self) else 0 for lane in range(processor.host().lanes)]
            value = _widened(value if len(self) == len(picks) else shuffle(value, value, picks), self.dtype)
        return value if self.inside is True or fill == 0 else select(self.inside, value, fill)

    def write(self, value: Value) -> None:
        for _ in when(self.inside):
            stored = _narrowed(value, self.dtype)
            if stored.llvm.type != self._stored_type:
                stored = shuffle(stored, stored, list(range(len(self))))
            builder().store(stored.llvm, self.pointer, align=1)

    def prefetch(self) -> None:
        """Asks for a view's memory ahead of time. That cannot fault, so the view may lie anywhere."""
        if len(self.shape) > 1:
            for row in loop(len(self)):
                self[row].prefetch()
            return
        for offset in range(0, len(self) * self.dtype.itemsize, CACHE_LINE):
            line = builder().gep(self.pointer, alike(offset), source_etype=_BYTE)
            external(
                "llvm.prefetch.p0", ir.VoidType(), line, INT32(0), INT32(3), INT32(1)
            )  # to read, into the nearest cache

    def padded(self, *axes: int) -> "Ref":
        return dataclasses.replace(self, padding=frozenset(axes))

    def take(self, indices: "Ref", needed: Value) -> "Ref":
        """Its rows in another order, of which only the first so many are `needed`. The rest may be skipped."""
        assert len(indices) == len(self) and not self.taken
        return dataclasses.replace(self, taken=_Taken(0, indices, needed))

    @property
    def rows_needed(self) -> Any:
        if not self.taken or self.taken.axis:
            return len(self)
        return select(self.taken.needed < len(self), self.taken.needed, len(self))

    def swapaxes(self, first: int, second: int) -> "Ref":
        assert not self.padding
        order = list(range(len(self.shape)))
        order[first], order[second] = order[second], order[first]
        shape, strides = (tuple(each[axis] for axis in order) for each in (self.shape, self.strides))
        taken = self.taken and self.taken._replace(axis=order[self.taken.axis])
        return dataclasses.replace(self, shape=shape, strides=strides, taken=taken)

    @property
    def T(self) -> "Ref":
        return self.swapaxes(-1, -2)

    def reshape(self, *shape: int) -> "Ref":
        """NumPy works out the strides, on a view that is never read, and refuses if it would have to copy."""
        assert not self.padding and not self.taken
        like = np.lib.stride_tricks.as_strided(np.empty(1, self.dtype), self.shape, self.strides)
        like = like.reshape(shape, copy=False)
        return dataclasses.replace(self, shape=like.shape, strides=like.strides)

    @property
    def is_row_major(self) -> bool:
        is_scattered = self.taken and self.taken.axis == len(self.shape) - 1
        return not is_scattered and (self.shape[-1] == 1 or self.strides[-1] == self.dtype.itemsize)

    @property
    def _stored_type(self) -> ir.Type:
        if not self.shape:
            assert self.dtype in (F32, U32)
            return _STORED[self.dtype]
        assert len(self.shape) == 1 and self.is_row_major and len(self) <= processor.host().lanes
        return ir.VectorType(_STORED[self.dtype], len(self))


def scratch(*shape: int, dtype: Any = F32) -> Ref:
    """Memory of the thread's own, which holds anything at first."""
    current = trace()
    pointer = builder().gep(current.scratch, alike(current.scratch_used), source_etype=_BYTE)
    current.scratch_used += -(-math.prod(shape) * np.dtype(dtype).itemsize // CACHE_LINE) * CACHE_LINE
    current.scratch_peak = max(current.scratch_peak, current.scratch_used)
    return Ref.dense(pointer, dtype, shape)


def staggered(rows: int, columns: int, dtype: Any = F32) -> Ref:
    """A scratch matrix whose rows are an odd number of cache lines apart, so that a column uses all of the cache."""
    line = CACHE_LINE // np.dtype(dtype).itemsize
    return scratch(rows, (-(-columns // line) | 1) * line, dtype=dtype)[:, Span(0, columns)]


def clear(target: Ref) -> None:
    if len(target.shape) > 1:
        for row in loop(len(target)):
            clear(target[row])
    else:
        for span in loop(lanes(len(target))):
            target[span] = vector(0)


def copy(target: Ref, source: Ref) -> None:
    """Between any types. The source's last two axes may be transposed."""
    assert target.shape == source.shape
    if len(target.shape) == 1:
        spans = lanes(len(target))
        for span in spans if len(spans) <= 2 else loop(spans):
            target[span] = source[span].read()
    elif len(target.shape) > 2 or source.is_row_major:
        for row in loop(source.rows_needed):
            copy(target[row], source[row])
    else:
        for columns in loop(lanes(target.shape[1])):
            for rows in loop(lanes(len(target))):
                square = _transposed([source[rows, columns.start + i].read() for i in range(columns.size)])
                for i in range(rows.size):
                    target[rows.start + i, columns] = square[i]


def copied(source: Ref, dtype: Any = F32) -> Ref:
    copy(target := scratch(*source.shape, dtype=dtype), source)
    return target


def rounded(x: Value) -> Value:
    """The nearest bfloat16, with ties to even, still as a float32."""
    return _widened(_narrowed(x, BF16), BF16)


def _transposed(rows: list[Value]) -> list[Value]:
    """Each round of interleaving moves one bit of a lane's index to its row's."""
    count = processor.host().lanes
    half, rows = count // 2, rows + rows[:1] * (count - len(rows))
    halves = [[start + lane // 2 + lane % 2 * count for lane in range(count)] for start in (0, half)]
    for _ in range(count.bit_length() - 1):
        rows = [shuffle(rows[i], rows[i + half], picks) for i in range(half) for picks in halves]
    return rows


def _widened(stored: Value, dtype: np.dtype) -> Value:
    if dtype == BF16:
        return (Value(builder().zext(stored.llvm, ir.VectorType(INT32, len(stored)))) << 16).bitcast(FLOAT)
    return stored != 0 if dtype == PRED else stored


def _narrowed(value: Value, dtype: np.dtype) -> Value:
    if dtype == U32:
        return Value(builder().trunc(*alike(value), INT32))
    kind = ir.VectorType(_STORED[dtype], len(value))
    if dtype == BF16 and processor.host().multiplies_bf16:
        halves = external("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFLOAT, len(value)), value.llvm)
        return halves.bitcast(_STORED[BF16])
    if dtype == BF16:
        bits = select(value != value, math.nan, value).bitcast(INT32)
        return Value(builder().trunc((bits + 0x7FFF + (bits >> 16 & 1) >> 16).llvm, kind))
    return Value(builder().zext(value.llvm, kind)) if dtype == PRED else value


def _fits(start: Any, size: int, length: int) -> Value | bool:
    if not isinstance(start, Value) or size > length:
        return size <= length and 0 <= start <= length - size
    return Value(builder().icmp_unsigned("<=", *alike(start, length - size)))


def _require(condition: Value | bool) -> None:
    for _ in when(~(condition if isinstance(condition, Value) else Value(BOOL(condition)))):
        external("llvm.trap", ir.VoidType())


def _zeros() -> ir.Value:
    module = builder().module
    if "zeros" not in module.globals:
        zeros = ir.GlobalVariable(module, ir.ArrayType(_BYTE, CACHE_LINE), "zeros")
        zeros.initializer, zeros.linkage, zeros.global_constant = zeros.value_type(None), "private", True
        zeros.align, zeros.type = CACHE_LINE, ir.PointerType()
    return module.globals["zeros"]
