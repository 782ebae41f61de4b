"""Counted FLOPs against formulas worked by hand. Nothing here compiles."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import methods
from jcomposer.callbacks.flops import Uncountable, model_flops
from jcomposer.core.model.blocks import Checkpointing
from jcomposer.core.step.step import Step
from jcomposer.core.task.task import Task
from jcomposer.core.timeline.timeline import Timeline
from jcomposer.models import MODELS, LanguageModeling
from jcomposer.utils.errors import JComposerError

ROWS, LENGTH, WIDTH, INNER, VOCAB, DEPTH = 4, 256, 16, 24, 50, 2
TOKENS = {"input_ids": np.zeros((ROWS, LENGTH), np.int32)}
ATTENTION = 2 * LENGTH * WIDTH  # multiplications a token, for the scores and for their use
SQUARES = Task(lambda model, batch, key: jnp.square(model(batch["x"])).reshape(len(batch["x"]), -1).mean(1))


def count(model, task, batch, listed=(), done=0, **options):
    step = Step(model, task, optax.sgd(0.1), listed, Timeline(100), sample=batch, **options)
    return model_flops(step, batch, done)


def llama(name="llama", **changes):
    sizes = {"num_hidden_layers": DEPTH, "num_attention_heads": 2, "hidden_size": WIDTH, "intermediate_size": INNER}
    return lambda rngs: MODELS.entries[name](**sizes | changes, vocab_size=VOCAB, rngs=rngs)


def test_a_transformer_costs_six_a_weight_and_token_however_the_step_is_arranged():
    options = {"microbatches": 2, "scan_layers": True, "activation_checkpointing": Checkpointing()}
    weights = DEPTH * (4 * WIDTH**2 + 3 * WIDTH * INNER) + WIDTH * VOCAB
    expected = 6 * ROWS * LENGTH * (weights + DEPTH * ATTENTION)
    assert count(llama(), LanguageModeling(chunks=3), TOKENS, [methods.SAM()], **options) == expected


def test_a_mixture_costs_only_the_experts_that_a_token_chose():
    block = 4 * WIDTH**2 + WIDTH * 8 + 2 * 3 * WIDTH * INNER + ATTENTION
    assert count(llama("mixtral"), LanguageModeling(), TOKENS) == 6 * ROWS * LENGTH * (DEPTH * block + WIDTH * VOCAB)


def test_frozen_weights_have_no_gradient_to_pay_for():
    adapter = methods.LoRA(r=2, target_modules="down_proj")
    # Nothing before the adapter needs a gradient, and the head passes one on without taking its own.
    passes = (4 * WIDTH**2 + 3 * WIDTH * INNER + ATTENTION) + 2 * INNER * 2 + 3 * 2 * WIDTH + 2 * WIDTH * VOCAB
    assert count(llama(num_hidden_layers=1), LanguageModeling(), TOKENS, [adapter]) == 2 * ROWS * LENGTH * passes


def convolutions(rngs):
    return nnx.Sequential(
        nnx.Conv(3, 8, (3, 3), rngs=rngs),
        nnx.Conv(8, 8, (3, 3), 2, feature_group_count=4, rngs=rngs),
        nnx.ConvTranspose(8, 2, (2, 2), (2, 2), rngs=rngs),
    )


@pytest.mark.parametrize(("done", "side"), [(0, 8), (99, 16)])
def test_convolutions_count_at_the_size_that_the_methods_leave(done, side):
    first, grouped, transposed = side**2 * 9 * 3 * 8, (side // 2) ** 2 * 9 * 2 * 8, (side // 2) ** 2 * 4 * 8 * 2
    images = {"x": np.zeros((ROWS, 16, 16, 3), np.float32)}
    found = count(convolutions, SQUARES, images, [methods.ProgressiveResizing()], done)
    assert found == 2 * ROWS * (2 * first + 3 * grouped + 3 * transposed)


class Repeats(nnx.Module):
    def __init__(self, repeat):
        self.kernel, self.repeat = nnx.Param(jnp.ones((6, 6))), repeat

    def __call__(self, x):
        kernel = self.kernel[...]
        return self.repeat(lambda x: x @ kernel, x * kernel[0])


POINTS = {"x": np.zeros((ROWS, 6), np.float32)}


@pytest.mark.parametrize(
    ("repeat", "products"),
    [
        (lambda layer, x: jax.lax.scan(lambda x, _: (jax.checkpoint(layer)(x), None), x, length=5)[0], 15),
        (lambda layer, x: layer(x) + jax.lax.stop_gradient(layer(-x)), 4),
    ],
)
def test_a_model_s_own_scans_recomputation_and_stopped_gradients(repeat, products):
    assert count(Repeats(repeat), SQUARES, POINTS) == products * 2 * ROWS * 36


def test_what_shapes_do_not_tell_is_not_guessed():
    opaque = jax.custom_vjp(lambda x: x)
    opaque.defvjp(lambda x: (x, None), lambda _, grad: (grad,))
    with pytest.raises(Uncountable, match="custom_vjp"):
        count(Repeats(lambda layer, x: opaque(layer(x))), SQUARES, POINTS)
    with pytest.raises(Uncountable, match="unknown length"):
        count(Repeats(lambda layer, x: jax.lax.while_loop(lambda x: x.sum() < 1, layer, x)), SQUARES, POINTS)


def test_a_model_s_own_figure_wins():
    class Knows(Repeats):
        def flops_per_batch(self, batch):
            return self.repeat(batch["x"])

    assert count(Knows(lambda x: 1000 * len(x)), SQUARES, POINTS) == 1000 * ROWS
    with pytest.raises(JComposerError, match="from the shapes alone"):
        count(Knows(jnp.sum), SQUARES, POINTS)
