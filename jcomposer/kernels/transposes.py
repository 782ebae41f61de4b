"""Folds transposes into the matrix products beside them, as XLA would have done for its own."""

import collections
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from .jaxprs import variables

__all__ = ["fold_transposes"]


def fold_transposes(jaxpr: Jaxpr) -> Jaxpr:
    """It leaves dead equations behind."""
    uses = collections.Counter[Any](
        x for atoms in (jaxpr.outvars, *(e.invars for e in jaxpr.eqns)) for x in variables(atoms)
    )
    sources: dict[Any, JaxprEqn] = {}
    equations = []
    for equation in jaxpr.eqns:
        name, makers = equation.primitive.name, [sources.get(id(x)) for x in equation.invars]
        if name == "dot_general":
            for side, maker in enumerate(makers):
                if maker and maker.primitive.name == "transpose":
                    equation = _with_operand(equation, side, maker)
        elif name == "transpose" and makers[0] and makers[0].primitive.name == "dot_general":
            equation = (uses[equation.invars[0]] == 1 and _swapped(makers[0], equation)) or equation
        sources.update(dict.fromkeys(map(id, equation.outvars), equation))
        equations.append(equation)
    return jaxpr.replace(eqns=equations)


def _with_operand(product: JaxprEqn, side: int, transpose: JaxprEqn) -> JaxprEqn:
    """If that is a matrix, or a batch of them, with its last two axes swapped."""
    (summed, batched), order = product.params["dimension_numbers"], transpose.params["permutation"]
    batch = tuple(range(len(order) - 2))
    if tuple(order) != (*batch, len(batch) + 1, len(batch)) or tuple(batched[side]) != batch or len(summed[side]) != 1:
        return product
    operands, summed = list(product.invars), list(summed)
    operands[side], summed[side] = transpose.invars[0], (order[summed[side][0]],)
    return product.replace(invars=operands, params=product.params | {"dimension_numbers": (tuple(summed), batched)})


def _swapped(product: JaxprEqn, transpose: JaxprEqn) -> JaxprEqn | None:
    """`(a @ b).T` is `b.T @ a.T`."""
    (summed, batched), rank = product.params["dimension_numbers"], product.outvars[0].aval.ndim
    batch, middle = len(batched[0]), product.invars[0].aval.ndim - len(summed[0])
    is_swap = tuple(transpose.params["permutation"]) == (*range(batch), *range(middle, rank), *range(batch, middle))
    if not is_swap or product.params["precision"] or any(getattr(product.params["out_sharding"], "spec", ())):
        return None
    params = product.params | {"dimension_numbers": (summed[::-1], batched[::-1]), "out_sharding": None}
    return product.replace(invars=product.invars[::-1], outvars=transpose.outvars, params=params)
