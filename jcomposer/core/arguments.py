"""Checks the arguments of a method, an optimizer or a plain function against their annotations."""

import functools
import math
import numbers
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..utils.errors import ConfigError, require, require_choice, suggest
from ..utils.time import Time
from ..utils.validation import arguments_of, without_metadata

__all__ = [
    "BelowOne",
    "NonNegative",
    "NonNegativeInt",
    "Positive",
    "PositiveInt",
    "Range",
    "Share",
    "Steps",
    "TakesSettings",
    "TracedShare",
    "UpToOne",
    "are_alike",
    "checked",
    "countable",
    "refuse_torch",
]

P = ParamSpec("P")
T = TypeVar("T")

_PLAIN = {bool: "true or false", int: "a number", float: "a number", str: "text", Time: "a time", Sequence: "a list"}
_MOST_STEPS = 2**31 - 1  # the step counter on the device is an int32


@dataclass(frozen=True)
class Range:
    """The numbers that an argument takes, as in `Annotated[float, Range(0, 1, "[)")]`."""

    low: int
    high: float = math.inf
    ends: Literal["[]", "[)", "(]"] = "[]"
    advice: str = ""

    def __contains__(self, value: Any) -> bool:
        excluded = {"[)": self.high, "(]": self.low}.get(self.ends)
        return bool(self.low <= value <= self.high and value != excluded)

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"be above {self.low}" if self.ends == "(]" else f"be {self.low} or more"
        wording = {
            "[]": "lie between {} and {:,}",
            "[)": "be at least {} and below {}",
            "(]": "be above {} and at most {}",
        }
        return wording[self.ends].format(self.low, self.high)


NonNegative = Annotated[float, Range(0)]
Positive = Annotated[float, Range(0, ends="(]")]
Share = Annotated[float, Range(0, 1)]
TracedShare = Annotated[jax.typing.ArrayLike, Range(0, 1)]
BelowOne = Annotated[float, Range(0, 1, "[)")]
UpToOne = Annotated[float, Range(0, 1, "(]")]
NonNegativeInt = Annotated[int, Range(0)]
PositiveInt = Annotated[int, Range(1)]
Steps = Annotated[int, Range(1, _MOST_STEPS)]


class TakesSettings(type):
    """For a dataclass of settings: it takes the old names in `renamed`, and checks ranges and choices."""

    def __call__(cls, *args: Any, **given: Any) -> Any:
        known, renamed = arguments_of(cls), getattr(cls, "renamed", {})
        settings = {name if name in known else renamed.get(name, name): value for name, value in given.items()}
        if len(settings) < len(given):
            raise ConfigError(f"{cls.__name__} got one argument under two names: {', '.join(given)}.")
        for name, value in [*zip(known, args, strict=False), *settings.items()]:
            if cls.__module__.startswith("jcomposer."):
                advice = f"{cls.__name__} takes only its settings: no model, parameters, optimizer or schedule."
                if name not in known:
                    unknown = f"is unknown. {suggest(name, known)}"
                    raise ConfigError(unknown if np.isscalar(value) else f"{unknown} {advice}", (name,))
                _check_plain(name, known[name].annotation, value, advice)
            if name in known:
                _check_allowed(name, known[name].annotation, value)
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
        _check_allowed(name, annotation, value)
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
    if steps > _MOST_STEPS:
        raise ConfigError(f"is more than the {_MOST_STEPS:,} steps that a run can have.", key)
    return steps


def refuse_torch(name: str, function: Any) -> None:
    modules = [getattr(function, "__module__", None), *(kind.__module__ for kind in type(function).__mro__)]
    is_torch = any(str(module).startswith(("torch.", "torchmetrics.")) for module in modules)
    fix = "Use one of Optax's or jcomposer's. A run also takes a PyTorch loss as its task, as in task=nn.MSELoss()."
    require(not is_torch, name, f"is PyTorch's, and cannot take JAX's arrays. {fix}")


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _check_allowed(name: str, annotation: Any, value: Any) -> None:
    """An array is not held against a range, since it may be traced."""
    if typing.get_origin(annotation) is Literal:
        require_choice(value, name, typing.get_args(annotation))
    for allowed in (each for kind in _alternatives(annotation) for each in getattr(kind, "__metadata__", ())):
        if isinstance(allowed, Range) and isinstance(value, numbers.Real) and value not in allowed:
            raise ConfigError(f"must {allowed}. {allowed.advice}".rstrip(), (name,))


def _check_plain(name: str, annotation: Any, value: Any, advice: str) -> None:
    """Only where the annotation allows nothing but numbers, text, times and lists."""
    kinds = [typing.get_origin(each) or each for each in map(without_metadata, _alternatives(annotation))]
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
