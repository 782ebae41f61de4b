"""A Linen module as an nnx one, under its own variable names."""

import inspect
from collections.abc import Mapping
from typing import Any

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


class Scope(nnx.Module):
    """The variables of one Linen submodule."""


class LinenModel(nnx.Module):
    """Initialises `module` at its first call, and passes it the mode, the keys and the mutable collections."""

    def __init__(self, module: linen.Module, rngs: nnx.Rngs) -> None:
        self.linen_module, self.linen_rngs = nnx.static(module), rngs.fork()
        self.linen_paths: tuple[tuple[str, ...], ...] | None = None
        self.deterministic = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        taken = inspect.signature(type(self.linen_module).__call__).parameters
        positional = list(taken)[1 : 1 + len(args)]
        flags: dict[str, Any] = {
            name: value for name, value in _MODE_ARGUMENTS.items() if name in taken and name not in positional
        }
        key = self.linen_rngs()
        keys = {"params": key, "dropout": named_key(key, "dropout")}  # Linen takes any other stream from `params`
        if self.linen_paths is None:  # in training mode, which may use more layers
            self._hold(self.linen_module.init(keys, *args, **flags | kwargs))
            switches = [name for name, argument in taken.items() if isinstance(argument.default, bool)]
            if not flags and (switches or "batch_stats" in self.variables()):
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

    def _hold(self, variables: Mapping[str, Any]) -> None:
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

    def _variable(self, path: tuple[str, ...]) -> Any:
        found: Any = self
        for name in path[1:]:
            found = getattr(found, name)
        return found
