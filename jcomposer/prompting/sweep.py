"""A run's model, applied to all the rows of some `Buckets`."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from ..core.model.abstract_model import AbstractModel
from ..core.model.variables import Variables
from ..core.random import named_key
from ..core.step.flight import InFlight
from ..core.task.batch import Batch, count_rows
from .buckets import Buckets

__all__ = ["Sweep", "Watch"]

Watch = Callable[[Iterable[Batch]], Iterator[Batch]]


class Sweep:
    """`function(model, batch, key)` for all rows, on the model's devices. Every process takes part and gets all."""

    def __init__(
        self, model: AbstractModel, buckets: Buckets, function: Callable[[Any, Batch, jax.Array], Any]
    ) -> None:
        self.buckets, self._model, layout = buckets, model, model.layout

        def sweep(variables: Variables, seed: jax.Array, batch: Batch) -> Any:
            key = named_key(jax.random.key(seed), "prompting")
            return function(model.instantiate(variables, key, train=False), layout.split_rows(batch), key)

        options = dict(layout.compiler_options)
        self._compiled = jax.jit(sweep, out_shardings=layout.replicated, compiler_options=options)

    def __call__(self, variables: Variables, seed: jax.Array, size: int, watch: Watch = iter) -> Any:
        apply = functools.partial(self._apply, variables, seed, watch)
        return self.buckets.map(apply, size, self._model.layout.batch_shards)

    def traces(self, size: int) -> list[jax.stages.Traced]:
        """Its programs, from shapes alone."""
        layout = self._model.layout
        variables = layout.abstract(self._model.job.variables)
        seed = jax.ShapeDtypeStruct((), np.uint32, sharding=layout.replicated)
        samples = self.buckets.samples(size, layout.batch_shards)
        return [self._compiled.trace(variables, seed, layout.as_put(batch)) for batch in samples]

    def try_out(self, variables: Variables, seed: jax.Array, size: int) -> None:
        """Runs each of them once, to see that it fits in memory."""
        list(self._apply(variables, seed, iter, self.buckets.samples(size, self._model.layout.batch_shards)))

    def _apply(self, variables: Variables, seed: jax.Array, watch: Watch, batches: Iterable[Batch]) -> Iterator[Any]:
        in_flight: InFlight[Any] = InFlight()
        for batch in watch(map(self._put, batches)):
            with self._model.layout.reading_batches():
                result = self._compiled(variables, seed, batch)
            yield from jax.device_get(in_flight.add(result))
        yield from jax.device_get(in_flight.drain())

    def _put(self, batch: Batch) -> Batch:
        layout, rows = self._model.layout, count_rows(batch)
        return layout.put({name: x[layout.share(rows)] for name, x in batch.items()}, rows)
