"""Gathers a jaxpr's elementwise equations and sums over images into as few passes over memory as it can.

Such an equation waits until something else needs its result. The pass that computes it then also does all that is
ready and reads the same arrays. Values in between are computed again wherever they are needed, and not stored.
"""

import collections
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .fusion import Fusion, Instruction
from .jaxprs import inlined, variables
from .pointwise import OPERATIONS
from .rows import Rows

__all__ = ["fuse"]

Shape = tuple[int, ...]

_DTYPES = {"float32", "bfloat16", "bool"}
_ON_BOOLEANS = {"and", "or", "not", "select_n", "convert_element_type", "broadcast_in_dim", "copy", "stop_gradient"}
_MOST_READS = 2  # a value that comes from more arrays than this is stored for its later users


def fuse(
    equations: Sequence[JaxprEqn], results: Sequence[Any], shapes: Collection[Shape], rows: Rows
) -> list[JaxprEqn]:
    """The same computation, with passes over the arrays of these `shapes`, whose last axis is the channels."""
    fusable = {equation.outvars[0]: equation for equation in equations if _is_fusable(equation, shapes)}
    if not fusable:
        return list(equations)
    others = [equation for equation in equations if not equation.outvars or equation.outvars[0] not in fusable]
    wanted = {*variables(results), *(x for equation in others for x in variables(equation.invars))}
    wanted |= {x for x, equation in fusable.items() if _is_sum(equation)}
    users, waiting = collections.defaultdict(set), collections.defaultdict[Shape, dict[Var, JaxprEqn]](dict)
    for y, equation in fusable.items():
        waiting[_shape(equation)][y] = equation
        for x in variables(equation.invars):
            users[x].add(y)
    unknown, ordered = {y for equation in equations for y in equation.outvars}, []

    def compute(x: Var) -> None:
        if x in unknown:
            group = _group(x, waiting[_shape(fusable[x])], unknown, wanted)
            kept = _kept(group, wanted, lambda y: any(z in unknown and z not in group for z in users[y]))
            ordered.extend(_as_kernel(group, kept, rows))
            unknown.difference_update(kept)
            for y in reversed(group):  # what has no later user is done with
                if y in kept or unknown.isdisjoint(users[y]):
                    unknown.discard(y)
                    del waiting[_shape(group[y])][y]

    for equation in equations:
        waits = bool(equation.outvars) and equation.outvars[0] in fusable
        for x in variables(equation.invars):
            if not waits or (x in fusable and (_is_sum(fusable[x]) or x.aval.shape != _shape(equation))):
                wanted.add(x)
                compute(x)
        if not waits:
            ordered.append(equation)
            unknown.difference_update(equation.outvars)
    for x in variables(results):
        compute(x)
    return ordered


def _group(goal: Var, waiting: dict[Var, JaxprEqn], unknown: set[Var], wanted: set[Var]) -> dict[Var, JaxprEqn]:
    """The equations of the pass that computes `goal`, in order."""
    reads: dict[Var, frozenset[Var]] = {}
    for y, equation in waiting.items():
        if all(x not in unknown or (x in reads and not _is_sum(waiting[x])) for x in variables(equation.invars)):
            reads[y] = _reads(equation, reads)
    needed = {goal, *(y for y in reads if y in wanted and not reads[y].isdisjoint(reads[goal]))}
    for y in reversed(reads):
        if y in needed:
            needed.update(variables(waiting[y].invars))
    return {y: waiting[y] for y in reads if y in needed}


def _kept(group: dict[Var, JaxprEqn], wanted: set[Var], is_used_later: Callable[[Var], bool]) -> list[Var]:
    """The values that a pass stores, and then its sums."""
    reads: dict[Var, frozenset[Var]] = {}
    for y, equation in group.items():
        if y not in wanted:
            reads[y] = _reads(equation, reads)
            if len(reads[y]) > _MOST_READS and is_used_later(y):
                del reads[y]
    return sorted((y for y in group if y not in reads), key=lambda y: _is_sum(group[y]))


def _reads(equation: JaxprEqn, earlier: dict[Var, frozenset[Var]]) -> frozenset[Var]:
    """The whole arrays that it takes to compute this."""
    whole = (x for x in variables(equation.invars) if x.aval.shape == _shape(equation))
    return frozenset().union(*(earlier.get(x, {x}) for x in whole))


def _as_kernel(group: dict[Var, JaxprEqn], kept: list[Var], rows: Rows) -> list[JaxprEqn]:
    instructions: list[Instruction] = []
    indices: dict[Any, int] = {}
    inputs: dict[tuple[Var, Shape], int] = {}

    def add(instruction: Instruction) -> int:
        if instruction not in indices:
            indices[instruction] = len(instructions)
            instructions.append(instruction)
        return indices[instruction]

    def operand(x: Any, equation: JaxprEqn) -> int:
        if isinstance(x, Literal):
            return add(Instruction("constant", (), x.aval.dtype.name, (("number", float(x.val).hex()),)))
        if x in group:
            return indices[x]
        return add(Instruction("read", (inputs.setdefault((x, _extent(x, equation)), len(inputs)),), x.aval.dtype.name))

    for y, equation in group.items():
        operands, name = tuple(operand(x, equation) for x in equation.invars), equation.primitive.name
        indices[y] = (
            operands[0] if _is_sum(equation) else add(Instruction(name, operands, y.aval.dtype.name, _params(equation)))
        )
    stored = tuple(indices[y] for y in kept if not _is_sum(group[y]))
    summed = tuple((indices[y], 0 not in group[y].params["axes"]) for y in kept if _is_sum(group[y]))
    signature = tuple((x.aval.shape, x.aval.dtype, extent) for x, extent in inputs)
    last = group[kept[-1]]
    jaxpr = _traced(Fusion(tuple(instructions), stored, summed), _shape(last), signature, rows)
    return inlined(jaxpr, last.replace(invars=[x for x, _ in inputs], outvars=kept))


@functools.lru_cache(1024)  # layers that are alike share a trace
def _traced(fusion: Fusion, shape: Shape, signature: tuple[Any, ...], rows: Rows) -> Jaxpr:
    def own_rows(*inputs: jax.Array) -> list[jax.Array]:
        return fusion((shape[0] // rows.shards, math.prod(shape[1:-1]), shape[-1]), *inputs)

    def run(*inputs: jax.Array) -> list[jax.Array]:
        flat = [x.reshape(extent) for x, (*_, extent) in zip(inputs, signature, strict=True)]
        has_rows = [len(x) > 1 for x in flat], [*(True for _ in fusion.stored), *(apart for _, apart in fusion.summed)]
        return [y.reshape(shape) if y.ndim == 3 else y for y in rows.map(own_rows, *has_rows)(*flat)]

    return jax.make_jaxpr(run)(*(jax.ShapeDtypeStruct(*each[:2]) for each in signature)).jaxpr


def _is_fusable(equation: JaxprEqn, shapes: Collection[Shape]) -> bool:
    name = equation.primitive.name
    if not (name in OPERATIONS or _is_sum(equation)) or (shape := _shape(equation)) not in shapes:
        return False
    dtypes = {x.aval.dtype.name for x in (*equation.invars, *equation.outvars)}
    if not dtypes <= _DTYPES or (equation.invars[0].aval.dtype == bool and name not in _ON_BOOLEANS):
        return False
    if _is_sum(equation):
        return dtypes == {"float32"} and set(equation.params["axes"]) - {0} == set(range(1, len(shape) - 1))
    is_plain = len(equation.invars) == 3 if name == "select_n" else not equation.params.get("accuracy")
    return is_plain and all(_extent(x, equation) for x in equation.invars)


def _extent(x: Any, equation: JaxprEqn) -> Shape:
    """An operand's shape as (examples, pixels, channels). It is empty if that does not describe it."""
    shape, own = _shape(equation), x.aval.shape
    axes = list(equation.params.get("broadcast_dimensions", range(len(own))))
    first, *pixels, last = (own[axes.index(axis)] if axis in axes else 1 for axis in range(len(shape)))
    fits = axes == sorted(axes) and math.prod(pixels) in (1, math.prod(shape[1:-1]))
    return (first, math.prod(pixels), last) if fits else ()


def _params(equation: JaxprEqn) -> tuple[tuple[str, Any], ...]:
    if "new_dtype" in equation.params:
        return (("new_dtype", np.dtype(equation.params["new_dtype"]).name),)
    return (("y", equation.params["y"]),) if "y" in equation.params else ()


def _is_sum(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "reduce_sum"


def _shape(equation: JaxprEqn) -> Shape:
    """Of the arrays that it passes over."""
    return (equation.invars if _is_sum(equation) else equation.outvars)[0].aval.shape
