"""Batch-norm statistics measured anew, for weights that training never ran with."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from .batch import Batch, count_rows, split_microbatches
from .flight import InFlight
from .program import Program
from .random import named_key
from .variables import Arrays, Variables, split

__all__ = ["measure_statistics"]


def measure_statistics(program: Program, variables: Variables, seed: jax.Array, batches: Iterable[Batch]) -> Arrays:
    """The buffers, with each running statistic replaced by its plain mean over `batches`."""
    layout, job = program.layout, program.job
    if not job.skeleton.statistics:
        return variables.buffers

    def observe(variables: Variables, microbatch: Batch, key: jax.Array) -> Arrays:
        model = program.private_model(variables, key, train=True)
        model.set_attributes(nnx.BatchNorm, momentum=0.0, raise_if_not_found=False)
        job.task.losses(model, layout.split_rows(microbatch), named_key(key, "loss"))
        return {name: split(model)[1].buffers[name] for name in job.skeleton.statistics}

    def include(variables: Variables, seed: jax.Array, count: jax.Array, batch: Batch) -> Arrays:
        key = jax.random.fold_in(named_key(jax.random.key(seed), "statistics"), count)
        batch = program.prepare(batch, named_key(key, "data")) if program.prepare else batch
        stack = split_microbatches(batch, program.microbatches)[0]
        keys = jax.random.split(key, count_rows(stack))
        observed = jax.lax.map(lambda inputs: observe(variables, *inputs), (stack, keys))
        old = variables.buffers
        return old | {name: old[name] + (jnp.mean(new, 0) - old[name]) / (count + 1) for name, new in observed.items()}

    compiled = jax.jit(include, out_shardings=layout.shardings(variables.buffers))
    in_flight: InFlight[Arrays] = InFlight()
    for count, batch in enumerate(batches):
        counter = jax.device_put(np.uint32(count), layout.replicated)
        with layout.reading_batches():
            variables = variables._replace(buffers=compiled(variables, seed, counter, batch))
        in_flight.add(variables.buffers)
    return variables.buffers
