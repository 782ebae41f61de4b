"""`pretrained` for architectures that have no built-in family, against transformers and timm."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import jcomposer
from jcomposer import JComposerError
from jcomposer.interop import export, from_pretrained, to_torch, to_torch_module
from jcomposer.interop.hub_modules import image_processor
from tests.interop.architectures import BOTH, TEXT, WIDE, tokens
from tests.support import StopAt, assert_close, assert_same_bits, losses, tiny

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:No tokenizer is written")]


def saved(kind, head="", **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    getattr(transformers, f"AutoModel{head}").from_config(config).save_pretrained("base")
    return {"pretrained": {"name": "base", "dropout": 0.0}}


def run(model, data, **changes):
    data = {key: x.numpy() for key, x in data.items()} if "input_ids" in data else data
    config = tiny(model=model, train_dataset=data, val_dataset=data, batch_size=4, max_duration="4ba")
    return jcomposer.train(config | {"optimizer": {"adamw": {"lr": 0.01}}, "save_interval": "2ba"} | changes)


def tagged():
    batch = tokens()
    return batch | {"labels": (batch["input_ids"] % 5).masked_fill(batch["attention_mask"] == 0, -100)}


def copied():
    batch = tokens()
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def classed():
    return tokens() | {"labels": torch.tensor([0, 2, 1, 0])}


T5 = BOTH | {"d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
JOBS = {
    "roberta": (lambda: saved("roberta", "ForMaskedLM", **TEXT), classed, None, "SequenceClassification"),
    "gpt2": (lambda: saved("gpt2", "ForCausalLM", **TEXT), classed, None, "SequenceClassification"),
    "bert": (lambda: saved("bert", "ForMaskedLM", **TEXT), tagged, "token_classification", "TokenClassification"),
    "t5": (lambda: saved("t5", "ForSeq2SeqLM", **T5), lambda: tokens("labels"), None, "Seq2SeqLM"),
    "gpt_neox": (lambda: saved("gpt_neox", "ForCausalLM", **TEXT), copied, None, "CausalLM"),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_task_or_the_data_chooses_the_head_and_transformers_loads_the_result(name):
    model, data, task, head = JOBS[name]
    result = run(model(), data := data(), task=task)
    assert losses(result)[-1] < losses(result)[0]
    assert export(result.run_dir, "tuned", format="hf").difference < 1e-5
    loss = getattr(transformers, f"AutoModelFor{head}").from_pretrained("tuned")(**data).loss.item()
    assert_close(loss, result.metrics["loss/eval/total"], 1e-4)
    arrays = {key: x.numpy() for key, x in data.items()}
    assert_close(jcomposer.evaluate("tuned", val_dataset=arrays)["loss/eval/total"], loss, 1e-4)


def test_it_resumes_and_converts_when_the_pretrained_model_is_gone():
    model, data = saved("distilbert", dim=16, hidden_dim=32, n_layers=1, n_heads=2, vocab_size=50), classed()
    whole = run(model, data)
    run(model, data, run_name="run", callbacks=[StopAt(2)])
    Path("base").rename("gone")
    assert_same_bits(run(model, data, run_name="run").state, whole.state)
    assert_close(to_torch_module("runs/run")(**data).loss.item(), whole.metrics["loss/eval/total"], 1e-4)


def test_an_adapter_trains_with_its_new_head_and_loads_in_peft():
    model, data = saved("roberta", "ForMaskedLM", **TEXT), classed()
    result = run(model, data, methods=[{"lora": {"target_modules": ["query", "value"]}}])
    assert {name.split(".")[0] for name in result.state.params if "lora_" not in name} == {"classifier"}
    assert export(result.run_dir, "adapter", format="peft").difference < 1e-5
    export(result.run_dir, "tuned", format="hf")
    loss = transformers.AutoModelForSequenceClassification.from_pretrained("tuned")(**data).loss.item()
    assert_close(loss, result.metrics["loss/eval/total"], 1e-4)


def photos(count=8):
    for index in range(count):
        (folder := Path("photos", ["cat", "dog"][index % 2])).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(128 + 127 * (index % 2), size=(6, 9, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((60, 45), Image.BICUBIC).save(folder / f"{index}.png")
    files = sorted(Path("photos").rglob("*.png"))
    return files, torch.tensor([file.parent.name == "dog" for file in files]).long()


def run_on_photos(model, **changes):
    held_out = {"image_folder": {"datadir": "photos", "split": "train"}}
    return run(model, {"image_folder": {"datadir": "photos"}}, val_dataset=held_out, **changes)


@pytest.mark.parametrize(
    "processor",
    [
        {"size": 32, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.4, 0.3]},
        {"image_processor_type": "DeiTImageProcessor", "size": 40, "crop_size": 32},
        {"image_processor_type": "MobileNetV2ImageProcessor", "size": {"shortest_edge": 36}, "crop_size": 32},
        {"image_processor_type": "BeitImageProcessor", "size": 32},
        {"image_processor_type": "SiglipImageProcessor", "size": {"height": 32, "width": 32}},
    ],
)
def test_images_are_prepared_as_its_own_processor_does(processor):
    model, (files, labels) = saved("vit", image_size=32, patch_size=8, **WIDE), photos()
    Path("base/preprocessor_config.json").write_text(json.dumps(processor))
    result = run_on_photos(model)
    export(result.run_dir, "tuned", format="hf")
    module = transformers.AutoModelForImageClassification.from_pretrained("tuned")
    assert module.config.id2label == {0: "cat", 1: "dog"}
    for folder in ("base", "tuned"):
        kind = image_processor(Path(folder))["image_processor_type"]
        own = getattr(transformers, f"{kind}Pil").from_pretrained(folder)
        inputs = own([Image.open(file) for file in files], return_tensors="pt")
        assert_close(module(**inputs, labels=labels).loss.item(), result.metrics["loss/eval/total"], 1e-3)


def test_where_nothing_tells_the_head_the_run_is_refused():
    model = saved("roberta", "ForSequenceClassification", **TEXT)
    with pytest.raises(JComposerError, match="task.* is needed, since neither base nor the data tells which head"):
        run(model, tokens() | {"labels": torch.randn(4)})


CODE = """
import pathlib
import transformers

pathlib.Path("it ran").touch()

class Config(transformers.BertConfig):
    model_type = "theirs"

class Model(transformers.BertForSequenceClassification):
    config_class = Config
"""


def test_a_repository_s_code_runs_only_when_that_is_asked_for(monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    saved("bert", "ForSequenceClassification", **TEXT, num_labels=3)
    Path("base/theirs.py").write_text(CODE)
    code = {"AutoConfig": "theirs.Config", "AutoModelForSequenceClassification": "theirs.Model"}
    config = json.loads(Path("base/config.json").read_text()) | {"auto_map": code, "model_type": "theirs"}
    Path("base/config.json").write_text(json.dumps(config))
    with pytest.raises(JComposerError, match="code in its own repository.*trust_remote_code: true"):
        run({"pretrained": {"name": "base"}}, classed())
    assert not Path("it ran").exists()
    result = run({"pretrained": {"name": "base", "trust_remote_code": True}}, classed())
    assert Path("it ran").exists()
    with pytest.raises(JComposerError, match="defined by the code of .*base.*--allow-imports"):
        jcomposer.load_model(result.run_dir)
    assert export(result.run_dir, "weights.pt").path


def test_from_pretrained_gives_transformers_outputs():
    saved("electra", "ForTokenClassification", **TEXT, embedding_size=8)
    inputs, module = tokens(), transformers.AutoModelForTokenClassification.from_pretrained("base")
    outputs = from_pretrained("base")(**{key: x.numpy() for key, x in inputs.items()})
    assert_close(outputs.logits, module(**inputs).logits.detach(), 1e-4)


def test_a_config_cannot_name_a_kernel_to_fetch():
    saved("electra", **TEXT)
    config = json.loads(Path("base/config.json").read_text()) | {"_attn_implementation_internal": "someone/kernel"}
    Path("base/config.json").write_text(json.dumps(config | {"attn_implementation": "someone/kernel"}))
    assert from_pretrained("base").torch_exporter.module.config._attn_implementation == "sdpa"


def test_a_frozen_part_of_an_adapter_is_saved():
    model = saved("gpt_neox", "ForCausalLM", **TEXT)
    result = run(model, copied(), methods=["lora"], freeze="*.lora_A")
    assert_same_bits(*(jax.tree.map(np.asarray, to_torch(source)) for source in (result.run_dir, result)))
