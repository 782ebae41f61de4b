"""How a model uses its weights, told from its traced program: in which order, and in which type."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from .variables import Skeleton, Variables

__all__ = ["read_only_as", "trace_layers"]

# These pick or move values, and so give the same whether a cast comes before or after.
_MOVES = {
    "transpose",
    "reshape",
    "slice",
    "dynamic_slice",
    "squeeze",
    "broadcast_in_dim",
    "stop_gradient",
    "select_n",
}


def trace_layers(
    skeleton: Skeleton, variables: Variables, call: Callable[[nnx.Module, Any], Any], inputs: Any
) -> dict[str, tuple[str, ...]]:
    """Each layer's parameters, in the order that `call(model, inputs)` first reads them. Shapes are enough."""
    names = list(variables.params)

    def traced(params: list[jax.Array], buffers: Any, inputs: Any) -> Any:
        return call(
            skeleton.merge(Variables(dict(zip(names, params, strict=True)), buffers), jax.random.key(0)), inputs
        )

    jaxpr = jax.make_jaxpr(traced)(list(variables.params.values()), variables.buffers, inputs).jaxpr
    layers: dict[str, tuple[str, ...]] = {}
    for name in dict.fromkeys(_uses(jaxpr, names)):
        owner = name.rpartition(".")[0] or name
        layers[owner] = (*layers.get(owner, ()), name)
    return layers


def _uses(jaxpr: Any, names: Sequence[str | None]) -> Iterator[str]:
    """The names of a program's inputs as they are read, looking into `jit`, `remat`, `cond` and the like."""
    named = {id(var): name for var, name in zip(jaxpr.invars, names, strict=False)}
    for equation in jaxpr.eqns:
        operands = [named.get(id(var)) for var in equation.invars]
        for inner in _called(equation):
            yield from _uses(inner, operands[-len(inner.invars) :])
        yield from filter(None, operands)


def read_only_as(dtype: Any, call: Callable[..., Any], weights: Mapping[Any, Any], *inputs: Any) -> frozenset[Any]:
    """The `weights` that `call(weights, *inputs)` casts to `dtype` before it computes anything with them."""

    def follow(jaxpr: Any, names: Sequence[str | None]) -> list[str | None]:
        """The weight that each output is a part of, if any."""
        named = {id(var): name for var, name in zip(jaxpr.invars, names, strict=True)}
        for equation in jaxpr.eqns:
            operands, kind = [named.get(id(var)) for var in equation.invars], equation.primitive.name
            if set(operands) <= {None} or (kind == "convert_element_type" and equation.params["new_dtype"] == dtype):
                continue
            if kind in _MOVES and len(read := set(operands) - {None}) == 1:
                named[id(equation.outvars[0])] = read.pop()
            elif kind == "jit":
                named |= zip(map(id, equation.outvars), follow(_called(equation)[0], operands), strict=True)
            else:
                inside = [follow(inner, operands[-len(inner.invars) :]) for inner in _called(equation)]
                wide.update(*inside or [operands])
        return [named.get(id(var)) for var in jaxpr.outvars]

    wide: set[str | None] = set()
    jaxpr = jax.make_jaxpr(call)(weights, *inputs).jaxpr
    wide.update(follow(jaxpr, [*sorted(weights), *[None] * (len(jaxpr.invars) - len(weights))]))
    return frozenset(name for name in weights if name not in wide)


def _called(equation: Any) -> list[Any]:
    """The programs inside an equation, whose inputs are its last operands."""
    params = equation.params
    called = [getattr(x, "jaxpr", x) for x in params.get("branches") or [params.get("jaxpr", params.get("call_jaxpr"))]]
    return [inner for inner in called if inner is not None and 0 < len(inner.invars) <= len(equation.invars)]
