import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import jcomposer
from jcomposer import JComposerError
from jcomposer.data.tables.writing import write_rows as write_table
from jcomposer.trainer import answering
from tests.data.test_tables import BERT, photos, reviews
from tests.data.texts import CHATML, prose, tokenizer_folder, write_rows
from tests.support import command, counting_compiles, tiny

pytestmark = pytest.mark.long

TEXTS = [prose(count, count).strip().replace("\n", " ") for count in (3, 40, 9, 1, 25)]


def trained(rows, model=BERT, task=None, **keys):
    data = {"table": {"files": write_rows("t.jsonl", rows), "buckets": 1, **keys}}
    tokenizer = tokenizer_folder("bert", tokenizer_class="BertTokenizer")
    config = tiny(model=model, tokenizer=tokenizer, task=task, train_dataset=data, save_interval="20ep")
    return jcomposer.train(config, max_duration="140ba", optimizer={"adamw": {"lr": 0.01}}, schedulers=[]).run_dir


@pytest.fixture(scope="module")
def moods(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("moods"))
        rows = [row | {"label": row["label"].replace("fair", "=fair")} for row in reviews()]
        run = Path(trained(rows, text="text", label="label")).absolute()
        Path("t.jsonl").unlink()  # the run alone serves
        return run


def pipeline(run, task, **options):
    jcomposer.interop.export(run, "out", format="hf")
    return transformers.pipeline(task, "out", **options)


def test_predictions_are_those_of_a_pipeline_on_the_export(moods):
    ours = jcomposer.predict(moods, TEXTS, all_classes=True, batch_size=2)
    assert np.ptp([row["probability_good"] for row in ours]) > 0.01
    for text, row, theirs in zip(TEXTS, ours, pipeline(moods, "text-classification", top_k=None)(TEXTS), strict=True):
        expected = {"input": text, "label": theirs[0]["label"], "probability": theirs[0]["score"]}
        assert row == pytest.approx(expected | {f"probability_{x['label']}": x["score"] for x in theirs}, abs=1e-5)


def test_a_table_keeps_its_columns_and_formulas_stay_text(moods, capsys):
    pd.DataFrame({"id": [-1, 2], "Text": ["=1+1", "the cat"], "label": ["@a", "b"]}).to_csv("in.csv", index=False)
    assert command(capsys, "predict", str(moods), "in.csv", "--out", "out.csv", "--all-classes")[0] == 0
    first, second = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert list(first)[:6] == ["id", "Text", "label", "predicted_label", "probability", "probability_=fair"]
    assert (first["id"], first["Text"], first["label"]) == ("-1", "'=1+1", "'@a")
    assert float(second["probability"]) == pytest.approx(
        jcomposer.predict(moods, "the cat")[0]["probability"], abs=1e-6
    )
    jcomposer.predict(moods, "in.csv", "out.jsonl")
    assert json.loads(Path("out.jsonl").read_text().splitlines()[0])["Text"] == "=1+1"


@pytest.mark.parametrize("cell", ["=A1", "+A1", "-A1", "@A1", " =A1", "\t=A1", "a\r=A1"])
def test_no_cell_begins_a_formula(cell):
    write_table(stream := io.StringIO(), ["=name"], [{"=name": cell}])
    header, row = csv.reader(io.StringIO(stream.getvalue(), newline=""))
    assert (header, row) == (["'=name"], [f"'{cell}" if cell[0] != "a" else "a\n=A1"])


def test_only_an_earlier_file_of_predictions_is_replaced(moods):
    for _ in range(2):
        jcomposer.predict(moods, "the cat", "out.csv")
    Path("out.csv").write_text(edited := Path("out.csv").read_text() + "a note\n")
    with pytest.raises(JComposerError, match=r"out\.csv would be overwritten"):
        jcomposer.predict(moods, "the cat", "out.csv")
    assert Path("out.csv").read_text() == edited


def test_a_long_file_goes_through_in_parts_with_few_compiles(moods, monkeypatch, capsys):
    monkeypatch.setattr(answering, "_ROWS_AT_ONCE", 8)
    Path("lines.txt").write_text("\n\n".join(7 * TEXTS))
    with counting_compiles() as names:
        status, out, _ = command(capsys, "predict", str(moods), "lines.txt", "--batch-size", "4")
    rows = list(csv.DictReader(out.splitlines()))
    assert (status, [row["input"] for row in rows]) == (0, 7 * TEXTS)
    np.testing.assert_allclose(
        [float(x["probability"]) for x in rows], [float(x["probability"]) for x in rows[:5]] * 7, 1e-5
    )
    assert 0 < names.count("_outputs") <= 3


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        ("missing.csv", "missing.csv does not exist"),
        ("other.cvs", "other.cvs does not exist"),
        ("other.csv", "other.csv, line 2: there is no column 'text'. Did you mean 'texts'"),
        ([{"text": "a"}, {"text": " "}], "Input 2: the text is empty"),
    ],
)
def test_inputs_are_checked_before_any_is_answered(moods, inputs, problem):
    Path("other.csv").write_text("id,texts\n1,a\n")
    with pytest.raises(JComposerError, match=problem):
        jcomposer.predict(moods, inputs, stream := io.StringIO())
    assert not stream.getvalue()


def test_a_pair_s_lists_of_labels_are_a_pipeline_s():
    rows = [row | {"more": prose(2, len(row["text"])), "label": [row["label"], "all"]} for row in reviews()]
    run = trained(rows, task="multi_label", text=["text", "more"], label="label")
    (ours,) = jcomposer.predict(run, [("the cat", "a mat")])
    theirs = pipeline(run, "text-classification", top_k=None)({"text": "the cat", "text_pair": "a mat"})
    likely = [each for each in theirs if each["score"] > 0.5]
    assert ours["label"] == [each["label"] for each in likely] != []
    assert ours["probability"] == pytest.approx([each["score"] for each in likely], abs=1e-5)


def test_a_regression_gives_a_pipeline_s_number():
    run = trained(
        [row | {"label": len(row["text"]) / 9} for row in reviews()], task="regression", text="text", label="label"
    )
    expected = [each["score"] for each in pipeline(run, "text-classification")(TEXTS)]
    assert [row["label"] for row in jcomposer.predict(run, TEXTS)] == pytest.approx(expected, abs=1e-4)


def test_images_are_prepared_as_for_evaluation():
    data = {"table": {"files": "set/t.csv", **photos(), "crop_size": 16, "mean": [0.2, 0.4, 0.6]}}
    held = {"table": data["table"] | {"resize_size": 17, "split": "train"}}
    config = tiny(model="resnet20_cifar10", train_dataset=data, val_dataset=held, save_interval="1ep")
    trainer = jcomposer.Trainer(config, max_duration="1ep")
    run = trainer.fit().run_dir
    chances = np.exp(logits := trainer.predict()) / np.exp(logits).sum(1, keepdims=True)
    for inputs, column in ("set", "input"), ("set/t.csv", "path"), (sorted(Path("set").rglob("*.png")), "input"):
        rows = jcomposer.predict(run, inputs, all_classes=True, batch_size=4)
        assert rows[0][column].endswith("0cat.png")
        assert [row["label"] for row in rows] == [["cat", "dog"][best] for best in chances.argmax(1)]
        assert [row["probability_dog"] for row in rows] == pytest.approx(chances[:, 1], abs=1e-5)


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("chatty"))
        chats = [{"messages": [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "on a mat"}]}] * 16
        data = {"lm": {"files": write_rows("c.jsonl", chats), "seq_len": 32, "pack": False}}
        tokenizer = tokenizer_folder("llama3", chat_template=CHATML, eos_token="<unk>")
        model = {"gpt2": {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 96}}
        config = tiny(model=model, tokenizer=tokenizer, train_dataset=data, save_interval="30ba", max_duration="30ba")
        return Path(jcomposer.train(config, optimizer={"adamw": {"lr": 0.03}}).run_dir).absolute()


def test_a_reply_goes_through_the_template_and_stops_with_its_turn(chatty, capsys):
    assert command(capsys, "generate", str(chatty), "cat")[:2] == (0, "on a mat\n")
    chat = [{"role": "system", "content": "sat"}, {"role": "user", "content": "the cat"}]
    theirs = pipeline(chatty, "text-generation")(chat, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]
    assert jcomposer.generate(chatty, "the cat", system="sat", max_new_tokens=12) == theirs["content"]
    assert jcomposer.generate("out", [chat, "cat"], max_new_tokens=12) == [theirs["content"], "on a mat"]
    Path("chat.json").write_text(json.dumps(chat[:1]))
    flags = "--messages", "chat.json", "--max-new-tokens", "12"
    assert command(capsys, "generate", str(chatty), "the cat", *flags)[1] == f"{theirs['content']}\n"


def test_a_file_of_prompts_keeps_its_columns(chatty, capsys):
    write_rows("p.jsonl", [{"id": row, "prompt": "cat"} for row in range(3)])
    out = command(capsys, "generate", str(chatty), "--file", "p.jsonl", "--batch-size", "2")[1]
    assert out.splitlines() == ["id,prompt,output", *(f"{row},cat,on a mat" for row in range(3))]


def test_each_command_points_to_the_other(moods, chatty):
    with pytest.raises(JComposerError, match="use jcomposer generate"):
        jcomposer.predict(chatty, "cat")
    with pytest.raises(JComposerError, match="Prompts need a language model"):
        jcomposer.generate(moods, "cat")
    with pytest.raises(JComposerError, match="a system prompt need a chat template"):
        jcomposer.generate(chatty, "cat", system="a", chat=False)


def from_hub(kind, config, tokenizer="bert", **files):
    """A small model of transformers with random weights, in a folder."""
    torch.manual_seed(0)
    getattr(transformers, kind)(config).save_pretrained("hub")
    if tokenizer:
        transformers.AutoTokenizer.from_pretrained(tokenizer_folder(tokenizer, **files)).save_pretrained("hub")
    return {"pretrained": {"name": "hub"}}


def distilbert():
    sizes = {"vocab_size": 420, "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "initializer_range": 0.3}
    return from_hub("DistilBertModel", transformers.DistilBertConfig(**sizes), tokenizer_class="BertTokenizer")


def fine_tuned(model, files, **keys):
    data = {"table": {"files": files, **({} if "image" in keys else {"buckets": 1}), **keys}}
    return jcomposer.train(tiny(model=model, train_dataset=data, max_duration="2ba", save_interval="2ba")).run_dir


def test_a_pytorch_classifier_answers_as_its_pipeline_and_cuts_texts_alike():
    with pytest.warns(match="rows reach max_seq_length"):
        run = fine_tuned(distilbert(), write_rows("t.jsonl", reviews()), text="text", label="label", max_seq_length=12)
    with pytest.warns(match="3 of 5 inputs reach max_seq_length"):
        ours = jcomposer.predict(run, TEXTS)
    theirs = pipeline(run, "text-classification")(TEXTS, truncation=True)
    assert [row["label"] for row in ours] == [each["label"] for each in theirs]
    assert [row["probability"] for row in ours] == pytest.approx([each["score"] for each in theirs], abs=1e-5)


def test_each_word_gets_a_pipeline_s_tag_also_past_the_length_limit():
    rows = [{"w": "the cat sat on 2024", "t": "O B-A O B-B I-B"}] * 8
    run = fine_tuned(distilbert(), write_rows("t.jsonl", rows), words="w", tags="t", max_seq_length=16)
    short, long = jcomposer.predict(run, [text := "mat cats user it", "the cats " * 20])
    theirs = [
        x for x in pipeline(run, "token-classification", ignore_labels=[])(text) if not x["word"].startswith("##")
    ]
    assert short["label"] == [each["entity"] for each in theirs]
    assert short["probability"] == pytest.approx([each["score"] for each in theirs], abs=1e-5)
    assert len(long["label"]) == 40
    assert None not in long["label"]


def test_embeddings_are_the_mean_of_the_export_s_vectors():
    run = fine_tuned(distilbert(), write_rows("t.jsonl", reviews()), text="text", positive="label")
    means = np.array([np.mean(tokens[0], 0) for tokens in pipeline(run, "feature-extraction")(TEXTS)])
    ours = [row["embedding"] for row in jcomposer.predict(run, TEXTS)]
    np.testing.assert_allclose(ours, means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-5)


def test_a_vision_transformer_answers_as_its_pipeline():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(**sizes, image_size=16, patch_size=8, initializer_range=0.3)
    model = from_hub("ViTForImageClassification", config, None)
    Path("hub/preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}})
    )
    run = fine_tuned(model, "set/t.csv", **photos())
    ours = jcomposer.predict(run, "set")
    theirs = [each[0] for each in pipeline(run, "image-classification")([row["input"] for row in ours])]
    assert [row["label"] for row in ours] == [each["label"] for each in theirs]
    assert [row["probability"] for row in ours] == pytest.approx([each["score"] for each in theirs], abs=1e-4)


def test_an_encoder_and_decoder_write_what_transformers_does():
    sizes = {"vocab_size": 420, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, initializer_factor=4.0, decoder_start_token_id=0, eos_token_id=3)
    model = from_hub("T5ForConditionalGeneration", config, tokenizer_class="BertTokenizer", eos_token="[SEP]")
    run = fine_tuned(model, write_rows("t.jsonl", reviews()), text="text", target="label")
    jcomposer.interop.export(run, "out", format="hf")
    tokenizer, module = (
        transformers.AutoTokenizer.from_pretrained("out"),
        transformers.AutoModelForSeq2SeqLM.from_pretrained("out"),
    )
    written = [module.generate(torch.tensor([tokenizer(text).input_ids]), max_new_tokens=6)[0] for text in TEXTS]
    expected = [tokenizer.decode(ids, skip_special_tokens=True) for ids in written]
    assert len({*expected}) > 1
    assert jcomposer.generate(run, TEXTS, max_new_tokens=6, batch_size=2) == expected
