import json
import re
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from PIL import Image

import jcomposer
from jcomposer import JComposerError
from tests.support import command, images, points, tiny

GPT = {"gpt2": {"n_layer": 1, "n_head": 1, "n_embd": 8, "n_positions": 64}}
BERT = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 1}


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def learnt(shown):
    return re.findall("⟦(.*?)⟧", "".join(shown.examples), re.DOTALL)


@pytest.mark.long
def test_the_sheet_has_the_images_that_the_first_step_gets():
    settings = {"methods": ["cutmix"], "max_duration": "1ba", "val_dataset": None, "seed": 3}
    shown = jcomposer.preview("digits", rows=8, **settings)
    assert not list(Path().iterdir())
    result = jcomposer.train("digits", callbacks=[{"image_visualizer": {"interval": "1ba"}}], **settings)
    for index in range(8):
        (file,) = result.run_dir.glob(f"images/*/1-{index}.png")
        tile = np.asarray(shown.sheet.convert("L"))[6:134:16, 6 + 134 * index :][:, :128:16]
        np.testing.assert_allclose(tile, Image.open(file).convert("L"), atol=1)
    assert any(re.fullmatch(r"\d \d+%\n\d \d+%", label) for label in shown.examples)


def test_only_a_response_is_marked_and_what_is_cut_off_is_told():
    rows = [{"prompt": "Süß? ", "response": "Ja, süß."}] * 7 + [{"prompt": "Long? ", "response": "Very" * 20}]
    data = {"lm": {"files": write("rows.jsonl", rows), "seq_len": 32, "pack": False, "shuffle": False}}
    shown = jcomposer.preview(tiny(model=GPT, train_dataset=data), rows=2)
    assert [text[:8] for text in learnt(shown)] == ["Ja, süß."] * 2
    assert "Süß? ⟦" in shown.examples[0]
    assert "1 lose their end at 32 tokens" in str(shown)
    assert "and 32 at most" in str(shown)


def test_masked_tokens_show_what_they_hide():
    Path("text.txt").write_text("x" * 2000)
    data = {"lm": {"files": "text.txt", "seq_len": 32, "mlm_probability": 0.5}}
    shown = jcomposer.preview(tiny(model={"bert": BERT}, train_dataset=data))
    assert {text.rpartition("→")[2].strip("x") for text in learnt(shown)} == {""}
    assert any("→x" in text for text in learnt(shown))
    assert 45 <= int(re.search(r"counts (\d+)% of the tokens", str(shown))[1]) <= 55


def test_a_table_shows_its_labels_and_counts_its_classes_and_lengths():
    rows = [{"text": "fine", "mood": "good"}] * 6 + [{"text": "awful" * 9, "mood": "bad"}] * 2
    table = {"files": write("rows.jsonl", rows), "text": "text", "label": "mood", "tokenizer": "bytes"}
    data = {"table": table | {"max_seq_length": 20, "shuffle": False}}
    shown = jcomposer.preview(tiny(model={"bert_classification": BERT}, train_dataset=data))
    assert re.fullmatch(r"  input: \S*fine\S*\n  label: good", shown.examples[0])
    assert re.search(r"good +6 +75.0%\n +bad +2 +25.0%", str(shown))
    assert "Cut off at 20 tokens: 2 of the rows." in shown.counts


class Tagger(nnx.Module):
    def __init__(self, classes):
        self.table = nnx.Embed(300, classes, rngs=nnx.Rngs(0))

    def __call__(self, ids, attention_mask):
        return self.table(ids)


def test_tags_stand_beside_their_tokens_in_rows_of_any_length():
    rows = [{"input_ids": [*b"ab c"], "labels": [1, -100, -100, 2]}, {"input_ids": [*b"d"], "labels": [0]}] * 4
    data = jcomposer.data.Examples(rows, shuffle=False)
    shown = jcomposer.preview(tiny(model=Tagger(3), train_dataset=data, tokenizer="bytes"), rows=2)
    assert shown.examples == ["  input: ⟦a→1⟧b ⟦c→2⟧", "  input: ⟦d→0⟧"]
    assert "3 classes:" in shown.counts


def test_held_out_numbers_come_in_their_order():
    held_out = points(5, seed=1)
    shown = jcomposer.preview(tiny(val_dataset=held_out), held_out=True, rows=9)
    assert [text.rpartition("label: ")[2] for text in shown.examples] == list(map(str, held_out["y"]))
    assert shown.counts[0].startswith("val_dataset has 5 rows")
    with pytest.raises(JComposerError, match="val_dataset: is not set"):
        jcomposer.preview(tiny(), held_out=True)
    with pytest.raises(JComposerError, match="this data has none"):
        shown.save("sheet.png")


def test_a_sheet_replaces_only_a_sheet():
    shown = jcomposer.preview(tiny(train_dataset=images()))
    shown.save("sheet.png"), shown.save("sheet.png")
    Image.new("L", (1, 1)).save("photo.png")
    with pytest.raises(JComposerError, match="would be overwritten"):
        shown.save("photo.png")


def test_the_command_writes_the_sheet_and_prints_the_counts(capsys):
    assert "10 classes:" in str(command(capsys, "preview", "digits", "--rows", "3"))
    assert Image.open("preview.png").width == 6 + 3 * 134


class Writer(Tagger):
    def __call__(self, ids, labels):
        return self.table(labels.clip(0))


@pytest.mark.parametrize(
    ("model", "kind", "columns", "expected"),
    [
        (Writer(300), "table", {"text": "prompt", "target": "chosen"}, r"  input: \S*Hi\S*\n  target: ⟦\S*Yes\S*⟧"),
        (Tagger(4), "table", {"text": "prompt", "positive": "chosen"}, r"  input: \S*Hi\S*\n  positive: \S*Yes\S*"),
        (GPT, "preference", {}, r"  chosen: \S*Hi⟦Yes\S*⟧\n  rejected: \S*Hi⟦No\S*⟧"),
    ],
)
def test_pairs_show_both_their_texts(model, kind, columns, expected):
    files = write("rows.jsonl", [{"prompt": "Hi", "chosen": "Yes", "rejected": "No"}] * 8)
    shown = jcomposer.preview(tiny(model=model, train_dataset={kind: {"files": files, "tokenizer": "bytes"} | columns}))
    assert re.fullmatch(expected, shown.examples[0])
    assert "classes" not in str(shown)
