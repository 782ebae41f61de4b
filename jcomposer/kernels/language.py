"""The language that kernels are written in: Python that runs once, and leaves LLVM's instructions behind.

As in a JAX trace, shapes are plain integers and `range` unrolls. `loop`, `tasks` and `when` become control flow.
"""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir

from . import processor

__all__ = ["Blocks", "Span", "Trace", "Value", "Variable", "even", "lanes", "loop", "select", "tasks", "when"]


class _BFloat(ir.Type):
    """LLVM's, which llvmlite has no class for."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloat()
BOOL, INT32, INDEX, FLOAT, POINTER = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.PointerType()

_TRACE: contextvars.ContextVar["Trace"] = contextvars.ContextVar("trace")


@dataclass
class Trace:
    """A function that is being written."""

    builder: ir.IRBuilder
    checks_bounds: bool = False
    tasks: int = 1
    scratch_used: int = 0  # bytes
    scratch_peak: int = 0

    @contextlib.contextmanager
    def active(self) -> Iterator["Trace"]:
        token = _TRACE.set(self)
        try:
            yield self
        finally:
            _TRACE.reset(token)

    @property
    def task(self) -> "Value":
        return Value(self.builder.function.args[0])

    @property
    def scratch(self) -> ir.Value:
        return self.builder.function.args[1]


def trace() -> Trace:
    return _TRACE.get()


def builder() -> ir.IRBuilder:
    return _TRACE.get().builder


# Values.


def _operator(on_integers: str, on_floats: str = "", *, neutral: Any = None, swapped: bool = False) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        if not isinstance(other, Value) and other == neutral and not self.is_float:
            return self
        operands = alike(other, self) if swapped else alike(self, other)
        return Value(getattr(builder(), on_floats if self.is_float else on_integers)(*operands))

    return apply


def _comparison(symbol: str) -> Callable[["Value", Any], Any]:
    def apply(self: "Value", other: Any) -> "Value":
        on_floats = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        return Value((on_floats if self.is_float else builder().icmp_signed)(symbol, *alike(self, other)))

    return apply


class Value:
    """A number, or a register's worth of them, that is known only when the kernel runs.

    Each float operation rounds once, so an expression gives the same bits in any kernel. `//` and `%` truncate.
    """

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm = llvm

    @property
    def is_float(self) -> bool:
        return getattr(self.llvm.type, "element", self.llvm.type) == FLOAT

    def __len__(self) -> int:
        return self.llvm.type.count

    def __bool__(self) -> bool:
        raise TypeError("This is not known until the kernel runs. Use `when` or `select`.")

    def __neg__(self) -> "Value":
        return Value(builder().fneg(self.llvm)) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ True

    __add__ = __radd__ = _operator("add", "fadd", neutral=0)
    __mul__ = __rmul__ = _operator("mul", "fmul", neutral=1)
    __sub__, __rsub__ = _operator("sub", "fsub", neutral=0), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("sdiv", neutral=1), _operator("srem")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __and__ = __rand__ = _operator("and_")
    __or__ = __ror__ = _operator("or_")
    __xor__ = _operator("xor")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def bitcast(self, element: ir.Type) -> "Value":
        return Value(builder().bitcast(self.llvm, ir.VectorType(element, len(self))))


def alike(*operands: Any) -> list[ir.Value]:
    """As LLVM's values of one type: Python's numbers become constants, and scalars are repeated beside vectors."""
    types = [x.llvm.type for x in operands if isinstance(x, Value)] or [INDEX]
    kind = next((each for each in types if isinstance(each, ir.VectorType)), types[0])
    return [_as_type(x, kind) for x in operands]


def _as_type(x: Any, kind: ir.Type) -> ir.Value:
    if not isinstance(x, Value):
        element = getattr(kind, "element", kind)
        number = element(float(x) if element == FLOAT else int(x))
        return number if element is kind else kind([number] * kind.count)
    if x.llvm.type == kind:
        return x.llvm
    first = Value(builder().insert_element(kind(None), x.llvm, INT32(0)))
    return shuffle(first, first, [0] * kind.count).llvm


def vector(x: Any, element: ir.Type = FLOAT) -> Value:
    """A scalar, in every lane."""
    return Value(_as_type(x, ir.VectorType(element, processor.host().lanes)))


def shuffle(first: Value, second: Value, picks: list[int]) -> Value:
    """These lanes of the two vectors, laid end to end."""
    return Value(builder().shuffle_vector(first.llvm, second.llvm, ir.VectorType(INT32, len(picks))(picks)))


def select(condition: Value, if_true: Any, if_false: Any) -> Value:
    return Value(builder().select(condition.llvm, *alike(if_true, if_false)))


def external(name: str, result: ir.Type, *arguments: ir.Value) -> Value:
    """Calls an intrinsic of LLVM's, or the C library."""
    module = builder().module
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return Value(builder().call(module.globals.get(name) or ir.Function(module, kind, name), arguments))


def intrinsic(name: str, *operands: Any) -> Value:
    """One that takes and gives vectors of floats."""
    vectors = alike(*operands)
    return external(f"llvm.{name}.v{vectors[0].type.count}f32", vectors[0].type, *vectors)


def fma(a: Any, b: Any, c: Any) -> Value:
    """`a * b + c`, in one instruction."""
    return intrinsic("fma", a, b, c)


class Variable:
    """A value that a loop carries, in a register."""

    def __init__(self, first: Value) -> None:
        self._type = first.llvm.type
        with builder().goto_entry_block():
            self._slot = builder().alloca(self._type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        builder().store(new.llvm, self._slot)


# Control flow.


class Span(NamedTuple):
    """A slice whose size is known now, though its start may not be."""

    start: Any
    size: int

    def shifted(self, offset: Any) -> "Span":
        return Span(self.start + offset, self.size)


@dataclass(frozen=True)
class Blocks:
    """`total` indices, in spans of `size`. A shorter last one gets code of its own."""

    total: int
    size: int

    def __len__(self) -> int:
        return -(-self.total // self.size)

    def __iter__(self) -> Iterator[Span]:
        return (Span(start, min(self.size, self.total - start)) for start in range(0, self.total, self.size))


def even(total: int, most: int, multiple: int = 1) -> Blocks:
    """As few blocks as there would be of size `most`, but equal if they can be, and each a `multiple`."""
    most = max(most // multiple, 1) * multiple
    least = -(-total // (-(-total // most) * multiple)) * multiple
    return Blocks(total, min(total, least))


def lanes(total: int) -> Blocks:
    """Spans that each fill a register."""
    return Blocks(total, processor.host().lanes)


def loop(axis: int | Blocks | Span | Value) -> Iterator[Any]:
    """Over the indices below a number, those of a span, or the spans of `Blocks`."""
    if isinstance(axis, Span):
        yield from (axis.start + index for index in loop(axis.size))
    elif isinstance(axis, Blocks):
        whole, rest = divmod(axis.total, axis.size)
        yield from (Span(index * axis.size, axis.size) for index in loop(whole))
        yield from (Span(whole * axis.size, rest) for _ in loop(min(rest, 1)))
    elif isinstance(axis, int) and axis <= 1:
        with _scope():
            yield from range(axis)
    else:
        index = Variable(Value(INDEX(0)))
        for _ in repeat(lambda: index.value < axis):
            yield (current := index.value)
            index.value = current + 1


def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """Python's `while`."""
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().llvm, body, after)
    builder().position_at_end(body)
    with _scope():
        yield
    builder().branch(test)
    builder().position_at_end(after)


def when(condition: Value | bool) -> Iterator[None]:
    """Python's `if`, as `for _ in when(...)`, which can leave out a body that never runs."""
    if isinstance(condition, Value):
        with builder().if_then(condition.llvm), _scope():
            yield
    elif condition:
        yield


def tasks(*axes: int | Blocks) -> Iterator[tuple[Any, ...]]:
    """A kernel's outermost loops, whose turns are shared among the threads. No two may write to one place."""
    counts = [axis if isinstance(axis, int) else len(axis) for axis in axes]
    trace().tasks = math.prod(counts)
    options = list(map(_kinds, axes, unravel(trace().task, counts)))
    for choice in itertools.product(*options):
        items, conditions = zip(*choice, strict=True)
        for _ in when(all_of(*conditions)):
            yield items


def _kinds(axis: int | Blocks, index: Any) -> list[tuple[Any, Any]]:
    """What a task's index stands for, and when."""
    index = 0 if (axis if isinstance(axis, int) else len(axis)) == 1 else index
    if isinstance(axis, int):
        return [(index, True)]
    whole, rest = divmod(axis.total, axis.size)
    full, last = Span(index * axis.size, axis.size), Span(whole * axis.size, rest)
    if not whole or not rest:
        return [(full if whole else last, True)]
    return [(full, index < whole), (last, index == whole)]


def unravel(index: Any, shape: Any) -> list[Any]:
    """`numpy.unravel_index`, by unsigned division, which is the cheaper. The first index has no limit."""
    indices = []
    for size in shape[:0:-1]:
        outer = Value(builder().udiv(*alike(index, size))) if isinstance(index, Value) else index // size
        indices.append(index - outer * size if size > 1 else 0)
        index = outer
    return [index, *indices[::-1]]


def all_of(*conditions: Value | bool) -> Value | bool:
    result: Any = True
    for condition in conditions:
        if condition is False:
            return False
        result = condition if result is True else result if condition is True else result & condition
    return result


@contextlib.contextmanager
def _scope() -> Iterator[None]:
    """Scratch memory lasts to the end of the block that took it."""
    used = trace().scratch_used
    yield
    trace().scratch_used = used
