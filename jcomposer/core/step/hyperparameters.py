"""The rate, the weight decay and the schedule's lengths, as arguments of the step and not constants in it.

Runs that differ only in those then compile to the same program, which the compile cache has.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from ..model.variables import Arrays
from .update import first_update, taking_any_extras

__all__ = ["Hyperparameter", "hyperparameters_of", "tunable", "with_hyperparameters"]

Hyperparameter = tuple[np.dtype, float]

_SCOPE = "tunable"


def tunable() -> Any:
    """A context or a decorator. The numbers that an optimizer computes with inside it are hyperparameters."""
    return jax.named_scope(_SCOPE)


def hyperparameters_of(optimizer: optax.GradientTransformation, params: Arrays) -> list[Hyperparameter]:
    """In the order of their first use."""
    jaxpr = jax.make_jaxpr(functools.partial(first_update, optimizer))(params, params).jaxpr
    found = (_hyperparameter(atom) for equation in filter(_is_tunable, jaxpr.eqns) for atom in equation.invars)
    return list(dict.fromkeys(filter(None, found)))


def with_hyperparameters(
    optimizer: optax.GradientTransformation, arrays: Mapping[Hyperparameter, jax.Array]
) -> optax.GradientTransformation:
    """`optimizer`, reading each from the array that holds its value."""

    def update(*args: Any, **extras: Any) -> Any:
        traced = jax.make_jaxpr(lambda: taking_any_extras(optimizer).update(*args, **extras), return_shape=True)
        closed, shapes = traced()
        inputs: dict[Any, Var] = {key: Var(jax.typeof(x)) for key, x in arrays.items()}

        def reading_inputs(equation: JaxprEqn) -> JaxprEqn:
            return equation.replace(invars=[inputs.get(_hyperparameter(x), x) for x in equation.invars])

        equations = [reading_inputs(each) if _is_tunable(each) else each for each in closed.jaxpr.eqns]
        jaxpr = closed.jaxpr.replace(constvars=[*closed.jaxpr.constvars, *inputs.values()], eqns=equations)
        results = jaxpr_as_fun(ClosedJaxpr(jaxpr, [*closed.consts, *arrays.values()]))()
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return optax.GradientTransformationExtraArgs(optimizer.init, update) if arrays else optimizer


def _is_tunable(equation: JaxprEqn) -> bool:
    return _SCOPE in str(equation.source_info.name_stack).split("/")


def _hyperparameter(atom: Any) -> Hyperparameter | None:
    """0 and 1 stay, since the compiler can do away with them."""
    if not isinstance(atom, Literal) or np.ndim(atom.val):
        return None
    value = np.asarray(atom.val).item()
    return None if abs(value) in (0, 1) else (atom.aval.dtype, value)
