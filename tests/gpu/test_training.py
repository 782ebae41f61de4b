"""Whole steps on a GPU, against the CPU and the plain paths."""

from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import make_step
from jcomposer.core.model.precision import resolve_precision
from jcomposer.models import GPT2, Classification, LanguageModeling, Llama
from jcomposer.parallel import make_layout
from tests.support import ConvNet, assert_close, assert_same_bits, images

TOKENS = {"input_ids": np.random.default_rng(0).integers(64, size=(8, 128))}
FUSED = "cudnn$fmha"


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
