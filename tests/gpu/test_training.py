"""Whole steps on a GPU, against the CPU and the plain paths."""

import json
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jcomposer
from jcomposer import make_step
from jcomposer.core.model.precision import resolve_precision
from jcomposer.kernels.gpu import validation
from jcomposer.models import GPT2, Classification, LanguageModeling, Llama, Mixtral
from jcomposer.parallel import make_layout
from tests.support import ConvNet, StopAt, assert_close, assert_same_bits, finish, images, losses, python, tiny

TOKENS = {"input_ids": np.random.default_rng(0).integers(64, size=(8, 128))}
FUSED = "cudnn$fmha"
ON_A_GPU = pytest.param("gpu", marks=pytest.mark.gpu)
on_either_device = pytest.mark.parametrize(
    "device", [pytest.param("interpreted", marks=pytest.mark.long), ON_A_GPU], indirect=True
)


def gpu(capability):
    return SimpleNamespace(platform="gpu", compute_capability=capability)


def gpt2(dropout=0.0):
    return GPT2(1, 2, 128, 128, 64, dropout, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("capability", "precision"), [("6.1", "fp32"), ("7.5", "fp16"), ("8.0", "bf16"), ("10.0", "bf16")]
)
def test_auto_precision(capability, precision):
    assert resolve_precision("auto", gpu(capability)) == precision


PACKED = TOKENS | {"segment_ids": np.tile(np.arange(128) // 50, (8, 1)), "attention_mask": np.tri(8, 128, 100, int)}


def mistral():
    return Llama(1, 4, 128, 2, vocab_size=64, model_type="mistral", sliding_window=32, rngs=nnx.Rngs(0))


@pytest.mark.gpu
def test_fused_attention_under_masks_matches_the_plain_one():
    fused, plain = (
        train_on("gpu", mistral(), LanguageModeling(), PACKED, precision="bf16", fast_paths=on)[1]
        for on in (True, False)
    )
    assert_close(fused, plain, 2e-2)


def train_on(platform, model, task, batch, **options):
    layout = make_layout(fsdp=1, devices=jax.devices(platform))
    step, state = make_step(model, task, optax.sgd(0.1), layout=layout, **options)
    for _ in range(3):
        state, metrics = step(state, batch)
    return step, jax.device_get((state.params, metrics["loss/train/total"]))


@pytest.mark.long
def test_deterministic_is_an_option_that_xla_knows():
    runs = (train_on("cpu", ConvNet(), Classification(), images(8), deterministic=on)[1] for on in (True, False))
    assert_same_bits(*runs)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 3e-2), ("fp16", 3e-2)])
def test_the_gpu_matches_the_cpu(precision, tolerance):
    with jax.default_matmul_precision("highest" if precision == "fp32" else "default"):
        _, actual = train_on("gpu", ConvNet(), Classification(), images(16), precision=precision)
    assert_close(actual, train_on("cpu", ConvNet(), Classification(), images(16))[1], tolerance)


@pytest.mark.gpu
def test_fused_attention_equals_the_plain_one():
    step, fused = train_on("gpu", gpt2(), LanguageModeling(), TOKENS)
    if step.job.precision != "bf16":
        pytest.skip("cuDNN's attention needs Ampere or newer")
    assert FUSED in step.trace(TOKENS).lower().as_text()
    assert_close(fused, train_on("gpu", gpt2(), LanguageModeling(), TOKENS, fast_paths=False)[1], 2e-2)


@pytest.mark.gpu
def test_a_deterministic_gpu_run_repeats_bit_for_bit():
    assert_same_bits(*(train_on("gpu", gpt2(0.1), LanguageModeling(), TOKENS, deterministic=True)[1] for _ in range(2)))


@pytest.mark.gpu
def test_dropout_inside_the_kernel_has_the_plain_path_s_mask():
    runs = (train_on("gpu", gpt2(0.3), LanguageModeling(), PACKED, fast_paths=on)[1] for on in (True, False))
    assert_close(*runs, 5e-3)


@pytest.mark.gpu
def test_fp8_on_the_gpu_matches_the_cpu():
    step, actual = train_on("gpu", gpt2(), LanguageModeling(), TOKENS, precision="fp8")
    assert_close(actual, train_on("cpu", gpt2(), LanguageModeling(), TOKENS, precision="fp8")[1], 2e-2)
    if float(step.layout.device.compute_capability) >= 8.9:
        assert "cublas$lt$matmul$f8" in step.trace(TOKENS).lower().compile().as_text()


@on_either_device
def test_a_mixtral_step_equals_the_plain_one(device):
    def step_with(fast_paths):
        model = Mixtral(1, 2, 128, 2, intermediate_size=256, vocab_size=64, num_local_experts=4, rngs=nnx.Rngs(0))
        options = {"layout": make_layout(devices=[device]), "precision": "bf16", "fast_paths": fast_paths}
        step, state = make_step(model, LanguageModeling(), optax.sgd(1.0), **options)
        assert ("pallas_call" in str(step.trace(TOKENS).jaxpr)) == fast_paths
        before = {name: np.array(x) for name, x in state.params.items()}
        return {name: before[name] - np.asarray(x) for name, x in step(state, TOKENS)[0].params.items()}

    fused, plain = step_with(True), step_with(False)
    errors = {name: np.linalg.norm(fused[name] - x) / np.linalg.norm(x) for name, x in plain.items()}
    assert max(errors.values()) < 0.15, errors  # rounding changes a few tokens' experts
    assert not validation.refused()


@on_either_device
@pytest.mark.parametrize(
    ("rows", "dropout", "precision"),
    [(TOKENS, 0.0, "bf16"), (PACKED, 0.1, "bf16"), (TOKENS, 0.0, "fp8")],
    ids=["plain", "packed with dropout", "fp8"],
)
def test_a_deterministic_run_resumes_to_the_same_bits(device, monkeypatch, rows, dropout, precision):
    monkeypatch.setattr("jcomposer.trainer.plan.devices_of", lambda kind: [device])
    model = {"gpt2": {"n_layer": 1, "n_head": 2, "n_embd": 128, "vocab_size": 64, "dropout": dropout}}
    config = tiny(model=model, train_dataset=rows, batch_size=2, max_duration="6ba", save_interval="6ba")
    config |= {"optimizer": "adamw", "precision": precision, "deterministic": True}
    whole = jcomposer.train(config, run_name="whole")
    stopped, resumed = (jcomposer.train(config, run_name="parts", callbacks=[StopAt(3)]) for _ in range(2))
    assert (stopped.state.step, resumed.state.step, resumed.state.step.devices()) == (3, 6, {device})
    assert losses(resumed) == losses(whole)
    assert_same_bits(resumed.state, whole.state)
    assert not validation.refused()


@pytest.mark.parametrize("platform", [pytest.param("cpu", marks=pytest.mark.long), ON_A_GPU])
def test_the_readme_s_first_commands_train_and_export(platform):
    pytest.importorskip("torch")
    train = ["train", "digits", "--methods", "mixup", "label_smoothing", "run_name=first"]
    finish(python("-m", "jcomposer", *train, variables={"JAX_PLATFORMS": "" if platform == "gpu" else "cpu"}))
    assert jax.devices(platform)[0].device_kind in Path("runs/first/logs/environment.json").read_text()
    lines = map(json.loads, Path("runs/first/metrics.jsonl").read_text().splitlines())
    assert max(line.get("metrics/eval/accuracy", 0) for line in lines) > 0.9
    finish(python("-m", "jcomposer", "export", "runs/first", "model.safetensors"))  # which compares the outputs
    assert Path("model.safetensors").exists()
