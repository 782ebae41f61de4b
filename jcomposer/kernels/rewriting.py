"""Swaps kernels into a function as it is lowered for a CPU.

By then JAX has taken the gradients, so the kernels need no rules of their own for any transformation, and they reach
any model, however it calls its layers. On other platforms the function is lowered as it is.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import ad, batching, mlir
from jax.interpreters.partial_eval import dce_jaxpr

from . import choices
from .compiler import compiling_kernels, is_supported
from .fusing import fuse
from .jaxprs import equations_of, inlined, traced, with_inner
from .rows import Rows
from .transposes import fold_transposes

__all__ = ["with_kernels"]

T = TypeVar("T")

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_CONTROL_FLOW = {*_CALLS, "scan", "while", "cond", "checkpoint", "remat2"}
_CALLBACKS = {"debug_callback", "debug_print", "io_callback"}
_FEWEST_CHANNELS = 8  # that fill enough of a register


def with_kernels(function: Callable[[], T], rows: Rows = Rows()) -> T:  # noqa: B008
    """The result of `function`, which is pure, and takes its arrays from the trace around it."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    if closed.effects and any(map(_needs_jax, equations_of(closed.jaxpr))):
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(closed)())
    jaxpr = closed.jaxpr.replace(constvars=[], invars=closed.jaxpr.constvars)
    results = with_kernels_p.bind(*closed.consts, jaxpr=ClosedJaxpr(jaxpr, ()), rows=rows)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _needs_jax(equation: JaxprEqn) -> bool:
    """Whether it has an effect that JAX must see before lowering, as on a `Ref`."""
    return bool(equation.effects) and equation.primitive.name not in _CONTROL_FLOW | _CALLBACKS


def _rewritten(jaxpr: Jaxpr, rows: Rows) -> Jaxpr:
    heavy = [equation for equation in equations_of(jaxpr) if equation.primitive.name in choices.PRIMITIVES]
    # An array of another size, such as one of all pairs of rows, may be one that XLA never stores.
    stored = [*jaxpr.invars, *jaxpr.outvars, *(x for equation in heavy for x in (*equation.invars, *equation.outvars))]
    sizes = {size for x in stored if (size := math.prod(getattr(x.aval, "shape", ()))) >= choices.SMALLEST}
    # On a mesh, only the arrays that convolutions and pools handle are known to be split by rows.
    images = {shape for equation in heavy if (choice := choices.choose(equation, rows)) for shape in choice.images}
    traces: dict[Any, Jaxpr] = {}

    def takes(shape: tuple[int, ...]) -> bool:
        suits = len(shape) > 1 and shape[-1] >= _FEWEST_CHANNELS and math.prod(shape) in sizes
        return suits and (rows.shards == 1 or shape in images)

    def swapped(equation: JaxprEqn) -> Sequence[JaxprEqn]:
        if choice := choices.choose(equation, rows):
            key = (equation.primitive, *(x.aval for x in equation.invars), *equation.params.items())
            traces[key] = traces.get(key) or traced(choice.function, [x.aval for x in equation.invars])
            return inlined(traces[key], equation)
        return [with_inner(rewritten, equation) if equation.primitive.name in _CONTROL_FLOW else equation]

    @functools.cache
    def rewritten(jaxpr: Jaxpr) -> Jaxpr:
        jaxpr = fold_transposes(jaxpr.replace(eqns=list(_flattened(jaxpr.eqns, takes))))
        jaxpr = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]
        return jaxpr.replace(eqns=[new for old in fuse(jaxpr, takes, rows) for new in swapped(old)])

    return rewritten(jaxpr)


def _flattened(equations: Sequence[JaxprEqn], takes: Callable[[tuple[int, ...]], bool]) -> Iterator[JaxprEqn]:
    """With calls such as `relu` and `where` written out, so that they can be fused."""
    for equation in equations:
        is_call = equation.primitive.name in _CALLS and not equation.effects
        if is_call and any(takes(getattr(x.aval, "shape", ())) for x in (*equation.invars, *equation.outvars)):
            (body,) = jaxprs_in_params(equation.params)
            if not body.constvars:
                yield from _flattened(inlined(body, equation), takes)
                continue
        yield equation


def _plain(*arrays: Any, jaxpr: ClosedJaxpr, rows: Rows) -> list[Any]:
    return jaxpr_as_fun(jaxpr)(*arrays)


def _lower(context: mlir.LoweringRuleContext, *arrays: Any, jaxpr: ClosedJaxpr, rows: Rows) -> Any:
    return mlir.core_call_lowering(context, *arrays, name="with_kernels", call_jaxpr=jaxpr)


def _lower_for_cpu(context: mlir.LoweringRuleContext, *arrays: Any, jaxpr: ClosedJaxpr, rows: Rows) -> Any:
    module = context.module_context
    is_split_by_rows = getattr(module.axis_context, "num_devices", None) == rows.shards  # or all would be gathered
    if not is_supported() or not is_split_by_rows or module.lowering_parameters.for_export:
        return _lower(context, *arrays, jaxpr=jaxpr, rows=rows)
    with compiling_kernels():
        return _lower(context, *arrays, jaxpr=ClosedJaxpr(_rewritten(jaxpr.jaxpr, rows), ()), rows=rows)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, rows: Rows) -> Any:
    moving = {index: tangent for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def function(own: dict[int, Any]) -> list[Any]:
        return jaxpr_as_fun(jaxpr)(*(own.get(index, x) for index, x in enumerate(primals)))

    return jax.jvp(function, [{index: primals[index] for index in moving}], [moving])


def _batch(axis: Any, arrays: Sequence[Any], axes: Sequence[int | None], *, jaxpr: ClosedJaxpr, rows: Rows) -> Any:
    def function(*own: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        results = dict(enumerate(jaxpr_as_fun(jaxpr)(*own)))
        mapped = {index: y for index, y in results.items() if getattr(y, "batch_dim", None) is not None}
        return mapped, {index: y for index, y in results.items() if index not in mapped}

    batched = jax.vmap(function, tuple(axes), (0, None), axis_name=axis.name, axis_size=axis.size)
    mapped, shared = with_kernels(lambda: batched(*arrays), rows)
    results = dict(sorted((mapped | shared).items()))
    return list(results.values()), [0 if index in mapped else None for index in results]


with_kernels_p = Primitive("with_kernels")
with_kernels_p.multiple_results = True
with_kernels_p.def_impl(_plain)
with_kernels_p.def_effectful_abstract_eval(lambda *_, jaxpr, rows: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(with_kernels_p, _lower)
mlir.register_lowering(with_kernels_p, _lower_for_cpu, platform="cpu")
ad.primitive_jvps[with_kernels_p] = _jvp
batching.fancy_primitive_batchers[with_kernels_p] = _batch
