"""Windows over each channel by itself: depthwise convolutions, and pools. A register holds neighbouring channels."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax

from . import processor
from .compiler import launch
from .language import (
    INT32,
    Blocks,
    Span,
    Variable,
    all_of,
    even,
    fma,
    lanes,
    loop,
    select,
    tasks,
    unravel,
    vector,
    when,
)
from .matmul import parts_of_sum, total
from .memory import F32, Ref, clear, copy, scratch
from .pointwise import REDUCTIONS
from .windows import Window

__all__ = ["WIDEST", "convolve", "kernel_gradient", "max_pool_gradient", "pool"]

WIDEST = 16  # taps across a window, which are unrolled

_OUTPUTS_A_TASK = 2**14


def convolve(x: jax.Array, kernel: jax.Array, window: Window, dtype: Any) -> jax.Array:
    """NHWC images with an HWIO kernel."""
    return launch(_depthwise, _output(x, window, dtype), x, kernel, window=window)


def _depthwise(y: Ref, x: Ref, kernel: Ref, *, window: Window) -> None:
    kernel = kernel.reshape(*kernel.shape[:2], -1)
    for (rows,) in tasks(_shares(y)):
        for n, row, columns, channels in _strips(y, rows, window):
            sums = [Variable(vector(0)) for _ in range(columns.size)]
            for i, inputs in _under_taps(x[n, :, :, channels], window, row, columns):
                weights = [kernel[i, j, channels].read() for j in range(window[1].taps)]
                for (output, j), value in inputs:
                    sums[output].value = fma(value, weights[j], sums[output].value)
            for output, held in enumerate(sums):
                y[n, row, columns.start + output, channels] = held.value


def kernel_gradient(x: jax.Array, dy: jax.Array, window: Window, dtype: Any) -> jax.Array:
    parts = parts_of_sum(len(dy) * dy.shape[1], 1, least=-(-256 // dy.shape[2]))
    shape = jax.ShapeDtypeStruct((len(parts), window[0].taps, window[1].taps, 1, x.shape[3]), F32)
    return total(launch(_depthwise_gradient, shape, x, dy, window=window, parts=parts), dtype)


def _depthwise_gradient(gradient: Ref, x: Ref, dy: Ref, *, window: Window, parts: Blocks) -> None:
    for (rows,) in tasks(parts):
        clear(own := gradient[rows.start // parts.size, :, :, 0])
        for n, row, columns, channels in _strips(dy, rows, window):
            slopes = [dy[n, row, columns.start + output, channels].read() for output in range(columns.size)]
            for i, inputs in _under_taps(x[n, :, :, channels], window, row, columns):
                sums = [own[i, j, channels].read() for j in range(window[1].taps)]
                for (output, j), value in inputs:
                    sums[j] = fma(value, slopes[output], sums[j])
                for j, value in enumerate(sums):
                    own[i, j, channels] = value


def pool(x: jax.Array, window: Window, kind: str) -> jax.Array:
    """The `max` or the `sum` of each window."""
    return launch(_pool, _output(x, window, x.dtype), x, window=window, kind=kind)


def _pool(y: Ref, x: Ref, *, window: Window, kind: str) -> None:
    neutral, combine = REDUCTIONS[kind]
    for (rows,) in tasks(_shares(y)):
        for n, row, columns, channels in _strips(y, rows, window):
            results = [Variable(vector(neutral)) for _ in range(columns.size)]
            for _, inputs in _under_taps(x[n, :, :, channels], window, row, columns, neutral):
                for (output, _), value in inputs:
                    results[output].value = combine(results[output].value, value)
            for output, held in enumerate(results):
                y[n, row, columns.start + output, channels] = held.value


def max_pool_gradient(dy: jax.Array, x: jax.Array, window: Window) -> jax.Array:
    """Of equal inputs in a window, the first gets the gradient."""
    return launch(_max_pool_gradient, jax.ShapeDtypeStruct(x.shape, x.dtype), dy, x, window=window)


def _max_pool_gradient(dx: Ref, dy: Ref, x: Ref, *, window: Window) -> None:
    down, across = window
    for (n,) in tasks(len(x)):
        clear(sums := dx[n] if dx.dtype == F32 else scratch(*dx.shape[1:]))
        for pixel in loop(down.outputs * across.outputs):
            row, column = unravel(pixel, dy.shape[1:3])
            rows, columns = (
                [axis.source(at, i) for i in range(axis.taps)] for axis, at in ((down, row), (across, column))
            )
            for channels in loop(lanes(x.shape[3])):
                places = [(i, j, channels) for i in rows for j in columns]
                best, *others = (x[n].padded(0, 1)[place].read(-math.inf) for place in places)
                winner, slope = vector(0, INT32), dy[n, row, column, channels].read()
                for index, value in enumerate(others, 1):
                    best, winner = select(stays := best >= value, best, value), select(stays, winner, index)
                for index, place in enumerate(places):
                    target = sums.padded(0, 1)[place]
                    target.write(target.read() + select(winner == index, slope, 0))
        if dx.dtype != F32:
            copy(dx[n], sums)


def _output(x: jax.Array, window: Window, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((len(x), window[0].outputs, window[1].outputs, x.shape[3]), dtype)


def _shares(y: Ref) -> Blocks:
    return even(len(y) * y.shape[1], _OUTPUTS_A_TASK // math.prod(y.shape[2:]))


def _strips(y: Ref, rows: Span, window: Window) -> Iterator[tuple[Any, Any, Span, Span]]:
    """Loops over these rows of all images, a few pixels and one register of channels at a time."""
    for index in loop(rows):
        n, row = unravel(index, y.shape[:2])
        for columns in loop(even(y.shape[2], processor.host().registers // 4, window[1].spread)):
            for channels in loop(lanes(y.shape[3])):
                yield n, row, columns, channels


def _under_taps(image: Ref, window: Window, row: Any, columns: Span, fill: float = 0.0) -> Iterator[tuple[Any, Any]]:
    """Loops over the window's rows, with the inputs under each (output, tap) of that row. Each is read once."""
    down, across = window
    pairs = [(output, j) for output in range(columns.size) for j in range(across.taps) if across.meets_input(output, j)]
    pairs.sort(key=lambda pair: across.source(*pair))
    first = columns.start * across.stride // across.spread
    for i in loop(down.taps):
        source = down.source(row, i)
        for _ in when(all_of(down.meets_input(row, i), source >= 0, source < len(image))):
            line = image[source].padded(0)
            read = functools.cache(lambda offset, line=line: line[first + offset].read(fill))
            yield i, ((pair, read(across.source(*pair))) for pair in pairs)
