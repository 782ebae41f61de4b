"""Any convolution, as products of the kernel with patches that are gathered a few at a time."""

import math
from typing import Any

import jax

from .compiler import launch
from .language import Blocks, Span, all_of, even, loop, tasks, unravel, when
from .matmul import matmul, parts_of_sum, total
from .memory import F32, Ref, clear, copy, scratch, staggered
from .windows import Window

__all__ = ["convolve", "kernel_gradient"]

_PIXELS, _CHANNELS = 192, 256  # in one product
_LONGEST_PATCH = 600  # a longer one is taken a tap at a time


def convolve(x: jax.Array, kernel: jax.Array, window: Window, groups: int, transposed: bool, dtype: Any) -> jax.Array:
    """NHWC images with an HWIO kernel, or an HWOI one if that is `transposed`."""
    shape = (len(x), *(axis.outputs for axis in window), kernel.shape[2 if transposed else 3])
    settings = {"window": window, "groups": groups, "transposed": transposed}
    return launch(_convolve, jax.ShapeDtypeStruct(shape, dtype), x, kernel, **settings)


def _convolve(y: Ref, x: Ref, kernel: Ref, *, window: Window, groups: int, transposed: bool) -> None:
    """A task takes outputs that lie `spread` apart. They meet inputs with the same taps, so no zero is multiplied."""
    kernel, (down, across) = kernel.T if transposed else kernel, window
    inputs, outputs = kernel.shape[2], kernel.shape[3] // groups
    grid = (len(y), *(-(-axis.outputs // axis.spread) for axis in window))
    is_spread = down.spread * across.spread > 1
    is_in_place = not is_spread and y.dtype == F32
    taps = _taps(window, inputs, whole=not transposed and not is_spread)
    blocks = even(math.prod(grid), _PIXELS, 6), even(outputs, _CHANNELS, 64)
    for pixels, top, left, group, channels in tasks(blocks[0], down.spread, across.spread, groups, blocks[1]):
        channels, image = channels.shifted(group * outputs), x[:, :, :, Span(group * inputs, inputs)]

        def place(index: Any, top: Any = top, left: Any = left, pixels: Span = pixels) -> tuple[Any, Any, Any]:
            n, row, column = unravel(pixels.start + index, grid)
            return n, row * down.spread + top, column * across.spread + left

        sums = y.reshape(-1, y.shape[3])[pixels, channels] if is_in_place else scratch(pixels.size, channels.size)
        if is_spread:
            clear(sums)
        for rows in loop(taps[0]):
            for columns in loop(taps[1]):
                for _ in when(all_of(down.meets_input(top, rows.start), across.meets_input(left, columns.start))):
                    patches = _patches(image, window, rows, columns, place, pixels.size)
                    weights = kernel[rows, columns, :, channels].reshape(-1, channels.size)
                    matmul(sums, patches, weights, add=is_spread or rows.start + columns.start > 0)
        for index in loop(0 if is_in_place else pixels.size):
            copy(y.padded(1, 2)[(*place(index), channels)], sums[index])


def kernel_gradient(x: jax.Array, dy: jax.Array, window: Window, groups: int, dtype: Any) -> jax.Array:
    """For inputs that are not spread."""
    inputs, outputs = x.shape[3] // groups, dy.shape[3] // groups
    taps = _taps(window, inputs, whole=True)
    is_whole = len(taps[0]) == len(taps[1]) == 1
    grid = (*taps, Blocks(inputs, inputs) if is_whole else even(inputs, _CHANNELS, 16), even(outputs, _CHANNELS, 64))
    parts = parts_of_sum(dy.size // dy.shape[3], groups * math.prod(map(len, grid)))
    shape = jax.ShapeDtypeStruct((len(parts), window[0].taps, window[1].taps, inputs, dy.shape[3]), F32)
    return total(launch(_kernel_gradient, shape, x, dy, window=window, groups=groups, grid=(parts, *grid)), dtype)


def _kernel_gradient(gradient: Ref, x: Ref, dy: Ref, *, window: Window, groups: int, grid: tuple[Blocks, ...]) -> None:
    slopes = dy.reshape(-1, dy.shape[3])
    for part, rows, columns, inputs, outputs, group in tasks(*grid, groups):
        outputs, image = outputs.shifted(group * grid[4].total), x[:, :, :, inputs.shifted(group * grid[3].total)]
        sums = gradient[part.start // grid[0].size, rows, columns, inputs, outputs].reshape(-1, outputs.size)
        for pixels in loop(even(part.size, _PIXELS, 2)):
            first = part.start + pixels.start

            def place(index: Any, first: Any = first) -> list[Any]:
                return unravel(first + index, dy.shape[:3])

            patches = _patches(image, window, rows, columns, place, pixels.size)
            matmul(sums, patches.T, slopes[Span(first, pixels.size), outputs], pixels.start > 0)


def _taps(window: Window, channels: int, *, whole: bool) -> list[Blocks]:
    whole = whole and window[0].taps * window[1].taps * channels <= _LONGEST_PATCH
    return [Blocks(axis.taps, axis.taps if whole else 1) for axis in window]


def _patches(x: Ref, window: Window, rows: Span, columns: Span, place: Any, count: int) -> Ref:
    """A row for each of `count` outputs, with the inputs under these taps."""
    (down, across), shape = window, (rows.size, columns.size, x.shape[3])
    patches = staggered(count, math.prod(shape), x.dtype)
    is_contiguous = columns.size > 1 and across.dilation == 1 and x.strides[2] == x.shape[3] * x.dtype.itemsize
    for index in loop(count):
        (n, row, column), patch = place(index), patches[index].reshape(*shape)
        top, left = down.source(row, rows.start), across.source(column, columns.start)
        bottom = top + (rows.size - 1) * down.dilation
        at_once = is_contiguous and all_of(top >= 0, bottom < x.shape[1], left >= 0, left + columns.size <= x.shape[2])
        for _ in when(at_once):
            for i in range(rows.size):
                copy(patch[i].reshape(-1), x[n, top + i * down.dilation, Span(left, columns.size)].reshape(-1))
        for _ in when(at_once ^ True):
            for i in loop(rows.size):
                line = x.padded(1, 2)[n, down.source(row, rows.start + i)]
                for j in loop(columns.size):
                    copy(patch[i, j], line[across.source(column, columns.start + j)])
    return patches
