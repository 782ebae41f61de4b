"""Runs the tutorials as they are written: on small models in folders of the hub's names, and on the real ones."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import huggingface_hub.constants
import pandas as pd
import pytest
import torch
import transformers

import jcomposer
from tests.data.texts import CHATML, tokenizer_folder, write_rows
from tests.support import command

PAGE = (Path(__file__).parents[1] / "docs" / "fine-tuning.md").read_text()
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

pytestmark = pytest.mark.parametrize(
    "is_real", [pytest.param(False, marks=pytest.mark.long), pytest.param(True, marks=pytest.mark.slow)]
)


@pytest.fixture
def follow(is_real, capsys, monkeypatch):
    """Saves a tutorial's configs and runs its commands. Returns what each printed, by its first two words."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", not is_real)

    def run(title, model, tokenizer=None):
        text = PAGE.partition(f"\n## {title}")[2].partition("\n## ")[0]
        if not is_real:
            torch.manual_seed(0)
            model().save_pretrained(folder := re.search(r"pretrained: \{name: (.*?)\}", text)[1])
            if tokenizer:
                transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
            else:
                settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
                Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
        for name, config in re.findall(r"Save this config as `(.*?)`.*?```yaml\n(.*?)```", text, re.DOTALL):
            Path(name).write_text(config + "parallelism: {fsdp: 1}\n")
        printed = {}
        for _, *words in map(shlex.split, "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()):
            status, printed[" ".join(words[:2])], errors = command(capsys, *words)
            assert status == 0, errors
        return printed

    return run


def assert_served_alike(file, column, task, folder):
    rows = list(csv.DictReader(Path(file).read_text().splitlines()))
    theirs = [each[0] for each in transformers.pipeline(task, folder)([row[column] for row in rows], top_k=1)]
    assert [row["label"] for row in rows] == [each["label"] for each in theirs]
    assert [float(row["probability"]) for row in rows] == pytest.approx([each["score"] for each in theirs], abs=1e-3)


def score(printed, name):
    return float(re.search(rf"metrics/eval/{name} +(\S+)", printed)[1])


def test_reviews(follow, is_real, shared_data):
    frame = pd.read_csv(shared_data / "glue/SST-2/train.tsv", sep="\t", quoting=csv.QUOTE_NONE)
    frame = pd.DataFrame({"review": frame.sentence, "mood": frame.label.map({0: "bad", 1: "good"})})
    frame[: 1000 if is_real else 40].to_csv("reviews.csv", index=False)
    frame[["review"]][-8:].to_csv("new_reviews.csv", index=False)
    config = transformers.DistilBertConfig(vocab_size=420, dim=16, hidden_dim=16, n_layers=1, n_heads=2)
    tokenizer = tokenizer_folder("bert", tokenizer_class="BertTokenizer")
    printed = follow("Reviews", lambda: transformers.DistilBertForMaskedLM(config), tokenizer)
    assert score(printed["train reviews.yaml"], "macro_f1") > 0.75 * is_real
    assert_served_alike("labelled.csv", "review", "text-classification", "reviews_model")


def test_photos(follow, is_real, shared_data):
    shutil.copytree(shared_data / "imagenet/train", "photos")
    shutil.copytree(sorted((shared_data / "imagenet/val").iterdir())[0], "new_photos")
    rows = [{"path": path, "species": path.parent.name} for path in sorted(Path("photos").glob("*/*"))]
    pd.DataFrame(rows if is_real else rows[:24]).to_csv("photos.csv", index=False)
    config = transformers.ViTConfig(**SIZES, image_size=32, initializer_range=0.3)
    printed = follow("Photos", lambda: transformers.ViTForImageClassification(config))
    assert score(printed["train photos.yaml"], "accuracy") >= 0.8 * is_real
    assert_served_alike("species.csv", "input", "image-classification", "photos_model")


def test_chat(follow, is_real, shared_data):
    rows = list(map(json.loads, (shared_data / "icl/arc_easy.jsonl").read_text().splitlines()))[
        : 200 if is_real else 24
    ]
    pairs = [
        {"prompt": row["query"], "chosen": f"In short: {row['choices'][row['gold']]}", "rejected": "Look it up."}
        for row in rows
    ]
    turns = {"user": "prompt", "assistant": "chosen"}
    write_rows("chats.jsonl", [{"messages": [{"role": a, "content": x[b]} for a, b in turns.items()]} for x in pairs])
    write_rows("pairs.jsonl", pairs)
    tokenizer = tokenizer_folder("llama3", chat_template=CHATML, eos_token="</s>")
    config = transformers.LlamaConfig(**SIZES, vocab_size=420, initializer_range=0.3)
    printed = follow("A chat model", lambda: transformers.LlamaForCausalLM(config), tokenizer)
    if is_real:  # the last row is held out
        assert jcomposer.generate("runs/chat", pairs[-1]["prompt"]).startswith("In short:")
    assert score(printed["train align.yaml"], "accuracy") > 0.9
    chat = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": "Do you ship abroad?"}]
    (theirs,) = transformers.pipeline("text-generation", "aligned_model")(chat, max_new_tokens=256, do_sample=False)
    assert printed["generate runs/aligned"] == theirs["generated_text"][-1]["content"] + "\n"
