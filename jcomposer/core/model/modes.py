"""Training and eval mode, however a model spells it, and the parts of a model that stay in eval mode."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from flax import nnx

from .modules import extend, layers_by_path

__all__ = ["MODES", "InEval", "mode_arguments", "pass_mode", "set_mode"]

# The usual names of a field or an argument that holds the mode, each with its value in training.
_FLAX = {"deterministic": False, "use_running_average": False}
_OTHERS = {"train": True, "training": True, "is_train": True, "is_training": True, "inference": False, "is_eval": False}
MODES = _FLAX | _OTHERS


class InEval(NamedTuple):
    """The paths of the layers that were in eval mode when the model was given.

    Attributes:
        chosen: Those beside others in training mode, so that the user must have meant it.
        loaded: Those of a model that was all in eval mode. That says nothing, since every loaded model is.
    """

    chosen: tuple[str, ...] = ()
    loaded: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: nnx.Module) -> "InEval":
        layers, chosen, loaded = layers_by_path(model), list[str](), list[str]()
        for names in (_FLAX, _OTHERS):  # apart, since `model.eval()` sets only Flax's
            modes = {path: mode for path, layer in layers.items() if (mode := _mode(layer, names)) is not None}
            training = [path for path, mode in modes.items() if mode]
            others = (path for path, mode in modes.items() if not mode and _has_effect(layers[path]))
            (chosen if training else loaded).extend(p for p in others if not any(_is_in(x, p) for x in training))
        return cls(tuple(chosen), tuple(loaded))

    def staying(self, params: Collection[str], without_gradient: Collection[str]) -> tuple[str, ...]:
        """The chosen ones, and those of the rest that lie in a part which does not learn, such as a teacher."""

        def is_fixed(path: str) -> bool:
            while not (own := [name for name in params if _is_in(name, path)]) and path:
                path = path.rpartition(".")[0]
            return all(name in without_gradient for name in own)

        return tuple(dict.fromkeys([*self.chosen, *filter(is_fixed, self.loaded)]))


def set_mode(model: nnx.Module, *, train: bool, eval_parts: Collection[str] = ()) -> None:
    """As `model.train()` and `model.eval()` do, but also for fields such as `training`."""
    layers = layers_by_path(model)
    for layer in layers.values():
        _set(layer, _OTHERS, train)
    (type(model).train if train else type(model).eval)(model)  # a field may hide the method
    for path in layers.keys() & set(eval_parts):
        _set(layers[path], MODES, False)


def mode_arguments(call: Callable[..., Any], given: int, *, train: bool) -> dict[str, bool]:
    """Those that the method `call` takes, beyond its first `given` arguments."""
    taken = list(inspect.signature(call).parameters)[1 + given :]
    return {name: value == train for name, value in MODES.items() if name in taken}


def pass_mode(model: nnx.Module, *, train: bool) -> None:
    """A model that takes its mode as an argument now gets it in each call that leaves it out.

    So do the layers of a `Sequential`, which has no way to pass it on.
    """
    stacks = [layer for layer in layers_by_path(model).values() if isinstance(layer, nnx.Sequential)]
    for layer in [model, *(layer for stack in stacks for layer in stack.layers if isinstance(layer, nnx.Module))]:
        _pass_mode(layer, train)


def _pass_mode(model: nnx.Module, train: bool) -> None:
    """Flax's own layers take their mode too, but have it as a field, which may have been left in eval mode."""
    call = type(model).__call__
    taken = mode_arguments(call, 0, train=train) if callable(model) else {}
    if taken and not any(hasattr(model, name) for name in taken.keys() & _FLAX):
        extend(model, _TakesMode).missing_mode = lambda given: mode_arguments(call, given, train=train)


class _TakesMode(nnx.Module):
    missing_mode: Callable[[int], dict[str, bool]]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **self.missing_mode(len(args)) | kwargs)


def _mode(layer: Any, names: Mapping[str, bool]) -> bool | None:
    """Whether it is in training mode, if it has one."""
    return next((x == names[name] for name, x in vars(layer).items() if name in names and isinstance(x, bool)), None)


def _set(layer: Any, names: Mapping[str, bool], train: bool) -> None:
    for name, value in names.items():
        if isinstance(vars(layer).get(name), bool):
            setattr(layer, name, value == train)


def _has_effect(layer: Any) -> bool:
    return getattr(layer, "rate", getattr(layer, "dropout_rate", None)) != 0


def _is_in(path: str, part: str) -> bool:
    return not part or f"{path}.".startswith(f"{part}.")
