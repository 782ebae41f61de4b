"""Batch-norm statistics measured anew, for weights that training never ran with."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from ..model.abstract_model import AbstractModel
from ..model.variables import Arrays, Variables, split
from ..random import named_key
from ..task.batch import Batch, count_rows, split_microbatches
from .flight import InFlight

__all__ = ["measure_statistics"]

Sums = tuple[Arrays, Arrays]  # each statistic's weighted sum, and its weight


def measure_statistics(
    abstract: AbstractModel, variables: Variables, seed: jax.Array, batches: Iterable[Batch]
) -> Arrays:
    """The buffers, with each running statistic replaced by its plain mean over `batches`."""
    layout, job = abstract.layout, abstract.job
    names = [name for name in job.skeleton.statistics if jnp.issubdtype(variables.buffers[name].dtype, jnp.floating)]

    def updated(variables: Variables, start: float, microbatch: Batch, key: jax.Array) -> Arrays:
        buffers = variables.buffers | {name: jnp.full_like(variables.buffers[name], start) for name in names}
        model = abstract.instantiate(variables._replace(buffers=buffers), key, train=True)
        job.task.losses(model, layout.split_inputs(microbatch), named_key(key, "loss"))
        written = split(model)[1].buffers
        return {name: written[name] for name in names}

    def observe(variables: Variables, microbatch: Batch, key: jax.Array) -> Sums:
        """A running mean becomes `m * old + (1 - m) * new`, so two starts reveal m, and a third that it is one."""
        zero, one, two = (updated(variables, start, microbatch, key) for start in (0, 1, 2))
        is_mean = {n: jnp.all(abs(two[n] - 2 * one[n] + zero[n]) < 1e-4 * (1 + abs(zero[n]))) for n in names}
        return {n: is_mean[n] * zero[n] for n in names}, {n: is_mean[n] * (1 - one[n] + zero[n]) for n in names}

    @functools.partial(jax.jit, compiler_options=dict(layout.compiler_options))
    @abstract.accelerated
    def include(sums: Sums, variables: Variables, seed: jax.Array, index: jax.Array, batch: Batch) -> Sums:
        key = jax.random.fold_in(named_key(jax.random.key(seed), "statistics"), index)
        batch = abstract.prepare(batch, named_key(key, "data")) if abstract.prepare else batch
        stack = split_microbatches(batch, job.microbatches)[0]
        observed = jax.lax.map(lambda x: observe(variables, *x), (stack, jax.random.split(key, count_rows(stack))))
        return jax.tree.map(lambda total, new: total + new.sum(0), sums, observed)

    def finish(buffers: Arrays, sums: Sums) -> Arrays:
        totals, weights = sums  # a layer that never ran, or keeps something else, has no weight
        return buffers | {n: jnp.where(weights[n] > 1e-6, totals[n] / weights[n], buffers[n]) for n in names}

    zeros = {name: np.zeros(job.variables.buffers[name].shape, job.variables.buffers[name].dtype) for name in names}
    sums = layout.distribute((zeros, zeros))
    in_flight: InFlight[Sums] = InFlight()
    for index, batch in enumerate(batches):
        counter = layout.distribute(np.uint32(index))
        with layout.reading_batches():
            in_flight.add(sums := include(sums, variables, seed, counter, batch))
    return jax.jit(finish, out_shardings=layout.shardings(variables.buffers))(variables.buffers, sums)
