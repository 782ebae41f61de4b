"""What a method may know about the run that it takes part in."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from ...utils.errors import ConfigError
from ..task.batch import Batch
from ..task.task import Task, weighted_sums
from ..timeline.timeline import Timeline
from .gradients import without_gradient
from .lookups import look_up_in
from .modes import InEval, pass_mode
from .precision import COMPUTE_TYPES, Precision, compute_in
from .tracing import read_only_as, trace_layers
from .variables import Arrays, Skeleton, Variables

__all__ = ["Job"]

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Job:
    """The task, the timeline, and the shapes of the model and its data. It holds no real array.

    Attributes:
        normalization: The channels' mean and standard deviation, where a built-in data set says that its
            images are `(values in [0, 1] - mean) / std`.
        in_eval: The layers that were in eval mode when the model was given.
    """

    task: Task
    timeline: Timeline
    skeleton: Skeleton
    variables: Variables
    sample: Batch | None
    microbatches: int = 1
    precision: Precision = "fp32"
    normalization: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    in_eval: InEval = InEval()

    @property
    def batch(self) -> Batch:
        """The shapes and types of a training batch, before any method has changed it."""
        if self.sample is None:
            raise ConfigError("the shapes of a batch are needed here. Pass a batch as sample=.")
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
        return trace_layers(self.skeleton, self.variables, self.losses, self.batch)

    @functools.cached_property
    def jaxpr(self) -> Any:
        """The loss as a program, for what cannot be told from the layers."""

        def loss(variables: Variables, batch: Batch) -> Any:
            return self.losses(self.skeleton.merge(variables, jax.random.key(0)), batch)

        return jax.make_jaxpr(loss)(self.variables, self.batch).jaxpr

    @functools.cached_property
    def narrow_weights(self) -> frozenset[str]:
        """Those that the loss only looks up, or reads in the compute type. They can travel in that type."""
        if self.precision == "fp32" or self.sample is None:
            return frozenset()

        def loss(weights: Arrays, variables: Variables, batch: Batch) -> Any:
            given = Variables(*({name: weights.get(name, x) for name, x in group.items()} for group in variables))
            model = self.skeleton.merge(given, jax.random.key(0))
            compute_in(model, self.precision)
            if self.task.reads_tokens:
                look_up_in(model, COMPUTE_TYPES[self.precision])
            return self.losses(model, batch)

        weights = {name: x for name, x in self.skeleton.weights(self.variables).items() if x.ndim > 1}
        weights = {name: x for name, x in weights.items() if x.dtype == jnp.float32}
        return read_only_as(COMPUTE_TYPES[self.precision], loss, weights, self.variables, self.batch)

    @functools.cached_property
    def eval_parts(self) -> tuple[str, ...]:
        """The paths of the layers that stay in eval mode while the rest trains."""

        def loss(params: Arrays, buffers: Arrays, batch: Batch) -> jax.Array:
            losses = self.losses(self.skeleton.merge(Variables(params, buffers), jax.random.key(0)), batch)
            return weighted_sums(losses, self.task.loss_weights(batch))["total"]

        fixed = without_gradient(loss, *self.variables, self.batch) if self.in_eval.loaded else ()
        return self.in_eval.staying(self.variables.params, fixed)

    def inspect(self, look: Callable[[nnx.Module], T]) -> T:
        """`look(model)`, for a model whose variables have shapes but no values."""
        seen = []
        jax.eval_shape(lambda held: seen.append(look(self.skeleton.merge(held, jax.random.key(0)))), self.variables)
        return seen[0]

    def losses(self, model: Any, batch: Batch) -> Any:
        """The task's, for tracing."""
        pass_mode(model, train=True)
        return self.task.losses(model, batch, jax.random.key(0))
