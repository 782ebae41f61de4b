import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jcomposer
from jcomposer import ConfigError, JComposerError, functional as CF, interop, make_step, methods
from jcomposer.checkpoint import open_checkpoint
from jcomposer.interop.export_source import ExportSource
from jcomposer.models import GPT2, LanguageModeling, Llama
from jcomposer.parallel import make_layout
from tests.interop.hub_models import assert_same_logits, loaded, padded_tokens, saved
from tests.methods.contract import CONTRACTS, TOKENS
from tests.support import StopAt, assert_close, assert_same_bits, losses, tiny

pytestmark = pytest.mark.filterwarnings("ignore:No tokenizer is written")


def job(family="gpt2", data=None, **lora):
    return tiny(
        model={"pretrained": {"name": family}},
        train_dataset=padded_tokens() | (data or {}),
        methods=[{"lora": {"r": 2, "lora_alpha": 6, **lora}}],
        optimizer={"adamw": {"lr": 0.05}},
        batch_size=4,
        max_duration="3ba",
        save_interval="1dur",
    )


@pytest.mark.parametrize(
    ("family", "data", "settings"),
    [
        ("gpt2", None, {"bias": "lora_only", "base_dtype": "bf16"}),
        ("qwen2", None, {"target_modules": "all-linear", "bias": "all"}),
        ("bert_classification", {"label": np.arange(4) % 3}, {}),
    ],
)
@pytest.mark.long
def test_peft_loads_the_adapter_and_transformers_the_merged_model(family, data, settings):
    import peft

    base, batch = saved(family), padded_tokens()
    result = jcomposer.train(job(family, data, **settings))
    with pytest.raises(AssertionError):
        assert_same_logits(result.model, base, batch, 1e-2)
    assert interop.export(result.run_dir, "adapter", format="peft").difference < 1e-4
    assert json.loads(Path("adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        Path(family).absolute()
    )
    for matrix in (x for x in base.parameters() if x.ndim > 1 and "base_dtype" in settings):
        matrix.data = matrix.data.bfloat16().float()
    assert_same_logits(result.model, peft.PeftModel.from_pretrained(base, "adapter"), batch)
    interop.export(result, "merged", format="hf", verify=False)
    assert_same_logits(result.model, merged := loaded(family, "merged"), batch)
    assert_same_logits(CF.merge_lora(result.model), merged, batch)


@pytest.mark.long
def test_peft_is_told_a_hub_model_s_whole_name_and_its_revision_apart(monkeypatch):
    saved("gpt2", "base")
    result = jcomposer.train(job("base"), max_duration="1ba")
    monkeypatch.setattr(ExportSource, "pretrained", "hf://gpt2@v2")
    interop.export(result, "adapter", format="peft", verify=False)
    written = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (written["base_model_name_or_path"], written["revision"]) == ("openai-community/gpt2", "v2")


@pytest.mark.long
def test_a_checkpoint_holds_the_adapter_alone_and_verifies_its_base():
    saved("gpt2")
    config = job(base_dtype="bf16") | {"run_name": "cut"}
    whole = jcomposer.train(config, run_name="whole")
    jcomposer.train(config, callbacks=[StopAt(1)])
    resumed = jcomposer.train(config, parallelism={"fsdp": 2})
    assert_close(losses(resumed), losses(whole))
    stored = {piece[0] for part in open_checkpoint(whole.run_dir).manifest.parts.values() for piece in part}
    assert {name for name in stored if "transformer" in name and "lora_" not in name} == set()
    assert_same_bits(interop.to_numpy(jcomposer.load_model(whole.run_dir)), interop.to_numpy(whole.model))

    with pytest.warns(UserWarning, match="had lora_alpha / r = 3, and now has 4"):
        jcomposer.Trainer(job(base_dtype="bf16", lora_alpha=8), load_path=whole.run_dir, load_weights_only=True)

    saved("gpt2", seed=1)
    with pytest.raises(JComposerError, match="whose weights have changed"):
        jcomposer.train(config)
    shutil.rmtree("gpt2")
    with pytest.raises(JComposerError, match="holds only an adapter for .*gpt2, which cannot be read"):
        jcomposer.load_model(whole.run_dir)
    assert open_checkpoint(resumed.run_dir).manifest.step == 3


@pytest.mark.long
def test_frozen_weights_have_no_moments_or_average_and_stay_as_they_are_in_their_shards():
    model = Llama(2, 2, 32, vocab_size=24, rngs=nnx.Rngs(0))
    listed = [methods.LoRA(base_dtype="bf16"), methods.EMA("1ba")]
    options = {"layout": make_layout(fsdp=2, tensor=2), "scan_layers": True, "microbatches": 2, "max_duration": "9ba"}
    step, state = make_step(model, LanguageModeling(), optax.adamw(0.1, weight_decay=1), listed, **options)
    before = jax.device_get(state.buffers)
    for _ in range(2):
        state, _ = step(state, {"input_ids": TOKENS[:8]})
    assert_same_bits(state.buffers, before)
    held = jax.tree.leaves_with_path((state.params, state.opt_state, state.methods))
    assert all("lora_" in str(path) for path, x in held if x.ndim)
    kernel = state.buffers["model.layers.0.mlp.up_proj.kernel"]
    assert (kernel.dtype, 4 * kernel.addressable_shards[0].data.size) == ("bfloat16", kernel.size)


@pytest.mark.long
def test_a_loop_of_one_s_own_trains_only_the_adapters_of_flax_s_attention():
    model, x = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0)), np.eye(8, dtype=np.float32)[None]
    adapted = CF.apply_lora(model, r=2, lora_alpha=5)
    assert_close(adapted(x), model(x))
    grads = nnx.grad(lambda model: (model(x) ** 2).sum())(adapted)
    assert {path[-1] for path, _ in nnx.to_flat_state(grads)} == {"lora_A", "lora_B"}
    nnx.update(adapted, jax.tree.map(lambda p, g: p - 0.1 * g, nnx.state(adapted, nnx.Param), grads))
    assert np.abs(adapted(x) - model(x)).max() > 0.01
    assert_close(CF.merge_lora(adapted)(x), adapted(x))
    assert len(nnx.to_flat_state(nnx.state(model, nnx.Param))) == 8


def test_what_cannot_work_is_refused():
    with pytest.raises(ConfigError, match="'lm_head' names no linear layer"):
        _ = CF.apply_lora(GPT2(1, 1, 8, 8, 8, rngs=nnx.Rngs(0)), target_modules=["c_attn", "lm_head"])
    with pytest.raises(ConfigError, match="adapter_only: needs model: pretrained"):
        jcomposer.train(CONTRACTS["lora"].config({"lora": {"adapter_only": True}}))


def test_the_update_is_scaled_by_alpha_over_the_rank():
    plain, x = nnx.Sequential(nnx.Linear(5, 3, rngs=nnx.Rngs(0))), np.eye(5, dtype=np.float32)
    adapted = CF.apply_lora(plain, r=2, lora_alpha=6)
    nnx.update(adapted, jax.tree.map(lambda factor: 0 * factor + 1, nnx.state(adapted, nnx.Param)))
    assert_close([adapted(x), CF.merge_lora(adapted)(x)], [plain(x) + 6 / 2 * 2] * 2)  # B A is 2 everywhere
