"""Which kernel stands in for a convolution, a pool, a product or a random draw, if one would be faster than XLA."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from . import depthwise, matmul
from .convolution import Convolution
from .memory import BF16, F32
from .rows import Rows
from .threefry import draw_for
from .windows import Axis

__all__ = ["PRIMITIVES", "SMALLEST", "Choice", "choose"]

SMALLEST = 2**14  # elements in the largest array; below that, the time to compile a kernel is never won back

_FEWEST_ROWS = 24


class Choice(NamedTuple):
    """A function for an equation, and the shapes of its NHWC arrays."""

    function: Callable[..., jax.Array]
    images: tuple[tuple[int, ...], ...] = ()


def choose(equation: JaxprEqn, rows: Rows) -> Choice | None:
    if rows.shards == 1 and (draw := draw_for(equation)):
        return Choice(draw)
    if not (rule := PRIMITIVES.get(equation.primitive.name)):
        return None
    arrays = [x.aval for x in (*equation.invars, *equation.outvars)]
    sizes = [math.prod(x.shape) for x in arrays]
    if not all(x.dtype in (F32, BF16) for x in arrays):
        return None
    return rule(rows, *arrays, **equation.params) if min(sizes) > 0 and max(sizes) >= SMALLEST else None


def _convolution(rows: Rows, lhs: Any, rhs: Any, out: Any, *, dimension_numbers: Any, **params: Any) -> Choice | None:
    """JAX states a kernel's gradient as a convolution that sums over the batch, as if over channels."""
    (lhs_axes, rhs_axes, out_axes), rank = dimension_numbers, lhs.ndim - 2
    is_gradient = lhs_axes[0] > lhs_axes[1]
    groups, unexpected = (params["feature_group_count"], params["batch_group_count"])[:: -1 if is_gradient else 1]
    if rank not in (1, 2) or unexpected > 1 or lhs.shape[lhs_axes[is_gradient]] % rows.shards:
        return None
    sizes = [[x.shape[axis] for axis in axes[2:]] for x, axes in ((rhs, rhs_axes), (out, out_axes))]
    steps = [params["window_strides"], params["rhs_dilation"]]
    if is_gradient:
        sizes, steps = sizes[::-1], steps[::-1]
    before = [low for low, _ in params["padding"]]
    window = (*[Axis(1, 1, 0)] * (2 - rank), *map(Axis, *sizes, before, *steps, params["lhs_dilation"]))
    convolution = Convolution(window, groups, exact=params["precision"] is not None)

    def ordered(x: jax.Array, first: int, middle: Any, last: int) -> jax.Array:
        x = x.transpose(first, *middle, last)
        return x if rank == 2 else x[:, None]

    def restored(y: jax.Array, order: tuple[int, ...]) -> jax.Array:
        return y.reshape([out.shape[axis] for axis in order]).transpose([order.index(axis) for axis in range(out.ndim)])

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        transposed = rhs_axes[0] < rhs_axes[1]  # as an input's gradient has it
        kernel = kernel.transpose(*rhs_axes[2:], *sorted(rhs_axes[:2]))
        operands = ordered(x, lhs_axes[0], lhs_axes[2:], lhs_axes[1]), kernel if rank == 2 else kernel[None]
        (y,) = rows.map(
            lambda x, kernel: [convolution.apply(x, kernel, transposed, out.dtype)], (True, False), (True,)
        )(*operands)
        return restored(y, (out_axes[0], *out_axes[2:], out_axes[1]))

    def gradient(x: jax.Array, dy: jax.Array) -> jax.Array:
        operands = (ordered(each, axes[1], axes[2:], axes[0]) for each, axes in ((x, lhs_axes), (dy, rhs_axes)))
        dtype = out.dtype if rows.shards == 1 else F32
        (y,) = rows.map(lambda x, dy: [convolution.kernel_gradient(x, dy, dtype)], (True, True), (False,))(*operands)
        return restored(y.astype(out.dtype), (*out_axes[2:], *out_axes[:2]))

    if is_gradient:
        is_spread = any(axis.spread > 1 for axis in window)
        is_transposed = groups == 1 and all(axis.stride == 1 for axis in window)
        return Choice(gradient) if is_transposed or not is_spread else None
    is_channels_last = lhs_axes[:2] == out_axes[:2] == (0, rank + 1)
    return Choice(convolve, (lhs.shape, out.shape) if is_channels_last else ())


def _pool(kind: str, rows: Rows, x: Any, y: Any, **params: Any) -> Choice | None:
    if not (window := _pool_window(rows, x, y, **params)):
        return None
    run = rows.map(lambda own: [depthwise.pool(own, window, kind)], (True,), (True,))
    return Choice(lambda x: run(x)[0], (x.shape, y.shape))


def _max_pool_gradient(rows: Rows, dy: Any, x: Any, dx: Any, *, select_prim: Any, **params: Any) -> Choice | None:
    window = _pool_window(rows, x, dy, **params)
    if not window or select_prim.name != "ge" or window[0].taps * window[1].taps > 25:
        return None
    run = rows.map(lambda dy, x: [depthwise.max_pool_gradient(dy, x, window)], (True, True), (True,))
    return Choice(lambda dy, x: run(dy, x)[0])


def _pool_window(rows: Rows, x: Any, y: Any, *, window_dimensions: Any, padding: Any, **params: Any) -> Any:
    steps = (params.get(name, (1,) * x.ndim) for name in ("window_strides", "window_dilation", "base_dilation"))
    axes = tuple(map(Axis, window_dimensions, y.shape, [low for low, _ in padding], *steps))
    is_spatial = x.ndim == 4 and (axes[0], axes[3]) == (Axis(1, x.shape[0], 0), Axis(1, x.shape[3], 0))
    return axes[1:3] if is_spatial and axes[2].taps <= depthwise.WIDEST and not x.shape[0] % rows.shards else None


def _product(rows: Rows, a: Any, b: Any, c: Any, *, dimension_numbers: Any, precision: Any, **_: Any) -> Choice | None:
    """With few rows or columns, a product waits for memory, and XLA reads that in a better order."""
    left, right = (_Matrices.of(x.ndim, *axes) for x, *axes in zip((a, b), *dimension_numbers, strict=True))
    groups = (a, left.batched), (a, left.free), (a, left.summed), (b, right.free)
    sizes = tuple(math.prod(x.shape[axis] for axis in axes) for x, axes in groups)
    is_algorithm = precision is not None and type(precision) is not tuple
    if rows.shards > 1 or is_algorithm or min(sizes[1], sizes[3]) < _FEWEST_ROWS:
        return None
    transposed = (not left.sums_last, right.sums_last)
    return Choice(lambda a, b: matmul.dot(a.transpose(left.order), b.transpose(right.order), sizes, transposed, c))


class _Matrices(NamedTuple):
    """The axes of an operand of `dot_general`."""

    batched: tuple[int, ...]
    summed: tuple[int, ...]
    free: tuple[int, ...]

    @classmethod
    def of(cls, rank: int, summed: tuple[int, ...], batched: tuple[int, ...]) -> "_Matrices":
        return cls(batched, summed, tuple(axis for axis in range(rank) if axis not in (*summed, *batched)))

    @property
    def sums_last(self) -> bool:
        return max(self.summed, default=0) > max(self.free)

    @property
    def order(self) -> tuple[int, ...]:
        """As a batch of matrices, moving as little as will do."""
        return (
            (*self.batched, *self.free, *self.summed) if self.sums_last else (*self.batched, *self.summed, *self.free)
        )


PRIMITIVES: dict[str, Callable[..., Choice | None]] = {
    "conv_general_dilated": _convolution,
    "reduce_window_max": functools.partial(_pool, "max"),
    "reduce_window_sum": functools.partial(_pool, "sum"),
    "select_and_scatter_add": _max_pool_gradient,
    "dot_general": _product,
}
