import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jcomposer
from jcomposer import ConfigError, make_step
from jcomposer.models import MLP, Classification, LanguageModeling, Llama
from jcomposer.parallel import Checkpointing, make_layout
from tests.support import StopAt, assert_close, assert_same_bits, losses, tiny

rng = np.random.default_rng(0)
POINTS = {"x": rng.normal(size=(32, 16)).astype(np.float32), "y": rng.integers(4, size=32)}
TOKENS = {"input_ids": rng.integers(64, size=(16, 24))}


def test_the_scales_follow_the_largest_magnitudes_of_all_microbatches():
    model = MLP(16, 4, [32], rngs=nnx.Rngs(0))
    step, state = make_step(model, Classification(), optax.sgd(0.1), precision="fp8", microbatches=4)
    history = step(state, POINTS)[0].amax_history

    def loss(hidden):
        return optax.softmax_cross_entropy_with_integer_labels(model.fc2(nnx.relu(hidden)), POINTS["y"]).mean()

    seen = POINTS["x"], model.fc1.kernel[...], jax.grad(loss)(model.fc1(POINTS["x"]))
    assert list(history) == ["fc1"]  # the other has 4 outputs
    np.testing.assert_allclose(history["fc1"][0], [abs(x).max() for x in seen], rtol=0.03)


def test_a_model_with_no_layer_for_it_is_refused():
    with pytest.raises(ConfigError, match="precision: is fp8.*multiples of 16"):
        jcomposer.Trainer(tiny(precision="fp8"))


def decoder(rngs):
    return Llama(2, 2, 32, vocab_size=64, rngs=rngs)


@pytest.mark.long
def test_the_scales_and_losses_are_the_same_on_a_mesh_with_scanned_recomputed_blocks():
    def run(**options):
        step, state = make_step(decoder, LanguageModeling(chunks=2), optax.sgd(0.1), precision="fp8", **options)
        for _ in range(2):
            state, metrics = step(state, step.layout.put(TOKENS))
        return metrics["loss/train/total"], np.stack([x[:2] for x in state.amax_history.values()])

    options = {"scan_layers": True, "activation_checkpointing": Checkpointing(), "microbatches": 2}
    (loss, amax), expected = run(layout=make_layout(fsdp=2, tensor=2), **options), run()
    assert_close(loss, expected[0], 2e-3)
    np.testing.assert_allclose(amax, expected[1], rtol=0.35)
    assert not amax[0].any() and amax[1:].all()  # the head stays in 16 bits


@pytest.mark.long
def test_it_resumes_to_the_same_bits_and_can_go_on_in_bf16():
    config = tiny(model={"mlp": {"hidden": [32]}}, train_dataset=POINTS, precision="fp8", save_interval="1ba")
    for name in ("broken", "changed"):
        jcomposer.train(config, run_name=name, callbacks=[StopAt(3)])
    whole = jcomposer.train(config, run_name="whole")
    assert_same_bits(jcomposer.train(config, run_name="broken").state, whole.state)
    changed = jcomposer.train(config, run_name="changed", precision="bf16", allow_changes=["precision"])
    assert_close(losses(changed), losses(whole), 0.05)
    assert_close(jcomposer.load_model(whole.run_dir)(POINTS["x"]), whole.model(POINTS["x"]))


@pytest.mark.long
@pytest.mark.optimized
def test_a_language_model_ends_within_one_percent_of_bf16(tmp_path):
    from pydoc_data.topics import topics

    (tmp_path / "text.txt").write_text("\n".join(topics.values()))
    text = {"lm": {"files": str(tmp_path / "text.txt"), "seq_len": 64, "val_fraction": 0.05}}
    model = {"llama": {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2}}
    config = tiny(model=model, train_dataset=text, val_dataset=text, batch_size=16, max_duration="300ba")
    config |= {"optimizer": {"adamw": {"lr": 3e-3}}, "schedulers": [{"cosine_decay": {"warmup_ratio": 0.1}}]}
    config |= {"grad_clip_norm": 1.0, "eval_interval": "1dur"}

    def mean_loss(precision):
        """Rounding alone moves one seed's loss by about 1%."""
        runs = (jcomposer.train(config, precision=precision, seed=seed) for seed in range(4))
        return np.mean([run.metrics["loss/eval/total"] for run in runs])

    fp8, bf16 = mean_loss("fp8"), mean_loss("bf16")
    assert fp8 != bf16 < 2.2  # from 5.5
    assert fp8 == pytest.approx(bf16, rel=0.01)


def test_layers_that_no_gradient_reaches_and_stacked_ones_stay_in_16_bits():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.teacher = nnx.Linear(16, 16, kernel_init=nnx.initializers.normal(1e-4), rngs=rngs)
            self.stacked = nnx.vmap(lambda rngs: nnx.Linear(16, 16, rngs=rngs))(rngs.fork(split=16))
            self.student = nnx.Linear(16, 16, rngs=rngs)

    def loss(model, batch, key):
        return 1e4 * abs(jax.lax.stop_gradient(model.teacher(batch["x"]))) + 0 * model.student(batch["x"])

    def first_step(precision):
        step, state = make_step(Model, jcomposer.Task(loss=loss), optax.sgd(0.1), precision=precision)
        return step(state, POINTS)

    state, metrics = first_step("fp8")
    assert list(state.amax_history) == ["student", "teacher"]
    assert_close(metrics, first_step("bf16")[1], 1e-3)


def test_a_gradient_penalty_is_refused():
    task = jcomposer.Task(loss=lambda model, batch, key: jax.grad(lambda x: model(x).sum())(batch["x"]) ** 2)
    with pytest.raises(ConfigError, match="precision: is fp8, which has no second derivative"):
        jcomposer.Trainer(tiny(model={"mlp": {"hidden": [32]}}, train_dataset=POINTS, task=task, precision="fp8"))
