"""Weights that do not train, and so cost neither gradients nor moments."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from glob import escape
from typing import Any

import jax
from flax import nnx

from ..core.arguments import checked
from ..core.model.job import Job
from ..core.model.modules import extend, layers_by_path
from ..core.model.variables import Frozen, retype, split
from ..core.paths import matches
from ..core.step.method import Method, SearchSpace, Stage
from ..layers.surgery import returns_copy
from ..utils.components import as_list
from ..utils.errors import ConfigError, require, suggest

__all__ = ["Freeze", "apply_freeze"]


class _WithRunningStatistics(nnx.Module):
    stock_class: type

    def __call__(self, x: jax.Array, use_running_average: bool | None = None, **options: Any) -> jax.Array:
        return super().__call__(x, True, **options)


@returns_copy
@checked
def apply_freeze(model: nnx.Module, weights: str | Sequence[str]) -> nnx.Module:
    """A copy of `model` in which what these globs match is no `nnx.Param`, and batch norms keep their statistics."""
    model, globs = nnx.clone(model), as_list(weights)
    require(globs, "weights", "needs a glob, such as 'layer1.*'.")
    names = [name for group in split(model)[1] for name in group]
    for glob in globs:
        if not any(matches(name, [glob]) for name in names):
            raise ConfigError(f"'{glob}' matches no weight. {suggest(glob, names[:200])}")
    for path, held in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        if matches(".".join(map(str, path)), globs):
            retype(held, Frozen)
    require(split(model)[1].params, "weights", "leaves nothing to train.")
    for name, layer in layers_by_path(model).items():
        if isinstance(layer, nnx.BatchNorm) and matches(f"{name}.mean".lstrip("."), globs):
            kind = getattr(layer, "stock_class", type(layer))
            extend(layer, _WithRunningStatistics).stock_class = kind
    return model


@dataclass(frozen=True)
class Freeze(Method):
    """Keeps some weights as they are. The config's key `freeze` is short for it."""

    weights: str | Sequence[str] = ()

    stage = Stage.REWRITE + 85  # after LoRA, whose adapters it can name
    by_hand = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", tuple(as_list(self.weights)))

    @classmethod
    def search_space(cls, job: Job) -> SearchSpace | None:
        """The first layers that the loss calls, each under the shortest path that holds no later one."""
        layers = list(job.layers.values())

        def first(share: float) -> list[str]:
            count = round(share * len(layers))
            early, late = ([name for names in part for name in names] for part in (layers[:count], layers[count:]))
            holders = {path for name in late for path in _paths_to(name)}
            paths = (next((path for path in _paths_to(name) if path not in holders), None) for name in early)
            return [escape(path) for path in dict.fromkeys(paths) if path]

        return {"weights": [first(share) for share in (0.5, 0.75, 0.25)]} if len(layers) >= 8 else None

    def rewrite(self, model: nnx.Module, key: jax.Array, job: Job) -> nnx.Module:
        return apply_freeze(model, self.weights)


def _paths_to(name: str) -> Iterator[str]:
    return itertools.accumulate(name.split("."), "{}.{}".format)
