"""Gathers a jaxpr's elementwise equations and reductions into as few passes over memory as it can.

Such an equation waits until something else needs its result. The pass that computes it then also does all that is
ready and reads the same arrays. Values in between are computed again wherever they are needed, and not stored.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .fusion import Fusion, Instruction, Output, flat
from .jaxprs import inlined, traced, variables
from .pointwise import OPERATIONS
from .rows import Rows

__all__ = ["fuse"]

Shape = tuple[int, ...]
Group = dict[Var, JaxprEqn]  # by their results, in order

_DTYPES = {"float32", "bfloat16", "bool"}
_ON_BOOLEANS = {"and", "or", "not", "select_n", "convert_element_type", "broadcast_in_dim", "copy", "stop_gradient"}
_MOST_READS = 2  # a value that comes from more arrays than this is stored for its later users


def fuse(jaxpr: Jaxpr, takes: Callable[[Shape], bool], rows: Rows) -> list[JaxprEqn]:
    """The same computation, with a kernel for each pass over arrays whose shape it `takes`."""
    fusable = {equation.outvars[0]: equation for equation in jaxpr.eqns if _is_fusable(equation, takes)}
    others = [equation for equation in jaxpr.eqns if fusable.keys().isdisjoint(equation.outvars)]
    wanted = {*variables(jaxpr.outvars), *(x for equation in others for x in variables(equation.invars))}
    wanted |= {y for y, equation in fusable.items() if _reduces(equation)}
    users, waiting = collections.defaultdict(set), collections.defaultdict[Shape, Group](dict)
    for y, equation in fusable.items():
        waiting[_shape(equation)][y] = equation
        for x in variables(equation.invars):
            users[x].add(y)
    unknown, ordered = {y for equation in jaxpr.eqns for y in equation.outvars}, list[JaxprEqn]()
    arguments, results = set(jaxpr.invars), set(variables(jaxpr.outvars))

    def compute(goal: Var) -> None:
        if goal not in unknown:
            return
        group = _group(goal, waiting[_shape(fusable[goal])], unknown, wanted)
        kept = _kept(group, wanted, lambda y: any(z in unknown and z not in group for z in users[y]))
        updates = {y: group[y].invars[1] for y in kept if y in results and _is_update(group[y], arguments)}
        is_view = len(group) == 1 and group[goal].primitive.name == "broadcast_in_dim"
        ordered.extend(group.values() if is_view else _as_kernel(group, kept, updates, rows))
        for y in reversed(group):
            if y in kept or unknown.isdisjoint(users[y]):
                unknown.remove(y)
                del waiting[_shape(group[y])][y]

    for equation in jaxpr.eqns:
        waits = not fusable.keys().isdisjoint(equation.outvars)
        for x in variables(equation.invars):
            if not waits or (x in fusable and (_reduces(fusable[x]) or x.aval.shape != _shape(equation))):
                wanted.add(x)
                compute(x)
        if not waits:
            ordered.append(equation)
            unknown.difference_update(equation.outvars)
    for x in variables(jaxpr.outvars):
        compute(x)
    return ordered


def _group(goal: Var, waiting: Group, unknown: set[Var], wanted: set[Var]) -> Group:
    """The equations of the pass that computes `goal`."""
    reads: dict[Var, frozenset[Var]] = {}
    for y, equation in waiting.items():
        if all(x not in unknown or (x in reads and not _reduces(waiting[x])) for x in variables(equation.invars)):
            reads[y] = _reads(equation, reads)
    needed = {goal, *(y for y in reads if y in wanted and not reads[y].isdisjoint(reads[goal]))}
    for y in reversed(reads):
        if y in needed:
            needed.update(variables(waiting[y].invars))
    return {y: waiting[y] for y in reads if y in needed}


def _kept(group: Group, wanted: set[Var], is_used_later: Callable[[Var], bool]) -> list[Var]:
    reads: dict[Var, frozenset[Var]] = {}
    for y, equation in group.items():
        if y not in wanted:
            reads[y] = _reads(equation, reads)
            if len(reads[y]) > _MOST_READS and is_used_later(y):
                del reads[y]
    return [y for y in group if y not in reads]


def _reads(equation: JaxprEqn, earlier: dict[Var, frozenset[Var]]) -> frozenset[Var]:
    """The whole arrays that it takes to compute this."""
    whole = (x for x in variables(equation.invars) if x.aval.shape == _shape(equation))
    return frozenset().union(*(earlier.get(x, {x}) for x in whole))


def _is_update(equation: JaxprEqn, arguments: set[Var]) -> bool:
    """Whether it is `where(..., new, argument)`, as a step ends for each array of the state that it was donated."""
    return equation.primitive.name == "select_n" and not arguments.isdisjoint(variables(equation.invars[1:2]))


def _as_kernel(group: Group, kept: list[Var], updates: dict[Var, Any], rows: Rows) -> list[JaxprEqn]:
    instructions: dict[Instruction, int] = {}
    inputs: dict[tuple[Var, Shape], int] = {}
    values: dict[Var, int] = {}

    def add(name: str, operands: tuple[int, ...], like: Any, *params: tuple[str, Any]) -> int:
        return instructions.setdefault(Instruction(name, operands, like.aval.dtype.name, params), len(instructions))

    def operand(x: Any, equation: JaxprEqn) -> int:
        if isinstance(x, Literal):
            return add("constant", (), x, ("number", float(x.val).hex()))
        return values[x] if x in group else add("read", (inputs.setdefault((x, _extent(x, equation)), len(inputs)),), x)

    for y, equation in group.items():
        operands = tuple(operand(x, equation) for x in equation.invars)
        values[y] = operands[0] if _reduces(equation) else add(equation.primitive.name, operands, y, *_params(equation))
    replaced = {y: inputs[x, _extent(x, group[y])] for x, y in {x: y for y, x in updates.items()}.items()}
    outputs = [Output(values[y], _kind(group[y]), replaced.get(y)) for y in kept]
    fusion = Fusion(tuple(instructions), tuple(extent[1:] for _, extent in inputs), tuple(dict.fromkeys(outputs)))
    given = tuple((x.aval, extent[0] > 1) for x, extent in inputs)
    last = group[kept[-1]]
    jaxpr = _traced(fusion, _shape(last), given, tuple(zip((y.aval for y in kept), outputs, strict=True)), rows)
    return inlined(jaxpr, last.replace(invars=[x for x, _ in inputs], outvars=kept))


@functools.lru_cache(1024)  # layers that are alike share a trace
def _traced(fusion: Fusion, shape: Shape, inputs: tuple[Any, ...], outputs: tuple[Any, ...], rows: Rows) -> Jaxpr:
    """An input is its type and whether it has rows, and an output its type and its `Output`."""
    has_rows = [flag for _, flag in inputs], [output.kind != "batch" for output in fusion.outputs]
    run = rows.map(functools.partial(fusion, (shape[0] // rows.shards, *shape[1:])), *has_rows)

    def finished(y: jax.Array, like: Any) -> jax.Array:
        """A sum may be over the channels too."""
        return (y.sum(-1) if y.ndim > like.ndim else y).astype(like.dtype)

    def function(*arrays: jax.Array) -> list[jax.Array]:
        results = dict(zip(fusion.outputs, run(*arrays), strict=True))
        return [finished(results[output], like) for like, output in outputs]

    return traced(function, [like for like, _ in inputs])


def _is_fusable(equation: JaxprEqn, takes: Callable[[Shape], bool]) -> bool:
    name = equation.primitive.name
    if not (name in OPERATIONS or _reduces(equation)) or not takes(_shape(equation)):
        return False
    dtypes = {x.aval.dtype.name for x in (*equation.invars, *equation.outvars)}
    if not dtypes <= _DTYPES or (equation.invars[0].aval.dtype == bool and name not in _ON_BOOLEANS):
        return False
    is_plain = len(equation.invars) == 3 if name == "select_n" else not equation.params.get("accuracy")
    fits = (not x.aval.shape if isinstance(x, Literal) else _extent(x, equation) for x in equation.invars)
    return bool(is_plain and _kind(equation) and all(fits))


def _kind(equation: JaxprEqn) -> Any:
    """As an `Output`'s, or None for a reduction that is none of those."""
    if not _reduces(equation):
        return "whole"
    axes, last = set(equation.params["axes"]), len(_shape(equation)) - 1
    if axes == {last}:
        return equation.primitive.name.removeprefix("reduce_")
    if equation.primitive.name == "reduce_sum" and axes >= set(range(1, last)):
        return "batch" if 0 in axes else "example" if last > 1 else None
    return None


def _extent(x: Any, equation: JaxprEqn) -> Shape:
    """An operand's shape as (examples, positions, channels). It is empty if that does not describe it."""
    shape, own = _shape(equation), x.aval.shape
    axes = list(equation.params.get("broadcast_dimensions", range(len(own))))
    sizes = tuple(own[axes.index(axis)] if axis in axes else 1 for axis in range(len(shape)))
    first = next((axis for axis in range(1, len(shape) - 1) if sizes[axis] > 1), len(shape))
    return flat(sizes) if axes == sorted(axes) and sizes[first:-1] == shape[first:-1] else ()


def _params(equation: JaxprEqn) -> list[tuple[str, Any]]:
    if "new_dtype" in equation.params:
        return [("new_dtype", np.dtype(equation.params["new_dtype"]).name)]
    return [("y", equation.params["y"])] if "y" in equation.params else []


def _reduces(equation: JaxprEqn) -> bool:
    return equation.primitive.name in ("reduce_sum", "reduce_max")


def _shape(equation: JaxprEqn) -> Shape:
    """Of the arrays that it passes over."""
    return (equation.invars if _reduces(equation) else equation.outvars)[0].aval.shape
