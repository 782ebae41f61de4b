import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, strategies as st

from jcomposer import JComposerError, Method, Task, make_step, methods
from jcomposer.core.task.batch import split_microbatches
from jcomposer.models import GPT2, MLP, Classification, LanguageModeling
from jcomposer.optim import make_optimizer
from jcomposer.parallel import make_layout
from tests.support import ConvNet, assert_close, assert_same_bits, counting_compiles, images, long, points


def mlp():
    return MLP(6, 3, [8], rngs=nnx.Rngs(0))


def gpt2():
    return GPT2(1, 2, 16, 96, 32, dropout=0.0, rngs=nnx.Rngs(0))


def run(model, task, batches, optimizer=None, methods=(), **options):
    step, state = make_step(model, task, optimizer or optax.sgd(0.1), methods, **options)
    logs = []
    for batch in batches:
        state, metrics = step(state, batch)
        logs.append(jax.device_get(metrics))
    return state, logs


def test_a_step_equals_a_hand_written_one_and_leaves_the_model_alone():
    model, batch = mlp(), points(8)
    before = jax.tree.map(np.array, nnx.state(model))
    state, logs = run(model, Classification(), [batch])
    loss, grads = nnx.value_and_grad(
        lambda model: optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"]).mean()
    )(model)
    assert_same_bits(nnx.state(model), before)
    assert_close(logs[0]["loss/train/total"], loss)
    assert_close(state.params["fc1.kernel"], model.fc1.kernel[...] - 0.1 * grads.fc1.kernel[...])


@given(st.integers(1, 12), st.integers(1, 12))
def test_row_i_joins_microbatch_i_mod_k(rows, count):
    microbatches = [row.tolist() for stack in split_microbatches(np.arange(rows), count) for row in stack]
    assert microbatches == [list(range(first, rows, count)) for first in range(min(count, rows))]


def uneven_tokens():
    """Rows with 3 and with 90 targets, and two with none."""
    ids = np.random.default_rng(0).integers(32, size=(8, 96))
    targets = np.array([3, 90, 0, 40, 90, 3, 0, 7])
    return {"input_ids": ids, "labels": np.where(np.arange(96) <= targets[:, None], ids, -100)}


@pytest.mark.parametrize(
    ("microbatches", "devices"), [long(1, 1), long(3, 1), long(4, 1), long(8, 1), long(1, 4), (2, 4)]
)
def test_every_target_token_weighs_the_same_however_the_batch_is_split(microbatches, devices):
    model, batch = gpt2(), uneven_tokens()

    def reference(model):
        logits, labels = model(batch["input_ids"])[:, :-1], batch["labels"][:, 1:]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0)).mean(where=labels >= 0)

    loss, grads = nnx.jit(nnx.value_and_grad(reference))(model)
    state, logs = run(model, LanguageModeling(), [batch], microbatches=microbatches, layout=make_layout(fsdp=devices))
    assert_close(logs[0]["loss/train/total"], loss)
    embedding = model.transformer.wte.embedding[...]
    assert_close(state.params["transformer.wte.embedding"], embedding - 0.1 * grads.transformer.wte.embedding[...])


def test_a_batch_with_every_label_ignored_adds_nothing():
    batch = points(8) | {"y": np.full(8, -100)}
    state, logs = run(mlp(), Classification(), [batch], optax.adam(0.1), [methods.LabelSmoothing()], microbatches=2)
    assert logs[0]["loss/train/total"] == 0
    assert state.diverged_at == 0
    assert_same_bits(state.params["fc1.kernel"], mlp().fc1.kernel[...])


@pytest.mark.parametrize("microbatches", [1, 3])
def test_parts_of_a_loss_are_summed_unless_one_is_the_total(microbatches):
    def parts(model, batch, key):
        return {"rows": model(batch["x"]) ** 2, "scalar": jnp.mean(model(batch["x"]))}

    batch, outputs = points(8), mlp()(points(8)["x"])
    expected = {"rows": (outputs**2).mean(), "scalar": outputs.mean()}
    _, (summed,) = run(mlp(), Task(parts), [batch], microbatches=microbatches)
    assert_close(summed, {f"loss/train/{k}": v for k, v in (expected | {"total": sum(expected.values())}).items()})
    _, (chosen,) = run(mlp(), Task(lambda *args: parts(*args) | {"total": 7.0}), [batch], microbatches=microbatches)
    assert_close(chosen["loss/train/total"], 7.0)


def test_a_loss_with_the_wrong_rows_is_refused():
    with pytest.raises(JComposerError, match="one row per example"):
        run(mlp(), Task(lambda model, batch, key: model(batch["x"]).mean(0)), [points(8)])


def test_bf16_computes_in_16_bits_but_keeps_state_and_inputs_as_they_are():
    seen = {}

    def loss(model, batch, key):
        seen.update(inputs=batch["image"].dtype, outputs=(logits := model(batch["image"])).dtype)
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), batch["label"])

    state, low = run(ConvNet(), Task(loss), [images(8)] * 2, precision="bf16")
    assert seen == {"inputs": jnp.float32, "outputs": jnp.bfloat16}
    assert {leaf.dtype for leaf in jax.tree.leaves(state.variables)} == {np.dtype("float32")}
    assert_close(low, run(ConvNet(), Task(loss), [images(8)] * 2, precision="fp32")[1], 0.02)


def test_fp16_skips_overflows_halves_the_scale_and_keeps_the_schedule_moving():
    task = Task(lambda model, batch, key: 8 * model(batch["x"]).astype("float32").sum(-1))
    optimizer = make_optimizer({"sgd": {"lr": 1e-3, "momentum": 0.9}}, lambda step: 1 / (1 + step))
    step, state = make_step(mlp(), task, optimizer, precision="fp16")
    start, moved, scales = np.array(state.params["fc1.kernel"]), [], []
    for done in range(8):
        state, metrics = step(state, points(8))
        assert metrics["lr"] == pytest.approx(1e-3 / (1 + done))
        moved.append(bool((state.params["fc1.kernel"] != start).any()))
        scales.append(float(metrics["loss_scale"]))
    skipped = moved.index(True)
    assert skipped > 0
    assert scales == [2.0 ** (16 - min(done, skipped)) for done in range(8)]
    assert state.diverged_at == 0
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))

    state = state.replace(loss_scale=state.loss_scale._replace(scale=jnp.float32(4), clean_steps=jnp.int32(1999)))
    assert step(state, points(8))[0].loss_scale == (8, 0)


def test_fp16_gradients_are_unscaled():
    half, full = (run(mlp(), Classification(), [points(8)] * 3, precision=p)[0] for p in ("fp16", "fp32"))
    assert_close(half.params, full.params, 1e-3)


def test_a_step_that_is_not_finite_blocks_itself_and_all_later_ones():
    good, bad = points(8), points(8) | {"x": np.full((8, 6), np.nan, np.float32)}
    state, _ = run(mlp(), Classification(), [good, bad, good], optax.adam(0.1))
    after_one, _ = run(mlp(), Classification(), [good], optax.adam(0.1))
    assert (state.step, state.diverged_at) == (3, 2)
    assert_same_bits((state.params, state.opt_state), (after_one.params, after_one.opt_state))


@dataclasses.dataclass(frozen=True)
class Probe(Method):
    def batch(self, context, batch):
        context.log(f"{self.name}/draw", jax.random.uniform(context.key))
        context.log("progress", context.progress)
        return batch

    def loss(self, context, loss):
        def with_penalty(model, batch, key):
            context.log("rows", len(batch["x"]))
            return {"fit": loss(model, batch, key), "penalty": jnp.sum(model.fc1.bias[...] ** 2)}

        return with_penalty


class Other(Method):
    def batch(self, context, batch):
        context.log("other/draw", jax.random.uniform(context.key))
        return batch


def test_hooks_get_progress_a_key_of_their_own_and_a_log():
    def logs(*listed, seed=0):
        return run(
            mlp(), Classification(), [points(8)] * 2, None, listed, max_duration="4ba", microbatches=2, seed=seed
        )[1]

    alone, together = logs(Probe()), logs(Other(), Probe())
    assert [log["progress"] for log in alone] == [0, 0.25]
    assert alone[0]["rows"] == 4
    assert_close(alone[0]["loss/train/penalty"], jnp.sum(mlp().fc1.bias[...] ** 2))
    assert [log["probe/draw"] for log in alone] == [log["probe/draw"] for log in together]
    draws = [
        alone[0]["probe/draw"],
        alone[1]["probe/draw"],
        together[0]["other/draw"],
        logs(Probe(), seed=1)[0]["probe/draw"],
    ]
    assert len(set(map(float, draws))) == 4


def test_select_can_score_rows_and_train_on_fewer():
    class Hardest(Method):
        def select(self, context, batch, loss):
            return jax.tree.map(lambda x: x[jnp.argmax(loss(batch))[None]], batch)

    batch = points(8)
    rows = optax.softmax_cross_entropy_with_integer_labels(mlp()(batch["x"]), batch["y"])
    assert_close(run(mlp(), Classification(), [batch], None, [Hardest()])[1][0]["loss/train/total"], rows.max())


@pytest.mark.parametrize("rows", [8, 9])
def test_dropout_differs_between_steps_and_microbatches(rows):
    class Noise(nnx.Module):
        def __init__(self):
            self.weight, self.drop = nnx.Param(jnp.ones(())), nnx.Dropout(0.5, rngs=nnx.Rngs(0))
            self.masks, self.calls = nnx.Variable(jnp.zeros((4, 64))), nnx.Variable(0)

        def __call__(self, x):
            self.masks[...] = self.masks[...].at[self.calls[...]].set(self.drop(jnp.ones(64)))
            self.calls[...] += 1
            return self.weight[...] * x

    with counting_compiles() as compiles:
        state, _ = run(Noise(), Task(lambda model, batch, key: model(batch["x"])), [points(rows)] * 2, microbatches=2)
    assert len(np.unique(state.buffers["masks"], axis=0)) == 4
    assert compiles.count("train_step") == 1


def test_the_state_is_donated_and_an_older_one_gets_its_own_phase():
    resizing = methods.ProgressiveResizing(delay_fraction=0.25, finetune_fraction=0.75)
    step, state = make_step(ConvNet(), Classification(), optax.sgd(0.1), [resizing], max_duration="4ba")
    first, widths = state, []
    for _ in range(2):
        state, metrics = step(state, images(8))
        widths.append(metrics["progressive_resizing/width"])
    assert first.params["stem.kernel"].is_deleted()
    widths.append(step(step.init(0), images(8))[1]["progressive_resizing/width"])
    assert widths == [8, 16, 8]
