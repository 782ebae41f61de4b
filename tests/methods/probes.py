"""Ways to watch one method at work inside the real step."""

from unittest import mock

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jcomposer import Method, make_step
from jcomposer.models import Classification
from tests.reference import from_torch_layout


class Spy(Method):
    """Keeps the batch as the model gets it."""

    stage = 10_000
    seen = None

    def batch(self, context, batch):
        jax.debug.callback(lambda batch: setattr(Spy, "seen", jax.device_get(batch)), batch)
        return batch


def batch_after(listed, model, batch, task=None, **options):
    """What the methods make of `batch` in the first step, and that step's metrics."""
    step, state = make_step(model, task or Classification(), optax.sgd(0.1), [*listed, Spy()], **options)
    _, metrics = jax.block_until_ready(step(state, batch))
    jax.effects_barrier()
    return Spy.seen, metrics


def flax_weights(named, index=...):
    """`fc1.weight` and `fc1.bias` under Flax's names and in its layout."""
    return {name.replace("weight", "kernel"): from_torch_layout(value[index]) for name, value in named.items()}


class TanhNet(nnx.Module):
    """The network of Composer's recorded runs."""

    def __init__(self, weights):
        for name in ("fc1", "fc2"):
            layer = nnx.Linear(*weights[f"{name}.kernel"].shape, rngs=nnx.Rngs(0))
            layer.kernel[...], layer.bias[...] = weights[f"{name}.kernel"], weights[f"{name}.bias"]
            setattr(self, name, layer)

    def __call__(self, x):
        return self.fc2(jnp.tanh(self.fc1(x)))


def recorded_run(case, method):
    """Repeats a recorded run, and yields the step object, the state and the metrics after each batch."""
    args, size = case.args, case.args["batch_size"]
    step, state = make_step(
        TanhNet(flax_weights(case.under("init/"))),
        Classification(),
        optax.sgd(args["sgd"]["lr"], args["sgd"]["momentum"]),
        [method],
        max_duration=args["max_duration"],
        batches_per_epoch=args["batches_per_epoch"],
        microbatches=size // args["microbatch_size"],
    )
    for done in range(step.job.timeline.total_steps):
        start = done % args["batches_per_epoch"] * size
        state, metrics = step(state, (case["x"][start : start + size], case["y"][start : start + size]))
        yield step, state, metrics


def flops(step, batch, done):
    with mock.patch("jcomposer.kernels.rewriting.is_supported", return_value=False):  # XLA cannot count the kernels'
        return step.trace(batch, done).lower().compile().cost_analysis()["flops"]
