"""One pass over some images that computes elementwise results and their sums over the pixels.

Norms, activations, residuals, gates and all their gradients are such passes.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from .compiler import launch
from .language import Blocks, Span, Value, even, lanes, loop, tasks, vector
from .matmul import total
from .memory import BF16, F32, Ref, clear, copy, rounded, scratch
from .pointwise import OPERATIONS

__all__ = ["Fusion", "Instruction"]

_ELEMENTS_A_TASK = 2**15
_FIRST = (0, 0, Span(0, 1))  # where an input is read along an axis of length 1


class Instruction(NamedTuple):
    """Gives one value, from earlier ones by their indices. A `read` has an input's index, and a `constant` a number."""

    name: str
    operands: tuple[int, ...]
    dtype: str
    params: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class Fusion:
    """A straight-line program over arrays of (examples, pixels, channels), on whose axes an input may have length 1.

    Attributes:
        stored: The values to return.
        summed: The values whose sums to return after those, and whether each example has a sum of its own.
    """

    instructions: tuple[Instruction, ...]
    stored: tuple[int, ...]
    summed: tuple[tuple[int, bool], ...]

    def __call__(self, shape: tuple[int, int, int], *inputs: jax.Array) -> list[jax.Array]:
        examples, pixels, channels = shape
        are_alike = all(x.shape[:2] in ((examples, pixels), (1, 1)) for x in inputs)
        if are_alike and not any(apart for _, apart in self.summed):  # so tasks can be longer than small images
            shape, inputs = (1, examples * pixels, channels), tuple(x.reshape(1, -1, x.shape[2]) for x in inputs)
        blocks = even(shape[1], max(_ELEMENTS_A_TASK // channels, 64))
        outputs = [jax.ShapeDtypeStruct(shape, self.instructions[index].dtype) for index in self.stored]
        outputs += [jax.ShapeDtypeStruct((len(blocks), shape[0], channels), F32) for _ in self.summed]
        results = launch(_fused, outputs, *inputs, fusion=self, shape=shape, blocks=blocks)
        sums = (
            total(parts if apart else parts.reshape(-1, channels), F32)
            for parts, (_, apart) in zip(results[len(self.stored) :], self.summed, strict=True)
        )
        return [*(x.reshape(examples, pixels, channels) for x in results[: len(self.stored)]), *sums]


def _fused(*refs: Ref, fusion: Fusion, shape: tuple[int, int, int], blocks: Blocks) -> None:
    outputs = len(fusion.stored) + len(fusion.summed)
    stored, parts, inputs = refs[: len(fusion.stored)], refs[len(fusion.stored) : outputs], refs[outputs:]
    for example, pixels in tasks(shape[0], blocks):
        clear(sums := scratch(len(parts), shape[2]))
        for pixel in loop(pixels):
            for channels in loop(lanes(shape[2])):
                values = _evaluate(fusion.instructions, inputs, (example, pixel, channels))
                for output, index in zip(stored, fusion.stored, strict=True):
                    output[example, pixel, channels] = values[index]
                for row, (index, _) in enumerate(fusion.summed):
                    sums[row, channels] = sums[row, channels].read() + values[index]
        for row, part in enumerate(parts):
            copy(part[pixels.start // blocks.size, example], sums[row])


def _evaluate(instructions: tuple[Instruction, ...], inputs: tuple[Ref, ...], place: tuple[Any, ...]) -> list[Value]:
    values: list[Value] = []
    for name, operands, dtype, params in instructions:
        if name == "read":
            array = inputs[operands[0]]
            value = array[
                tuple(i if n > 1 else only for i, n, only in zip(place, array.shape, _FIRST, strict=True))
            ].read()
        elif name == "constant":
            value = vector(float.fromhex(dict(params)["number"]))
            value = value != 0 if dtype == "bool" else value
        else:
            value = OPERATIONS[name](*(values[index] for index in operands), **dict(params))
            value = rounded(value) if dtype == BF16.name else value
        values.append(value)
    return values
