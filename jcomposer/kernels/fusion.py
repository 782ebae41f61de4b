"""One pass over some arrays that computes elementwise results, and reductions of them.

Norms, activations, residuals, softmaxes, their gradients and an optimizer's update are all such passes.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax

from .compiler import launch
from .language import Blocks, Span, Value, Variable, even, lanes, loop, shuffle, tasks, vector
from .matmul import total
from .memory import BF16, F32, Ref, clear, copy, rounded, scratch
from .pointwise import OPERATIONS, REDUCTIONS

__all__ = ["Fusion", "Instruction", "Output", "flat"]

_ELEMENTS_A_TASK = 2**15
_SUMS = ("batch", "example")
_EXACT = {"broadcast_in_dim", "copy", "stop_gradient", "select_n", "max", "min", "neg", "abs"}  # in any precision


class Instruction(NamedTuple):
    """Gives one value, from earlier ones by their indices. A `read` has an input's index, and a `constant` a number."""

    name: str
    operands: tuple[int, ...]
    dtype: str
    params: tuple[tuple[str, Any], ...] = ()


class Output(NamedTuple):
    """A value, or its sum over the `batch` or over each `example`'s positions, or its `sum` or `max` over the channels.

    Attributes:
        replaces: An input whose memory a whole value takes over.
    """

    value: int
    kind: Literal["whole", "batch", "example", "sum", "max"]
    replaces: int | None = None


@dataclass(frozen=True)
class Fusion:
    """A straight-line program over arrays that it sees as (examples, positions, channels).

    Attributes:
        extents: The positions and channels of each input, which repeats along an axis where it is short.
    """

    instructions: tuple[Instruction, ...]
    extents: tuple[tuple[int, ...], ...]
    outputs: tuple[Output, ...]

    def __call__(self, shape: tuple[int, ...], *inputs: jax.Array) -> list[jax.Array]:
        """Whole arrays keep their shapes outside the kernel, since XLA would copy a reshaped one to update it."""
        extent = flat(shape)
        extents = [(x.size // math.prod(own), *own) for x, own in zip(inputs, self.extents, strict=True)]
        are_alike = all(own[:2] in (extent[:2], (1, 1)) for own in extents)
        if are_alike and all(output.kind != "example" for output in self.outputs):  # so a task can span examples
            extent, extents = (1, math.prod(extent[:2]), extent[2]), [(1, a * b, c) for a, b, c in extents]
        has_sums = any(output.kind in _SUMS for output in self.outputs)
        blocks = even(extent[1], max(_ELEMENTS_A_TASK // shape[-1], 64 * has_sums))

        def buffer(output: Output) -> jax.ShapeDtypeStruct:
            if output.kind == "whole":
                return jax.ShapeDtypeStruct(shape, self.instructions[output.value].dtype)
            parts = {"batch": (len(blocks) * extent[0], shape[-1]), "example": (len(blocks), extent[0], shape[-1])}
            return jax.ShapeDtypeStruct(parts.get(output.kind, shape[:-1]), F32)

        in_place = {output.replaces: index for index, output in enumerate(self.outputs) if output.replaces is not None}
        settings = {"fusion": self, "extents": (extent, *extents), "blocks": blocks}
        results = launch(_fused, list(map(buffer, self.outputs)), *inputs, in_place=in_place, **settings)
        return [total(y, F32) if output.kind in _SUMS else y for output, y in zip(self.outputs, results, strict=True)]


def flat(shape: tuple[int, ...]) -> tuple[int, ...]:
    """As (examples, positions, channels). A matrix is one example."""
    return (1, *shape) if len(shape) == 2 else (shape[0], math.prod(shape[1:-1]), shape[-1])


def _fused(*refs: Ref, fusion: Fusion, extents: tuple[tuple[int, ...], ...], blocks: Blocks) -> None:
    extent = examples, _, width = extents[0]
    inputs = [ref.reshape(*own) for ref, own in zip(refs[len(fusion.outputs) :], extents[1:], strict=True)]
    outputs = {
        output: ref.reshape(-1, examples, width) if output.kind in _SUMS else ref.reshape(*extent[:2], -1)
        for output, ref in zip(fusion.outputs, refs, strict=False)
    }
    for example, positions in tasks(examples, blocks):
        sums = {output: scratch(width) for output in outputs if output.kind in _SUMS}
        for each in sums.values():
            clear(each)
        for position in loop(positions):
            across = {o: Variable(vector(REDUCTIONS[o.kind].neutral)) for o in outputs if o.kind in REDUCTIONS}
            for channels in loop(lanes(width)):
                values = _evaluate(fusion.instructions, inputs, extent, (example, position, channels))
                for output, target in outputs.items():
                    value = values[output.value]
                    if output in sums:
                        sums[output][channels] = sums[output][channels].read() + value
                    elif output in across:
                        across[output].value = _combined(output.kind, across[output].value, value, channels.size)
                    else:
                        target[example, position, channels] = value
            for output, held in across.items():
                outputs[output][example, position] = _over_lanes(output.kind, held.value)
        for output, own in sums.items():
            copy(outputs[output][positions.start // blocks.size, example], own)


def _evaluate(instructions: tuple[Instruction, ...], inputs: list[Ref], extent: Any, place: Any) -> list[Value]:
    values: list[Value] = []
    for name, operands, dtype, params in instructions:
        if name == "read":
            array = inputs[operands[0]]
            rows = (i if n == whole else i % n for i, n, whole in zip(place[:2], array.shape, extent, strict=False))
            value = array[(*rows, place[2] if array.shape[2] > 1 else Span(0, 1))].read()
        elif name == "constant":
            value = vector(float.fromhex(dict(params)["number"]))
            value = value != 0 if dtype == "bool" else value
        else:
            value = OPERATIONS[name](*(values[index] for index in operands), **dict(params))
            value = rounded(value) if dtype == BF16.name and name not in _EXACT else value
        values.append(value)
    return values


def _combined(kind: str, held: Value, new: Value, count: int) -> Value:
    """With only the first `count` lanes of `new`."""
    neutral, combine = REDUCTIONS[kind]
    return combine(held, shuffle(new, vector(neutral), [i if i < count else len(new) for i in range(len(new))]))


def _over_lanes(kind: str, value: Value) -> Value:
    for bit in range(int(math.log2(len(value)))):
        value = REDUCTIONS[kind].combine(value, shuffle(value, value, [i ^ 1 << bit for i in range(len(value))]))
    return value
