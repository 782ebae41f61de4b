"""Replacing the layers of any nnx model, in a copy."""

import dis
import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from flax import nnx

from ..core.model.tracing import trace_layers
from ..core.model.variables import split
from ..utils.errors import ConfigError, warn

__all__ = ["call_order", "replace_layers", "returns_copy"]

P = ParamSpec("P")
T = TypeVar("T")


def replace_layers(
    model: nnx.Module,
    replace: Callable[[str, Any], nnx.Module | None],
    *,
    looking_for: str,
    skip: type | tuple[type, ...] = (),
) -> nnx.Module:
    """A copy of `model` in which each layer became `replace(path, layer)`, unless that is None.

    `replace` gets the copy's layers, so it may change and reuse them. A shared layer stays shared.

    Args:
        looking_for: What `replace` acts on. Finding none is an error that says so.
        skip: Types of layer to leave alone, with all they hold, so that nothing is wrapped twice.
    """
    visited: dict[int, tuple[nnx.Module, nnx.Module]] = {}  # holds the old layer, so that its id stays its own
    replaced = []

    def visit(path: str, layer: Any) -> Any:
        if not isinstance(layer, nnx.Module) or isinstance(layer, skip):
            return layer
        if id(layer) not in visited:
            visited[id(layer)] = (layer, layer)
            for name, child in list(vars(layer).items()):
                if (changed := visit_children(f"{path}.{name}".lstrip("."), child)) is not child:
                    setattr(layer, name, changed if isinstance(changed, nnx.Module) else nnx.data(changed))
            if (new := replace(path, layer)) is not None:
                visited[id(layer)] = (layer, new)
                replaced.append(path)
        return visited[id(layer)][1]

    def visit_children(path: str, child: Any) -> Any:
        """An attribute is a layer, or a plain container of them, or neither."""
        leaves, treedef = jax.tree.flatten_with_path(child, is_leaf=lambda x: isinstance(x, nnx.Module | nnx.Variable))
        new = [
            visit(".".join([path, *(jax.tree_util.keystr((k,), simple=True) for k in keys)]), x) for keys, x in leaves
        ]
        unchanged = all(after is before for after, (_, before) in zip(new, leaves, strict=True))
        return child if unchanged else jax.tree.unflatten(treedef, new)

    result = visit("", nnx.clone(model))
    if not replaced:
        raise ConfigError(f"found nothing to change. The method looks for {looking_for}.")
    return result


def call_order(model: nnx.Module, *inputs: Any) -> list[str]:
    """The paths of the layers that hold parameters, as `model(*inputs)` first uses them. Shapes are enough."""
    return list(trace_layers(*split(model), lambda model, inputs: model(*inputs), inputs))


def returns_copy(function: Callable[P, T]) -> Callable[P, T]:
    """Warns a caller who throws the result away, as Composer's in-place functions allow."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        caller = sys._getframe(1)
        following = next(op for op in dis.get_instructions(caller.f_code) if op.offset > caller.f_lasti)
        result = function(*args, **kwargs)
        if following.opname == "POP_TOP":
            name = function.__name__
            warn(f"The result of {name} was never used. It returns a copy: write model = {name}(model).")
        return result

    return checked
