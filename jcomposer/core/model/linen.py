"""A Linen module as an nnx one, under its own variable names."""

import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
from flax import linen, nnx, traverse_util

from ...utils.errors import ConfigError
from ..random import named_key
from .batch_norms import guard_linen_batch_norm
from .modes import MODES, mode_arguments

__all__ = ["LinenModel"]


class _Settings(NamedTuple):
    axis: Any
    padding: Any
    strides: Any
    transpose_kernel: Any


class Scope(nnx.Module):
    """The variables of one Linen submodule, and which of Flax's layers that is, if it is known."""

    linen_type: str | None = None
    linen_layer: Any = None  # its settings


class LinenModel(Scope):
    """Initialises `module` at its first call, and passes it the mode, the keys and the mutable collections."""

    def __init__(self, module: linen.Module, rngs: nnx.Rngs) -> None:
        self.linen_module, self.linen_rngs = nnx.static(module), rngs.fork()
        self.linen_paths: tuple[tuple[str, ...], ...] | None = None
        self.deterministic = False

    @classmethod
    def around(cls, variables: Mapping[str, Any], module: linen.Module | None = None, sample: Any = None) -> Scope:
        """Existing variables. Without their module and an input or a tuple of them, layers are told by their names."""
        model = cls(module or linen.Module(), nnx.Rngs(0))
        layers: dict[tuple[str, ...], Any] = {}
        if module is not None and sample is not None:

            def look(*inputs: Any) -> None:
                layers.update(cls(module, nnx.Rngs(0))._initialize(*inputs)[1])

            jax.eval_shape(look, *(sample if isinstance(sample, tuple) else (sample,)))
        model._hold(variables, layers)
        for path, scope in nnx.iter_modules(model) if not layers else ():
            scope.linen_type = _guess_type(str(path[-1]) if path else "", vars(scope))  # type: ignore[attr-defined]
        return model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        keys = self._keys()
        if self.linen_paths is None:
            variables, layers = self._initialize(*args, **kwargs)
            self._refuse_unknown_mode(layers.values(), *args, *kwargs.values())
            self._hold(variables, layers)
        module, flags = self._in_mode(len(args), train=not self.deterministic)
        variables = self.variables()
        mutable = [] if self.deterministic else [name for name in variables if name != "params"]
        with linen.intercept_methods(guard_linen_batch_norm):
            outputs, updated = module.apply(variables, *args, rngs=keys, mutable=mutable, **flags | kwargs)
        for path, value in traverse_util.flatten_dict(dict(updated)).items():
            if path in (self.linen_paths or ()):
                self._variable(path).set_value(value)
        return outputs

    def variables(self) -> dict[str, Any]:
        """As `module.apply` takes them."""
        return traverse_util.unflatten_dict({path: self._variable(path).get_value() for path in self.linen_paths or ()})

    def _in_mode(self, given: int, *, train: bool) -> tuple[Any, dict[str, Any]]:
        """Linen has no modes. A field stands in for one, or else an argument beyond the first `given`."""
        module: Any = self.linen_module
        fields = {name: x == train for name, x in MODES.items() if isinstance(getattr(module, name, None), bool)}
        flags = mode_arguments(type(module).__call__, given, train=train)
        return module.clone(**fields) if fields else module, {n: x for n, x in flags.items() if n not in fields}

    def _refuse_unknown_mode(self, layers: Iterable[Any], *arguments: Any) -> None:
        """Without a mode, its dropout and batch norm are wrong either in training or in evaluation."""
        module, flags = self._in_mode(0, train=True)
        if flags or module is not self.linen_module or any(isinstance(x, bool) for x in arguments):
            return
        defaults = (each.default for each in inspect.signature(type(module).__call__).parameters.values())
        has_switch = any(isinstance(x, bool) for x in defaults)
        for layer in layers:
            drops = getattr(layer, "rate", 0) or getattr(layer, "dropout_rate", 0)
            can_drop = drops and hasattr(layer, "deterministic") and (has_switch or not layer.deterministic)
            if can_drop or isinstance(layer, linen.BatchNorm):
                raise ConfigError(
                    f"the Linen module has a {type(layer).__name__}, and cannot be told whether it is training. "
                    "Give it a field or an argument of __call__ that is called train or deterministic."
                )

    def _keys(self) -> dict[str, jax.Array]:
        key = self.linen_rngs()
        return {"params": key, "dropout": named_key(key, "dropout")}  # Linen takes any other stream from `params`

    def _initialize(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[tuple[str, ...], Any]]:
        """New variables, and the submodules by path. It runs in training mode, which may use more of them."""
        layers = {}

        def note(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            layers[context.module.path] = context.module
            return call(*args, **kwargs)

        module, flags = self._in_mode(len(args), train=True)
        with linen.intercept_methods(note):
            return module.init(self._keys(), *args, **flags | kwargs), layers

    def _hold(self, variables: Mapping[str, Any], layers: Mapping[tuple[str, ...], Any]) -> None:
        flat = traverse_util.flatten_dict(dict(linen.unbox(variables)))
        flat = {path: value for path, value in flat.items() if not isinstance(value, tuple)}  # not what is sown
        for (collection, *scopes, name), value in flat.items():
            owner: Any = self
            for scope in scopes:
                if not hasattr(owner, scope):
                    setattr(owner, scope, Scope())
                owner = getattr(owner, scope)
            if hasattr(owner, name):
                raise ConfigError(
                    f"two of the Linen module's variables are called {'.'.join([*scopes, name])}. Rename one."
                )
            kind = {"params": nnx.Param, "batch_stats": nnx.BatchStat}.get(collection, nnx.Variable)
            setattr(owner, name, kind(jax.numpy.asarray(value)))
        self.linen_paths = tuple(flat)
        for path, scope in list(nnx.iter_modules(self)):
            if isinstance(scope, Scope) and (layer := layers.get(tuple(map(str, path)))):
                scope.linen_type = next(c for c in type(layer).__mro__ if c.__module__.startswith("flax.")).__name__
                scope.linen_layer = _Settings(*(_hashable(getattr(layer, name, None)) for name in _Settings._fields))

    def _variable(self, path: tuple[str, ...]) -> Any:
        found: Any = self
        for name in path[1:]:
            found = getattr(found, name)
        return found


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


def _guess_type(name: str, held: Mapping[str, Any]) -> str | None:
    """Only where the variables or Flax's default names leave no doubt."""
    if "kernel" in held:
        is_conv = re.fullmatch(r"(.*_)?conv[\d_]*", name, re.IGNORECASE) and not re.search("up|trans|de_?conv", name)
        return "Dense" if held["kernel"].ndim == 2 else "Conv" if is_conv else None
    kinds = {"mean": "BatchNorm", "scale": "LayerNorm", "embedding": "Embed"}
    return next((kind for variable, kind in kinds.items() if variable in held), None)
