"""Small edits of jaxprs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, DropVar, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

__all__ = ["equations_of", "inlined", "traced", "variables", "with_inner"]


def variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def equations_of(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """At any depth."""
    seen, waiting = set[int](), [jaxpr]
    while waiting:
        for equation in waiting.pop().eqns:
            yield equation
            waiting += (inner := [each for each in jaxprs_in_params(equation.params) if id(each) not in seen])
            seen.update(map(id, inner))


def traced(function: Callable[..., Any], types: Sequence[Any]) -> Jaxpr:
    return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types)).jaxpr


def inlined(jaxpr: Jaxpr, call: JaxprEqn) -> list[JaxprEqn]:
    """The equations of `jaxpr`, between the inputs and outputs of `call`, and under its name."""
    names: dict[Var, Any] = dict(zip(jaxpr.invars, call.invars, strict=True))
    passed_on = []
    for inner, outer in zip(jaxpr.outvars, call.outvars, strict=True):
        if isinstance(outer, DropVar):
            continue
        if isinstance(inner, Literal) or inner in names:
            passed_on.append((inner, outer))
        else:
            names[inner] = outer

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [x if isinstance(x, Literal) else names.setdefault(x, Var(x.aval)) for x in atoms]

    def moved(equation: JaxprEqn) -> JaxprEqn:
        source = call.source_info.replace(name_stack=call.source_info.name_stack + equation.source_info.name_stack)
        return equation.replace(invars=renamed(equation.invars), outvars=renamed(equation.outvars), source_info=source)

    copies = (call.replace(renamed([inner]), [outer], jax.lax.copy_p, {}) for inner, outer in passed_on)
    return [*map(moved, jaxpr.eqns), *copies]


def with_inner(change: Callable[[Jaxpr], Jaxpr], equation: JaxprEqn) -> JaxprEqn:
    """With `change` made to the bodies of a loop, a branch or a call."""

    def changed(param: Any) -> Any:
        if isinstance(param, ClosedJaxpr):
            return ClosedJaxpr(change(param.jaxpr), param.consts)
        if type(param) is tuple:
            return tuple(map(changed, param))
        return change(param) if isinstance(param, Jaxpr) else param

    return equation.replace(params={name: changed(param) for name, param in equation.params.items()})
