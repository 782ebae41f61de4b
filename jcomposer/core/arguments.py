"""Short errors for what habits from PyTorch pass to a method, an optimizer or a plain function."""

import functools
import numbers
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..utils.errors import ConfigError, require, suggest
from ..utils.time import Time
from ..utils.validation import arguments_of

__all__ = ["TakesSettings", "are_alike", "checked", "countable", "refuse_torch"]

P = ParamSpec("P")
T = TypeVar("T")

_PLAIN = {bool: "true or false", int: "a number", float: "a number", str: "text", Time: "a time", Sequence: "a list"}


class TakesSettings(type):
    """For a dataclass of settings: it takes the old names in `renamed`, and a built-in one checks their kinds."""

    def __call__(cls, *args: Any, **given: Any) -> Any:
        known, renamed = arguments_of(cls), getattr(cls, "renamed", {})
        settings = {name if name in known else renamed.get(name, name): value for name, value in given.items()}
        if len(settings) < len(given):
            raise ConfigError(f"{cls.__name__} got one argument under two names: {', '.join(given)}.")
        if cls.__module__.startswith("jcomposer."):
            advice = f"{cls.__name__} takes only its settings: no model, parameters, optimizer or schedule."
            for name, value in [*zip(known, args, strict=False), *settings.items()]:
                require(
                    name in known, name, f"is unknown. {suggest(name, known)}" + f" {advice}" * (not np.isscalar(value))
                )
                _check_plain(name, known[name].annotation, value, advice)
        return super().__call__(*args, **settings)


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Holds arguments against their annotations. Other libraries' tensors and pictures become arrays."""
    known = arguments_of(function)
    advice = f"The arguments of {function.__name__} are {', '.join(known)}."

    def native(name: str, value: Any) -> Any:
        require(name != "optimizers", name, "is not needed. Make the optimizer for the model that this returns.")
        require(name in known, name, f"is unknown. {advice}")
        annotation = known[name].annotation
        if name == "grads":
            is_model = any(map(_is_key, jax.tree.leaves(value)))
            require(not is_model, name, "must be gradients, as nnx.grad returns them, and not a model.")
        require(name == "key" or not _is_key(value), name, f"got a random key. Pass that as key=. {advice}")
        if name == "key":
            problem = f"must be a JAX key, such as jax.random.key(0) or rngs(), not {_briefly(value)}."
            require(value is None or isinstance(value, jax.Array | np.ndarray), name, problem)
        elif annotation is nnx.Module:
            problem = f"must be an nnx.Module, not {_briefly(value)}. See docs/methods.md for other models."
            require(isinstance(value, nnx.Module), name, problem)
        elif typing.get_origin(annotation) is Callable:
            refuse_torch(name, value)
        elif annotation is jax.Array:
            require(not np.isscalar(value), name, f"must be an array, not {value!r}. {advice}")
            return value if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct) else _array(name, value)
        elif annotation is Any and any(map(_is_foreign, jax.tree.leaves(value))):
            return jax.tree.map(lambda leaf: _array(name, leaf) if _is_foreign(leaf) else leaf, value)
        _check_plain(name, annotation, value, advice)
        return value

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> T:
        first = [native(*pair) for pair in zip(known, args, strict=False)]
        return function(*first, *args[len(first) :], **{name: native(name, x) for name, x in options.items()})

    return call


def are_alike(*trees: Any) -> bool:
    return len(set(map(jax.tree.structure, trees))) == 1


def countable(steps: int, *key: str) -> int:
    """`steps`, if the device's 32-bit counter can reach them."""
    if steps >= 2**31:
        raise ConfigError("is more than the 2,147,483,647 steps that a run can have.", key)
    return steps


def refuse_torch(name: str, function: Any) -> None:
    modules = [getattr(function, "__module__", None), *(kind.__module__ for kind in type(function).__mro__)]
    is_torch = any(str(module).startswith(("torch.", "torchmetrics.")) for module in modules)
    require(not is_torch, name, "is PyTorch's, and cannot take JAX's arrays. Use one of Optax's or jcomposer's.")


def _check_plain(name: str, annotation: Any, value: Any, advice: str) -> None:
    """Only where the annotation allows nothing but numbers, text, times and lists."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = [typing.get_origin(each) or each for each in (typing.get_args(annotation) if is_union else [annotation])]
    kinds = [{Literal: str, tuple: Sequence}.get(kind, kind) for kind in kinds]
    if not set(kinds) <= {*_PLAIN, types.NoneType}:
        return
    if value is None or isinstance(value, str | Time):
        fits: set[Any] = {types.NoneType} if value is None else {str, Time}
    elif isinstance(value, numbers.Real) or (getattr(value, "ndim", None) == 0):
        fits = {bool, int, float, Time, str}
    else:
        fits = {Sequence} if isinstance(value, Sequence) or getattr(value, "ndim", None) == 1 else set()
    require(fits & set(kinds), name, f"expected {_PLAIN[kinds[0]]}, not {_briefly(value)}. {advice}")


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _is_foreign(leaf: Any) -> bool:
    return not (np.isscalar(leaf) or isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct))


def _array(name: str, value: Any) -> jax.Array:
    if isinstance(value, nnx.Variable):
        return jnp.asarray(value[...])
    try:
        return jnp.asarray(np.asarray(value))
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(f"must hold JAX or NumPy arrays, not {_briefly(value)}.", (name,)) from None


def _briefly(value: Any) -> str:
    if value is None or np.isscalar(value):
        return repr(value)
    return f"a value of type {type(value).__module__}.{type(value).__name__}".replace("builtins.", "")
