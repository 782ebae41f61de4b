"""3x3 convolutions of stride 1 with a quarter of the multiplications, by Winograd's F(4x4, 3x3).

After Lavin and Gray (2016). A 6x6 tile of inputs and the kernel are each transformed into 36 numbers, whose products
transform back into 4x4 outputs. Over the channels, those products are 36 matrix products. The transforms evaluate
polynomials at 0, ±2/3, ±3/2 and infinity, which round less than the usual points (Barabasz et al., 2020).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .compiler import launch
from .language import Blocks, Span, Value, even, fma, lanes, loop, tasks, unravel, when
from .matmul import matmul, panels, parts_of_sum, total
from .memory import F32, Ref, copied, staggered
from .windows import Window

__all__ = ["convolve", "count_tiles", "kernel_gradient"]

_A, _B = 2 / 3, 3 / 2
_NORM_A, _NORM_B = (1 / (2 * p**2 * (p**2 - q**2)) for p, q in ((_A, _B), (_B, _A)))  # of Lagrange's polynomials

_CHANNELS, _GRADIENT_TILES = 64, 16  # whose 36 products fit in the second cache

Line = Callable[..., Sequence[Value]]


def _from_inputs(*x: Value) -> Sequence[Value]:
    def end(a: Value, b: Value, c: Value) -> Value:
        return fma(-(_A**2 + _B**2), b, a + c)

    def both_signs(p: float, q: float) -> tuple[Value, Value]:
        even_part, odd_part = fma(-(q**2), x[2], x[4]), fma(-(q**2), x[1], x[3])
        return fma(p, odd_part, even_part), fma(-p, odd_part, even_part)

    return end(*x[0::2]), *both_signs(_A, _B), *both_signs(_B, _A), end(*x[1::2])


def _from_taps(*w: Value) -> Sequence[Value]:
    def both_signs(p: float, norm: float) -> tuple[Value, Value]:
        even_part = fma(norm * p**2, w[2], norm * w[0])
        return fma(norm * p, w[1], even_part), fma(-norm * p, w[1], even_part)

    return w[0], *both_signs(_A, _NORM_A), *both_signs(_B, _NORM_B), w[2]


def _to_outputs(*m: Value) -> Sequence[Value]:
    p, q, r, s = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return m[0] + p + r, fma(_A, q, _B * s), fma(_A**2, p, _B**2 * r), fma(_A**3, q, fma(_B**3, s, m[5]))


def _from_slopes(*dy: Value) -> Sequence[Value]:
    """The transpose of `_to_outputs`."""

    def both_signs(p: float) -> tuple[Value, Value]:
        even_part, odd_part = fma(p**2, dy[2], dy[0]), fma(p**2, dy[3], dy[1])
        return fma(p, odd_part, even_part), fma(-p, odd_part, even_part)

    return dy[0], *both_signs(_A), *both_signs(_B), dy[3]


def _to_taps(*m: Value) -> Sequence[Value]:
    """The transpose of `_from_taps`."""
    p, q, r, s = _NORM_A * (m[1] + m[2]), _NORM_A * (m[1] - m[2]), _NORM_B * (m[3] + m[4]), _NORM_B * (m[3] - m[4])
    return m[0] + p + r, fma(_A, q, _B * s), fma(_A**2, p, fma(_B**2, r, m[5]))


def _transform(line: Line, target: Ref, source: Ref, to: Any = (0, 0), at: Any = (0, 0), size: int = 0) -> None:
    """Applies `line` down and then across a square of `source`. Both are (rows, columns, channels)."""
    size = size or len(source)
    for span in loop(lanes(source.shape[2])):
        columns = [line(*(source[at[0] + i, at[1] + j, span].read() for i in range(size))) for j in range(size)]
        for i, row in enumerate(zip(*columns, strict=True)):
            for j, value in enumerate(line(*row)):
                target[to[0] + i, to[1] + j, span] = value


def count_tiles(images: int, window: Window) -> int:
    return math.prod(_grid(images, window))


def convolve(x: jax.Array, kernel: jax.Array, window: Window, transposed: bool, dtype: Any) -> jax.Array:
    """NHWC images with an HWIO kernel, or an HWOI one if that is `transposed`."""
    inputs, outputs = x.shape[3], kernel.shape[2 if transposed else 3]
    columns = panels(outputs)
    shape = jax.ShapeDtypeStruct((6, 6, len(columns), inputs, columns.size), F32)
    transformed = launch(_transform_kernel, shape, kernel, transposed=transposed)
    shape = jax.ShapeDtypeStruct((len(x), *(axis.outputs for axis in window), outputs), dtype)
    return launch(_convolve, shape, x, transformed, window=window)


def _transform_kernel(transformed: Ref, kernel: Ref, *, transposed: bool) -> None:
    kernel = kernel.T if transposed else kernel
    blocks = panels(kernel.shape[3])
    for outputs, inputs in tasks(blocks, even(kernel.shape[2], 64, 16)):
        for few in loop(lanes(inputs.size)):
            few = few.shifted(inputs.start)
            taps = kernel[:, :, few, outputs]
            taps = taps if taps.is_row_major else copied(taps)
            for i in loop(few.size):
                target = transformed[:, :, outputs.start // blocks.size, few.start + i, Span(0, outputs.size)]
                _transform(_from_taps, target, taps[:, :, i])


def _convolve(y: Ref, x: Ref, transformed: Ref, *, window: Window) -> None:
    inputs, blocks, grid = x.shape[3], panels(y.shape[3]), _grid(len(x), window)
    at_once, ragged = _tiles_at_once(inputs, y.shape[3]), [axis for axis in (0, 1) if y.shape[1 + axis] % 4]
    rounds = min(8, math.prod(grid) // (32 * at_once))  # each fetches the next one's inputs
    for (share,) in tasks(Blocks(math.prod(grid), rounds * at_once) if rounds else even(math.prod(grid), at_once)):
        for tiles in loop(even(share.size, at_once)):
            tiles = tiles.shifted(share.start)
            v = _tiles(_from_inputs, x, grid, tiles, [axis.before for axis in window], 6)
            for outputs in loop(blocks):
                m = _planes(tiles.size, outputs.size)
                for point in loop(36):
                    i, j = unravel(point, (6, 6))
                    _prefetch(y[:, :, :, outputs], grid, tiles, point)
                    for _ in when(outputs.start + outputs.size == y.shape[3]):
                        _prefetch(x, grid, tiles.shifted(tiles.size), point, 1)
                    matmul(m[i, j], v[i, j], transformed[i, j, outputs.start // blocks.size, :, Span(0, outputs.size)])
                for tile in loop(tiles.size):
                    n, row, column = unravel(tiles.start + tile, grid)
                    _transform(
                        _to_outputs, y[n, :, :, outputs].padded(*ragged), m[:, :, tile], to=(4 * row, 4 * column)
                    )


def _prefetch(images: Ref, grid: Any, tiles: Span, point: Any, down: int = 0) -> None:
    """One 36th of these tiles. The products leave memory idle, and the transforms would wait for it."""
    count = -(-4 * tiles.size // 36)
    for index in loop(Span(point * count, count)):
        for _ in when(index < 4 * tiles.size):
            n, row, column, line = unravel(4 * tiles.start + index, (*grid, 4))
            images.padded(0, 1, 2)[n, 4 * row + line + down, Span(4 * column, 4)].prefetch()


def kernel_gradient(x: jax.Array, dy: jax.Array, window: Window, dtype: Any) -> jax.Array:
    blocks = even(x.shape[3], _CHANNELS, 16), even(dy.shape[3], _CHANNELS, 16)
    parts = parts_of_sum(count_tiles(len(x), window), math.prod(map(len, blocks)), least=128)
    shape = jax.ShapeDtypeStruct((len(parts), 3, 3, x.shape[3], dy.shape[3]), F32)
    return total(launch(_kernel_gradient, shape, x, dy, window=window, blocks=(parts, *blocks)), dtype)


def _kernel_gradient(gradient: Ref, x: Ref, dy: Ref, *, window: Window, blocks: tuple[Blocks, Blocks, Blocks]) -> None:
    grid = _grid(len(x), window)
    for part, inputs, outputs in tasks(*blocks):
        sums = _planes(inputs.size, outputs.size)
        for tiles in loop(even(part.size, _GRADIENT_TILES)):
            own = tiles.shifted(part.start)
            v = _tiles(_from_inputs, x[:, :, :, inputs], grid, own, [axis.before for axis in window], 6)
            m = _tiles(_from_slopes, dy[:, :, :, outputs], grid, own, (0, 0), 4)
            for point in loop(36):
                i, j = unravel(point, (6, 6))
                _prefetch(x[:, :, :, inputs], grid, own.shifted(own.size), point, 1)
                _prefetch(dy[:, :, :, outputs], grid, own.shifted(own.size), point)
                matmul(sums[i, j], v[i, j].T, m[i, j], tiles.start > 0)
        for i in loop(inputs.size):
            _transform(_to_taps, gradient[part.start // blocks[0].size, :, :, inputs.start + i, outputs], sums[:, :, i])


def _tiles(line: Line, images: Ref, grid: Any, tiles: Span, before: Sequence[int], size: int) -> Ref:
    planes = _planes(tiles.size, images.shape[3])
    overhanging = [i for i in (0, 1) if before[i] > 0 or 4 * grid[1 + i] - 4 + size - before[i] > images.shape[1 + i]]
    for tile in loop(tiles.size):
        n, row, column = unravel(tiles.start + tile, grid)
        corner = (4 * row - before[0], 4 * column - before[1])
        _transform(line, planes[:, :, tile], images[n].padded(*overhanging), at=corner, size=size)
    return planes


def _planes(rows: int, columns: int) -> Ref:
    """A matrix for each of the 36 points."""
    return staggered(36, rows * columns).reshape(6, 6, rows, columns)


def _grid(images: int, window: Window) -> tuple[int, ...]:
    return images, *(-(-axis.outputs // 4) for axis in window)


def _tiles_at_once(inputs: int, outputs: int) -> int:
    """Few stay in a nearer cache, and many make better use of a large kernel, which does not."""
    return next(count for most, count in ((16, 16), (64, 12), (256, 24), (math.inf, 48)) if inputs * outputs <= most**2)
