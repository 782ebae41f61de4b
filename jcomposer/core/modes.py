"""Training and eval mode, however a model spells it, and the parts of a model that stay in eval mode."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from flax import nnx

from .modules import extend, layers_by_path

__all__ = ["MODES", "eval_parts", "keep_eval_parts", "mode_arguments", "pass_mode", "set_mode"]

# The usual names of a field or an argument that holds the mode, each with its value in training.
_FLAX = {"deterministic": False, "use_running_average": False}
_OTHERS = {"train": True, "training": True, "is_train": True, "is_training": True}
MODES = _FLAX | _OTHERS


def set_mode(model: nnx.Module, *, train: bool) -> None:
    """As `model.train()` and `model.eval()` do, but also for fields such as `training`, and not for the eval parts."""
    layers = layers_by_path(model).values()
    for layer in layers:
        _set(layer, _OTHERS, train)
    (type(model).train if train else type(model).eval)(model)  # a field may hide the method
    for layer in filter(_is_kept, layers):
        _set(layer, MODES, False)


def mode_arguments(call: Callable[..., Any], given: int, *, train: bool) -> dict[str, bool]:
    """Those that the method `call` takes, beyond its first `given` arguments."""
    taken = list(inspect.signature(call).parameters)[1 + given :]
    return {name: value == train for name, value in MODES.items() if name in taken}


def pass_mode(model: nnx.Module, *, train: bool) -> None:
    """A model that takes its mode as an argument now gets it in each call that leaves it out."""
    if arguments := mode_arguments(call := type(model).__call__, 0, train=train):
        order = list(inspect.signature(call).parameters)[1:]
        extend(model, _TakesMode).mode = tuple((order.index(name), name, x) for name, x in arguments.items())


def keep_eval_parts(model: nnx.Module, without_gradient: Callable[[], Collection[str]]) -> None:
    """Marks the layers that the user has put in eval mode, so that they stay so in training.

    Every loaded model is in eval mode as a whole, which says nothing. Then only the parts that do not learn stay so.
    """
    layers = layers_by_path(model)
    kept: set[str] = set()
    for names in (_FLAX, _OTHERS):
        modes = {path: mode for path, layer in layers.items() if (mode := _mode(layer, names)) is not None}
        training = [path for path, mode in modes.items() if mode]
        resting = [path for path, mode in modes.items() if not mode and not any(_is_in(x, path) for x in training)]
        if resting and not training:
            params = [".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))]
            fixed = without_gradient()
            resting = [path for path in resting if _is_kept(layers[path]) or _is_fixed(path, params, fixed)]
        kept.update(resting)
    for path, layer in layers.items():
        if path in kept or _is_kept(layer):
            layer.stays_in_eval = path in kept


def eval_parts(model: nnx.Module) -> list[str]:
    """The paths of the marked layers, but for those that the mode does not change."""
    layers = {path: layer for path, layer in layers_by_path(model).items() if _is_kept(layer)}
    return [path for path, layer in layers.items() if getattr(layer, "rate", getattr(layer, "dropout_rate", 1))]


class _TakesMode(nnx.Module):
    mode: tuple[tuple[int, str, bool], ...]  # each argument's position, name and value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        missing = {name: value for position, name, value in self.mode if position >= len(args)}
        return super().__call__(*args, **missing | kwargs)  # type: ignore[misc]


def _mode(layer: Any, names: Mapping[str, bool]) -> bool | None:
    """Whether it is in training mode, if it has one."""
    return next((x == names[name] for name, x in vars(layer).items() if name in names and isinstance(x, bool)), None)


def _set(layer: Any, names: Mapping[str, bool], train: bool) -> None:
    for name, value in names.items():
        if isinstance(vars(layer).get(name), bool):
            setattr(layer, name, value == train)


def _is_kept(layer: Any) -> bool:
    return getattr(layer, "stays_in_eval", False)


def _is_in(path: str, part: str) -> bool:
    return not part or f"{path}.".startswith(f"{part}.")


def _is_fixed(path: str, params: Collection[str], fixed: Collection[str]) -> bool:
    """Whether the smallest part around this layer that has parameters learns none of them."""
    while not (own := [name for name in params if _is_in(name, path)]) and path:
        path = path.rpartition(".")[0]
    return all(name in fixed for name in own)
