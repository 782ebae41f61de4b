"""Sharded weights travel in 16 bits, where that changes nothing but rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import Task, make_step
from jcomposer.models import MLP, Classification, LanguageModeling
from jcomposer.optim import make_optimizer
from jcomposer.parallel import make_layout
from tests.support import assert_close, points


class Mixed(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(64, 32, rngs=rngs)
        self.plain, self.looped, self.also_wide = (nnx.Linear(32, 32, rngs=rngs) for _ in range(3))
        self.exact = nnx.Linear(32, 32, dtype=jnp.float32, rngs=rngs)

    def __call__(self, ids):
        x = self.plain(self.exact(self.embed(ids)))
        x, _ = jax.lax.scan(lambda x, _: (self.looped(x), None), x, length=2)
        return self.also_wide(x).sum(-1) + jnp.square(self.also_wide.kernel[...]).sum()


def test_only_weights_that_are_never_read_in_32_bits_are_narrowed():
    task, batch = Task(loss=lambda model, batch, key: model(batch["x"])), {"x": np.zeros(8, int)}
    step, _ = make_step(Mixed, task, optax.sgd(1), precision="bf16", sample=batch)
    assert step.job.narrow_weights == {"plain.kernel", "looped.kernel"}


def test_a_frequent_token_s_gradient_is_summed_in_32_bits():
    """In 16, a sum of equal terms stops at 256 of them."""

    def trained(devices):
        def model(rngs):
            return nnx.Sequential(nnx.Embed(64, 32, rngs=rngs), nnx.Linear(32, 64, rngs=rngs))

        layout, batch = make_layout(fsdp=devices), {"input_ids": np.full((4, 4096), 3)}
        task = LanguageModeling(predict=lambda model, batch: model(batch["input_ids"]))
        step, state = make_step(model, task, optax.sgd(1), precision="bf16", sample=batch, layout=layout)
        assert "layers.0.embedding" in step.job.narrow_weights
        return step(state, layout.put(batch))[0].params["layers.0.embedding"]

    assert_close(trained(2), trained(1), 5e-3)


@pytest.mark.long
@pytest.mark.parametrize("axes", [{"fsdp": 8}, {"replicas": 2, "fsdp": 2, "tensor": 2}])
def test_muon_gives_the_same_with_each_matrix_on_one_device(axes):
    def model(rngs):
        return MLP(6, 4, [64, 128, 64, 64, 36], rngs=rngs)

    def trained(**axes):
        layout = make_layout(**axes)
        step, state = make_step(model, Classification(), make_optimizer("muon"), layout=layout)
        return step(step(state, layout.put(points(16)))[0], layout.put(points(16)))[0].params

    assert_close(trained(**axes), trained(fsdp=1), 1e-4)


def test_evaluation_reads_every_weight_in_32_bits():
    options = {"precision": "bf16", "sample": points(8), "layout": make_layout(fsdp=2)}
    step, state = make_step(lambda rngs: MLP(6, 4, [256], rngs=rngs), Classification(), optax.sgd(1), **options)

    def kernel(train):
        read = jax.jit(lambda x: step.abstract_model.instantiate(x, jax.random.key(0), train=train).fc1.kernel[...])
        return read(state.variables)

    assert np.array_equal(kernel(False), state.params["fc1.kernel"])
    assert np.array_equal(kernel(True), state.params["fc1.kernel"].astype(jnp.bfloat16).astype(jnp.float32))
