"""The order in which a model uses its layers. nnx itself knows them only in alphabetical order."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from flax import nnx

from .variables import Skeleton, Variables

__all__ = ["trace_layers"]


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
        for inner in equation.params.get("branches") or [
            equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
        ]:
            inner = getattr(inner, "jaxpr", inner)
            if inner is not None and 0 < len(inner.invars) <= len(operands):
                yield from _uses(inner, operands[-len(inner.invars) :])
        yield from filter(None, operands)
