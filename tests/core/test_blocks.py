"""Scanning and recomputing blocks change what a step costs, and never what it computes."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import JComposerError, JComposerWarning, Task, Timeline, layers, make_step, methods
from jcomposer.core.model.layout import Layout
from jcomposer.core.step.step import Step
from jcomposer.models import GPT2, MLP, Classification, LanguageModeling
from jcomposer.parallel import Checkpointing, make_layout
from jcomposer.parallel.costs import Costs
from jcomposer.parallel.memory import compiled_bytes
from tests.gpu.test_training import gpu
from tests.support import assert_close, points

BATCH = points(16)


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.linear, self.norm = nnx.Linear(width, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs)
        self.drop = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x, scale):
        return x + scale * self.drop(jnp.tanh(self.norm(self.linear(x))))


class Deep(nnx.Module):
    def __init__(self, rngs, depth=3, width=32):
        self.stem, self.head = nnx.Linear(6, width, rngs=rngs), nnx.Linear(width, 3, rngs=rngs)
        self.blocks = layers.Stack(Block(width, rngs) for _ in range(depth))

    def __call__(self, x):
        return self.head(self.blocks(self.stem(x), scale=0.5))


def step_of(model=Deep, listed=(), task=None, sample=BATCH, **options):
    timeline = Timeline.of(16, 4).lasting("4ba")
    return Step(model, task or Classification(), optax.sgd(0.1), listed, timeline, sample=sample, **options)


def trained(model=Deep, **options):
    step = step_of(model, **options)
    state = step.init(0)
    for _ in range(2):
        state, metrics = step(state, step.layout.put(BATCH))
    return state, metrics


unrolled = functools.cache(trained)


def compiled(step, batch=BATCH):
    return step.trace(step.layout.as_put(batch)).lower().compile()


@pytest.mark.parametrize(
    "options",
    [
        {"scan_layers": True},
        {"activation_checkpointing": Checkpointing("dots")},
        {"scan_layers": True, "activation_checkpointing": Checkpointing(blocks=["*.norm"]), "fsdp": 4},
        {"scan_layers": True, "activation_checkpointing": Checkpointing(), "fsdp": 4},
    ],
)
@pytest.mark.long
def test_statistics_dropout_and_gradients_are_those_of_the_plain_loop(options):
    options = dict(options)
    layout = make_layout(fsdp=options.pop("fsdp", 1))
    assert_close(trained(layout=layout, **options), unrolled())


@pytest.mark.long
def test_blocks_that_share_statistics_or_differ_are_run_in_turn():
    def model(rngs):
        deep = Deep(rngs, depth=4)
        deep.blocks[1].norm = deep.blocks[0].norm
        deep.blocks[3].drop.rate = 0.5
        return deep

    assert_close(trained(model, scan_layers=True), trained(model))


@pytest.mark.long
def test_a_deep_transformer_is_traced_once_and_its_frozen_blocks_get_no_gradient():
    def products(depth, listed=(), done=0, **options):
        tokens = {"input_ids": np.zeros((2, 8), np.int32)}
        step = step_of(lambda rngs: GPT2(depth, 2, 8, 8, 16, rngs=rngs), listed, LanguageModeling(), tokens, **options)
        return str(step.trace(tokens, done).jaxpr).count("dot_general")

    assert products(13) == products(1) < products(2)
    freezing = [methods.LayerFreezing(freeze_start=0.0, freeze_level=0.8)]
    assert products(4, freezing, 3, scan_layers=True) < products(4, freezing, 3) < products(4)


@pytest.mark.long
def test_recomputing_lowers_the_compiler_s_memory():
    batch, model = points(2048), functools.partial(Deep, depth=6, width=64)
    plain, dots, full = (
        compiled_bytes(compiled(step_of(model, sample=batch, activation_checkpointing=each, scan_layers=True), batch))
        for each in (None, Checkpointing("dots"), Checkpointing())
    )
    assert full < dots < 0.8 * plain


@pytest.mark.long
def test_resharding_keeps_no_gathered_weights_for_the_backward_pass():
    def measured(reshards):
        layout = make_layout(fsdp=8, reshard_after_forward=reshards)
        program = compiled(step_of(functools.partial(Deep, depth=6, width=512), layout=layout, scan_layers=True))
        gathers = sum(
            c.times for c in Costs(program).collectives if c.kind == "all-gather" and c.bytes == 512 * 512 * 4
        )
        return gathers, compiled_bytes(program)

    (kept_gathers, kept), (gathers, resharded) = measured(False), measured(True)
    assert (kept_gathers, gathers) == (6, 12)
    assert resharded < kept - 4 * 512 * 512 * 4


def test_offloading_reaches_a_gpu_s_program_and_falls_back_on_a_cpu():
    with mock.patch.object(Layout, "device", gpu("9.0")):
        step = step_of(activation_checkpointing=Checkpointing("offload"))
        assert "pinned_host" in step.trace(BATCH).lower(lowering_platforms=("cuda",)).as_text()
    with pytest.warns(JComposerWarning, match="uses the policy 'dots'"):
        assert step_of(activation_checkpointing=Checkpointing("offload")).abstract_model.blocks.policy == "dots"


def test_settings_that_find_nothing_say_so():
    def mlp(rngs):
        return MLP(6, 3, rngs=rngs)

    with pytest.warns(JComposerWarning, match="found no list of blocks"):
        step_of(mlp, activation_checkpointing=Checkpointing())
    with pytest.raises(JComposerError, match="matches no module. Did you mean 'fc1'"):
        step_of(mlp, activation_checkpointing=Checkpointing(blocks=["fc_1"]))
    with pytest.raises(JComposerError, match="scan_layers: found nothing to scan"):
        step_of(mlp, scan_layers=True)
    assert jax.tree.leaves(step_of(activation_checkpointing=Checkpointing()).abstract_model.blocks.recomputed) == [
        f"blocks.{index}" for index in range(3)
    ]


@pytest.mark.long
def test_blocks_that_take_generators_as_an_argument_draw_as_they_do_unrolled():
    class Noisy(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.drop = nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5)

        def __call__(self, x, rngs):
            return x + self.drop(self.linear(x), rngs=rngs)

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.blocks, self.rngs = layers.Stack([Noisy(rngs) for _ in range(3)]), rngs

        def __call__(self, x):
            return self.blocks(x, rngs=self.rngs)

    def stepped(**options):
        step, state = make_step(Net, Task(lambda model, x, key: model(x) ** 2), optax.sgd(0.1), **options)
        return step(state, np.ones((8, 4), np.float32))[0].params

    assert_close(stepped(scan_layers=True, activation_checkpointing=Checkpointing()), stepped())


def test_a_block_that_changes_its_argument_is_refused():
    class Noting(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(6, 6, rngs=rngs)

        def __call__(self, x, notes):
            notes.append(x.sum())
            return self.linear(x)

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.blocks = nnx.List([Noting(rngs)])

        def __call__(self, x):
            return self.blocks[0](x, notes := []) * sum(notes)

    step, _ = make_step(Model, Classification(), optax.sgd(0.1), activation_checkpointing=Checkpointing())
    with pytest.raises(JComposerError, match="cannot recompute or scan Noting, which changes a list"):
        step.trace(points(8))
