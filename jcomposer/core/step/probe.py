"""What a step measures for the host beside its metrics, and only on the steps that are due."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..model.job import Job
from ..model.variables import Arrays
from ..task.batch import Batch
from ..timeline.timeline import Timeline
from .state import TrainState

__all__ = ["Probe", "Reading", "Seen", "take_reading"]


@dataclass(frozen=True)
class Seen:
    """A step from inside. What a probe does not use is not computed.

    Attributes:
        batch: As the methods left it.
        grads: Of the parameters that train, before any clipping.
        before: The state that the step began with.
        after: Gives the state with this step's update.
        forward: Gives the model and the first microbatch, with the step's own dropout, and the key for the loss.
    """

    job: Job
    batch: Batch
    grads: Arrays
    before: TrainState
    after: Callable[[], TrainState]
    forward: Callable[[], tuple[nnx.Module, Batch, jax.Array]]


class Probe(Protocol):
    def period(self, timeline: Timeline) -> int:
        """It measures the steps whose number this divides."""

    def measure(self, seen: Seen) -> Arrays: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reading:
    """Named values in one array of float32, since each output of a step costs time on the host."""

    values: jax.Array
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, arrays: Arrays) -> "Reading":
        flat = [jnp.ravel(jnp.asarray(x, jnp.float32)) for x in arrays.values()]
        return cls(jnp.concatenate(flat) if flat else jnp.zeros(0), tuple((n, jnp.shape(x)) for n, x in arrays.items()))

    def fetch(self) -> dict[str, Any]:
        """Waits for the device."""
        ends = list(itertools.accumulate(math.prod(shape) for _, shape in self.shapes))
        parts = np.split(jax.device_get(self.values), ends)
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes, parts, strict=False)}


def take_reading(probe: Probe, seen: Seen) -> Reading:
    measure = jax.jit(lambda: Reading.of(probe.measure(seen)))  # so that it is traced once
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(measure))
    return jax.lax.cond((seen.before.step + 1) % probe.period(seen.job.timeline) == 0, measure, lambda: blank)
