"""Every layout against one device, on eight simulated ones: results, real shards and compiled collectives."""

import functools
import gc
import math
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jcomposer
from jcomposer import make_step, methods
from jcomposer.models import GPT2, MLP, CifarResNet, Classification, LanguageModeling
from jcomposer.parallel import make_layout
from jcomposer.parallel.costs import Costs
from jcomposer.parallel.memory import bytes_a_device, compiled_bytes
from tests.support import assert_close, case, images, points, tiny

TOLERANCE = 1e-4  # relative and absolute, on every loss, weight, moment and average after three steps
ROWS, LENGTH, VOCABULARY = 48, 20, 88  # no weight has a size of 48, 24 or 20


class Own(nnx.Module):
    """Stock Flax layers, with no annotation."""

    def __init__(self, rngs):
        self.attend = nnx.MultiHeadAttention(4, 32, decode=False, rngs=rngs)
        self.up, self.down = nnx.Conv(32, 256, 3, 2, rngs=rngs), nnx.Linear(256, 4, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.down(self.drop(nnx.gelu(self.up(x + self.attend(x))))).mean(1)


rng = np.random.default_rng(0)
EMA = methods.EMA(smoothing=0.1)
JOBS = {
    "gpt2": (
        lambda rngs: GPT2(1, 4, 64, 32, VOCABULARY, rngs=rngs),
        LanguageModeling(),
        {
            "input_ids": rng.integers(VOCABULARY, size=(ROWS, LENGTH)),
            "attention_mask": np.arange(LENGTH) < rng.integers(2, LENGTH, size=(ROWS, 1)),
        },
        [EMA, methods.GradientClipping(), methods.ZLoss()],
    ),
    "resnet": (
        lambda rngs: CifarResNet(8, 4, rngs=rngs),
        Classification(),
        images(ROWS, size=8),
        [EMA, methods.LabelSmoothing()],
    ),
    "own": (
        Own,
        Classification(),
        {"x": rng.normal(size=(ROWS, LENGTH, 32)).astype(np.float32), "y": rng.integers(4, size=ROWS)},
        [EMA, methods.SAM(), methods.LabelSmoothing()],
    ),
}
OWN_PLAN = {"attend.out": "rowwise", "attend": "colwise", "up": "colwise", "down": "rowwise"}
LAYOUTS = {
    "replicas": {"replicas": 8},
    "fsdp": {"fsdp": 8, "reshard_after_forward": True},
    "hsdp": {"replicas": 2, "fsdp": 4},
    "2x2x2": {"replicas": 2, "fsdp": 2, "tensor": 2},
    "sequence": {"fsdp": 2, "sequence": 2, "tensor": 2},
}


@functools.cache
def trained(job, name=None):
    model, task, batch, listed = JOBS[job]
    layout = make_layout(**LAYOUTS.get(name, {"fsdp": 1}), layer_plan=OWN_PLAN if job == "own" else {})
    options = {"layout": layout, "microbatches": 2, "max_duration": "3ba", "sample": batch}
    step, state = make_step(model, task, optax.sgd(0.02, 0.9), listed, **options)
    batch, losses = layout.put(batch), []
    for _ in range(3):
        state, metrics = step(state, batch)
        losses.append(metrics["loss/train/total"])
    return losses, state, Costs(step.trace(batch).lower().compile()).collectives


@pytest.mark.parametrize("name", [case(name, is_quick=name == "2x2x2") for name in LAYOUTS])
@pytest.mark.parametrize("job", [case(job, is_quick=job == "own", shares_work=True) for job in JOBS])
class TestEveryLayout:
    def test_it_matches_one_device(self, job, name):
        losses, state, _ = trained(job, name)
        assert_close((losses, state), trained(job)[:2], TOLERANCE)
        assert len(set(map(float, losses))) == 3

    def test_weights_moments_and_averages_shrink_with_their_shards(self, job, name):
        state, sizes = trained(job, name)[1], LAYOUTS[name]
        shards = sizes.get("fsdp", 1) * sizes.get("tensor", 1)
        for part in (state.params, state.opt_state, state.methods["ema"].params):
            leaves = jax.tree.leaves(part)
            whole, held = sum(x.nbytes for x in leaves), sum(x.addressable_shards[0].data.nbytes for x in leaves)
            assert whole / shards <= held <= whole * (1 / shards + 0.06)  # the smallest arrays stay whole

    def test_neither_the_batch_nor_the_logits_are_gathered(self, job, name):
        moved = trained(job, name)[2]
        assert any(each.kind == "all-reduce" for each in moved)
        gathered = [x.shape for each in moved if each.kind == "all-gather" for x in each.results]
        assert bool(gathered) or name == "replicas"
        whole = {ROWS, ROWS // 2, ROWS * LENGTH, ROWS // 2 * LENGTH}
        assert not [shape for shape in gathered if whole & set(shape)]
        assert not [s for s in gathered if VOCABULARY in s and math.prod(s) not in (VOCABULARY * 64, VOCABULARY)]


@pytest.mark.long
def test_mixup_does_not_gather_the_batch():
    layout = make_layout(fsdp=4)
    step, _ = make_step(
        lambda rngs: MLP(192, 4, rngs=rngs), Classification(), optax.sgd(0.1), [methods.MixUp()], layout=layout
    )
    moved = Costs(step.trace(layout.put(images(64, size=8))).lower().compile()).collectives
    assert {x.shape for each in moved if each.kind != "all-reduce" for x in each.results} == {(192, 128)}


def test_no_device_holds_the_whole_model_at_start_up():
    def model(rngs):
        return MLP(1024, 1024, [1024] * 3, rngs=rngs)

    step, state = make_step(model, Classification(), optax.identity(), layout=make_layout(fsdp=8))
    whole = sum(x.nbytes for x in state.params.values())
    assert bytes_a_device(state) == pytest.approx(whole / 8, 0.01)
    assert compiled_bytes(step._init.lower((None, {}), state.seed, None, None).compile()) < whole / 2


@pytest.mark.slow
def test_2000_steps_on_eight_devices_end_with_flat_memory():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 if Path("/proc/self").exists() else 0

    class Watch(jcomposer.Callback):
        def __init__(self):
            self.seen = []

        def batch_end(self, run):
            if run.step in (500, 2000):
                gc.collect()
                self.seen.append((len(jax.live_arrays()), resident()))

    config = tiny(
        model={"mlp": {"hidden": [512]}},
        train_dataset=points(4000),
        val_dataset=points(16),
        callbacks=[watch := Watch()],
    )
    jcomposer.train(
        config, max_duration="2000ba", log_interval="500ba", parallelism={"replicas": 2, "fsdp": 2, "tensor": 2}
    )
    (arrays, memory), (later_arrays, later_memory) = watch.seen
    assert later_arrays <= arrays
    assert later_memory - memory < 16 * 2**20


class Grouped(nnx.Module):
    def __init__(self, rngs):
        self.depthwise = nnx.Conv(24, 24, (3, 3), feature_group_count=24, rngs=rngs)
        self.up, self.down = nnx.Conv(24, 24, (3, 3), feature_group_count=3, rngs=rngs), nnx.Linear(24, 4, rngs=rngs)

    def __call__(self, x):
        return self.down(nnx.tanh(self.up(self.depthwise(x)))).mean((1, 2))


@pytest.mark.parametrize("rows", [8, 6])
@pytest.mark.long
def test_grouped_convolutions_match_one_device_beside_a_tensor_axis(rows):
    batch = rng.normal(size=(rows, 4, 4, 24)).astype(np.float32), np.arange(rows) % 4

    def stepped(**sizes):
        layout = make_layout(**sizes, layer_plan={"depthwise": "colwise", "up": "colwise", "down": "rowwise"})
        step, state = make_step(Grouped, Classification(), optax.sgd(1.0), layout=layout)
        return step(state, layout.put(batch))[0].params

    assert_close(stepped(fsdp=4, tensor=2), stepped(fsdp=1))


def test_a_convolution_that_cannot_be_guarded_is_refused():
    model = linen.Sequential([linen.Conv(8, (3,)), linen.Dense(4), lambda x: x.mean(1)])
    layout = make_layout(sequence=2, tensor=2, layer_plan={"layers_0": "colwise"})
    with pytest.raises(jcomposer.ConfigError, match="parallelism.sequence: cannot be used"):
        make_step(model, Classification(), optax.sgd(1.0), layout=layout, sample=JOBS["own"][2])
