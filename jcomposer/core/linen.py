"""A Linen module as an nnx one, under its own variable names."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from flax import linen, nnx, traverse_util

from .errors import ConfigError, warn
from .random import named_key

__all__ = ["LinenModel"]

# Linen has no modes. These are the usual names of the argument that stands in for one, with its value in training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_train": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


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
        flags, keys = self._flags(len(args)), self._keys()
        if self.linen_paths is None:
            self._hold(*self._initialize(*args, **kwargs))
            taken = inspect.signature(type(self.linen_module).__call__).parameters.values()
            if not flags and (any(isinstance(x.default, bool) for x in taken) or "batch_stats" in self.variables()):
                warn("The Linen module cannot be told whether it is training. Give __call__ an argument `train`.")
        kwargs = {name: value != self.deterministic for name, value in flags.items()} | kwargs
        variables = self.variables()
        mutable = [] if self.deterministic else [name for name in variables if name != "params"]
        outputs, updated = self.linen_module.apply(variables, *args, rngs=keys, mutable=mutable, **kwargs)
        for path, value in traverse_util.flatten_dict(dict(updated)).items():
            if path in (self.linen_paths or ()):
                self._variable(path).set_value(value)
        return outputs

    def variables(self) -> dict[str, Any]:
        """As `module.apply` takes them."""
        return traverse_util.unflatten_dict({path: self._variable(path).get_value() for path in self.linen_paths or ()})

    def _flags(self, given: int) -> dict[str, Any]:
        """The module's arguments for its mode, apart from the first `given`, with their values in training."""
        taken = list(inspect.signature(type(self.linen_module).__call__).parameters)[1 + given :]
        return {name: value for name, value in _MODE_ARGUMENTS.items() if name in taken}

    def _keys(self) -> dict[str, jax.Array]:
        key = self.linen_rngs()
        return {"params": key, "dropout": named_key(key, "dropout")}  # Linen takes any other stream from `params`

    def _initialize(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[tuple[str, ...], Any]]:
        """New variables, and the submodules by path. It runs in training mode, which may use more of them."""
        layers = {}

        def note(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            layers[context.module.path] = context.module
            return call(*args, **kwargs)

        with linen.intercept_methods(note):
            return self.linen_module.init(self._keys(), *args, **self._flags(len(args)) | kwargs), layers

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
