"""The GPU's path: lowered for CUDA anywhere, and run where there is one."""

from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import make_step, methods
from jcomposer.core.model.layout import Layout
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


class SelfAttention(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(64, 64, rngs=nnx.Rngs(0))
        self.attend = nnx.MultiHeadAttention(2, 64, decode=False, rngs=nnx.Rngs(0))

    def __call__(self, ids):
        return self.attend(self.embed(ids), is_causal=True)


def lowered_for_h100(model, task, batch, listed=(), devices=1, **options):
    """JAX's own checks for cuDNN ask the driver, so they are answered for it."""
    cudnn = "jax._src.cudnn.fused_attention_stablehlo"
    with (
        mock.patch.object(Layout, "device", gpu("9.0")),
        mock.patch(f"{cudnn}.check_cudnn_version", return_value=91100),
        mock.patch(f"{cudnn}.check_compute_capability", return_value=True),
        mock.patch(f"{cudnn}.is_cuda_compute_capability_equal", return_value=False),
    ):
        options |= {"layout": make_layout(fsdp=devices), "max_duration": "8ba", "microbatches": 2}
        step, _ = make_step(model, task, optax.adamw(1e-3), listed, **options)
        return step.trace(batch, 7).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("capability", "precision"), [("6.1", "fp32"), ("7.5", "fp16"), ("8.0", "bf16"), ("10.0", "bf16")]
)
def test_auto_precision(capability, precision):
    assert resolve_precision("auto", gpu(capability)) == precision


def test_a_sharded_step_with_methods_lowers_for_cuda_without_the_cpu_s_kernels():
    listed = [methods.BlurPool(), methods.MixUp(), methods.SAM(interval=2), methods.EMA("1ba"), methods.LayerFreezing()]
    with mock.patch("jcomposer.kernels.choices.SMALLEST", 1):
        text = lowered_for_h100(ConvNet(), Classification(), images(8), listed, devices=4)
    assert "@jcomposer_" not in text
    assert all("bf16" in line for line in text.splitlines() if "stablehlo.convolution" in line)
    assert "stablehlo.convolution" in text


@pytest.mark.long
@pytest.mark.parametrize(("model", "fused"), [(gpt2, True), (SelfAttention, True), (lambda: gpt2(dropout=0.1), False)])
def test_attention_lowers_to_cudnn_unless_it_drops_weights(model, fused):
    assert (FUSED in lowered_for_h100(model(), LanguageModeling(), TOKENS)) == fused


PACKED = TOKENS | {"segment_ids": np.tile(np.arange(128) // 50, (8, 1)), "attention_mask": np.tri(8, 128, 100, int)}


def mistral():
    return Llama(1, 4, 128, 2, vocab_size=64, model_type="mistral", sliding_window=32, rngs=nnx.Rngs(0))


def test_grouped_heads_with_padding_packing_and_a_window_lower_to_cudnn():
    assert FUSED in lowered_for_h100(mistral(), LanguageModeling(chunks=2), PACKED)


def test_a_scanned_stack_lowers_to_cudnn():
    model = Llama(2, 2, 128, vocab_size=64, rngs=nnx.Rngs(0))
    assert FUSED in lowered_for_h100(model, LanguageModeling(chunks=2), TOKENS, scan_layers=True)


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
