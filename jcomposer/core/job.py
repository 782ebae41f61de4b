"""What a method may know about the run that it takes part in."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from .batch import Batch
from .errors import ConfigError
from .task import Task
from .timeline import Timeline
from .variables import Skeleton, Variables

__all__ = ["Job"]


@dataclass(frozen=True, eq=False)
class Job:
    """The task, the timeline, and the shapes of the model and its data. It holds no real array."""

    task: Task
    timeline: Timeline
    skeleton: Skeleton
    variables: Variables
    sample: Batch | None

    @property
    def batch(self) -> Batch:
        """The shapes and types of a training batch, before any method has changed it."""
        if self.sample is None:
            raise ConfigError("this needs the shapes of a batch. Pass one as sample=.")
        return self.sample

    @functools.cached_property
    def outputs(self) -> Any:
        """The shapes and types of the model's outputs for `batch`."""

        def predict(variables: Variables, batch: Batch) -> Any:
            return self.task.outputs(self.skeleton.merge(variables, jax.random.key(0)), batch)

        return jax.eval_shape(predict, self.variables, self.batch)

    @functools.cached_property
    def layers(self) -> dict[str, tuple[str, ...]]:
        """Each layer's parameters, in the order that the loss first uses them. nnx would sort by name."""

        def loss(params: list[jax.Array], buffers: Any, batch: Batch) -> Any:
            variables, key = Variables(dict(zip(names, params, strict=True)), buffers), jax.random.key(0)
            return self.task.losses(self.skeleton.merge(variables, key), batch, key)

        names, params = list(self.variables.params), list(self.variables.params.values())
        jaxpr = jax.make_jaxpr(loss)(params, self.variables.buffers, self.batch).jaxpr
        layers: dict[str, tuple[str, ...]] = {}
        for name in dict.fromkeys(_uses(jaxpr, names)):
            owner = name.rpartition(".")[0] or name
            layers[owner] = (*layers.get(owner, ()), name)
        return layers


def _uses(jaxpr: Any, names: Sequence[str | None]) -> Iterator[str]:
    """The names of a program's inputs as they are read, looking into `jit`, `remat` and the like."""
    named = {id(var): name for var, name in zip(jaxpr.invars, names, strict=False)}
    for equation in jaxpr.eqns:
        operands = [named.get(id(var)) for var in equation.invars]
        inner = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
        inner = getattr(inner, "jaxpr", inner)
        if inner is not None and len(inner.invars) == len(operands):
            yield from _uses(inner, operands)
        yield from filter(None, operands)
