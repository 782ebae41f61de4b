"""Real language models from the hub, against transformers and peft."""

import os

import numpy as np
import pytest
import torch
import transformers

import jcomposer
from jcomposer import interop
from jcomposer.models import generate
from jcomposer.trainer import evaluate
from tests.interop.hub_models import assert_same_logits
from tests.support import ONE_DEVICE

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

TEXTS = ["The capital of France is", "One, two, three, four, five, six, seven, eight, nine and"]


@pytest.fixture(autouse=True)
def _online(monkeypatch):
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)


def padded(name, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS, padding=True, return_tensors="np"))


def fine_tune(name, shared_data, **changes):
    text = {"files": shared_data / "text/wikitext-2/wiki.valid.tokens", "seq_len": 32, "limit": 64}
    settings = {"batch_size": 4, "max_duration": "2ba", "optimizer": {"sgd": {"lr": 3e-4}}, "parallelism": ONE_DEVICE}
    return jcomposer.train(model={"pretrained": {"name": name}}, train_dataset={"lm": text}, **settings | changes)


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_logits_and_tokens_match_before_and_after_training(name, shared_data):
    kind = transformers.AutoModelForMaskedLM if "bert" in name else transformers.AutoModelForCausalLM
    model, module = interop.from_pretrained(name), kind.from_pretrained(name, dtype=torch.float32)
    for side in ("right", "left"):
        assert_same_logits(model, module, batch := padded(name, side), 1e-3)
    if "bert" not in name:
        theirs = module.generate(
            **{key: torch.tensor(x) for key, x in batch.items()}, max_new_tokens=12, do_sample=False
        )
        np.testing.assert_array_equal(generate(model, **batch, max_new_tokens=12), theirs[:, -12:])

    result = fine_tune(name, shared_data)
    interop.export(result.run_dir, "out", format="hf")
    exported, report = kind.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(result.model, exported, padded("out", "left"), 1e-3)
    np.testing.assert_equal(padded("out", "left"), batch)
    with pytest.raises(AssertionError):
        assert_same_logits(result.model, module, batch, 1e-2)


def test_a_lora_fine_tune_of_distilgpt2_loads_in_peft(shared_data):
    import peft

    name = "distilbert/distilgpt2"
    result = fine_tune(name, shared_data, methods=[{"lora": {"lora_alpha": 32}}], optimizer={"adamw": {"lr": 0.01}})
    assert sum(file.stat().st_size for file in result.run_dir.rglob("*")) < 3e6
    interop.export(result.run_dir, "adapter", format="peft")
    adapted, batch = peft.AutoPeftModelForCausalLM.from_pretrained("adapter"), padded(name, "right")
    assert_same_logits(jcomposer.load_model(result.run_dir), adapted, batch, 1e-3)
    with adapted.disable_adapter(), pytest.raises(AssertionError):
        assert_same_logits(result.model, adapted, batch, 1e-1)


def test_gpt2_s_perplexity_on_wikitext(shared_data):
    """On the first 8 rows, or with WHOLE_WIKITEXT set on all 253, which takes half an hour on two cores."""
    name, file = "openai-community/gpt2", shared_data / "text/wikitext-2/wiki.valid.tokens"
    limit = None if os.environ.get("WHOLE_WIKITEXT") else 8
    text = {"lm": {"files": file, "limit": limit}}
    ours = evaluate(name, val_dataset=text, eval_batch_size=2, parallelism=ONE_DEVICE)["metrics/eval/perplexity"]

    module = transformers.AutoModelForCausalLM.from_pretrained(name)
    ids = transformers.AutoTokenizer.from_pretrained(name)(file.read_text(), return_tensors="pt").input_ids
    rows = ids.split(1024, dim=1)[:limit]
    with torch.no_grad():
        nats = sum(module(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows)
    print("perplexity", ours, expected := np.exp(nats / sum(row.shape[1] - 1 for row in rows)))
    assert ours == pytest.approx(expected, rel=1e-4)
