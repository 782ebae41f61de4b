import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import transformers
from PIL import Image

import jcomposer
from jcomposer import JComposerError
from jcomposer.data import ImageFolder, Preference, Table, load_tokenizer
from jcomposer.data.io.cache import Cache
from jcomposer.data.tables.tabular import records_of
from jcomposer.models import MultiLabel, Regression
from tests.data.texts import CHATML, prose, tokenizer_folder, write_rows
from tests.support import assert_same_bits, tiny

BERT = {"bert_classification": {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 8}}


def table(text, /, name="t.csv", **settings):
    Path(name).write_text(text)
    return Table(name, **{"text": "text", "label": "label", "tokenizer": "bytes"} | settings)


def whole(dataset, train=True):
    source = dataset.read(train)
    return source.take(np.arange(source.size), 0)


def classes(dataset):
    return dataset.conventions(dataset.read(True), training=True)["classes"]


def reviews(count=60):
    moods = ["good", "good", "good", "bad", "bad", "fair"]
    return [{"text": f"{row} {prose(1 + row % 9, row)}", "label": moods[row % 6]} for row in range(count)]


@pytest.mark.parametrize("text", ["a", ["a", "b"]])
def test_texts_are_tokenised_as_by_transformers(text):
    folder = tokenizer_folder("bert", tokenizer_class="BertTokenizer")
    rows = [{"a": prose(5 + row, row), "b": prose(9 - row, row + 9), "y": row % 2} for row in range(8)]
    dataset = Table(write_rows("t.jsonl", rows), text=text, label="y", tokenizer=folder, max_seq_length=16)
    with pytest.warns(match=r"rows reach max_seq_length, 16 tokens.* The first is .*t.jsonl, line \d"):
        batch = whole(dataset)
    texts = [[row[column] for row in rows] for column in text]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)(
        *texts, truncation=True, max_length=16, padding=True, return_tensors="np"
    )
    assert_same_bits(batch, {**theirs, "labels": np.arange(8) % 2})


def test_a_tokenizer_whose_models_take_no_type_ids_gives_none():
    folder = tokenizer_folder("bert", tokenizer_class="RobertaTokenizer", model_input_names=["input_ids"])
    Path(folder, "tokenizer.json").write_text(Path(tokenizer_folder("gpt2"), "tokenizer.json").read_text())
    assert "token_type_ids" not in whole(table("text,label\na,x\nb,y\n", tokenizer=folder))


def test_every_format_reads_alike():
    frame = pd.DataFrame(reviews(12)).assign(label=lambda frame: [[x, "all"] for x in frame.label])
    frame.to_csv("t.csv", index=False)
    frame.to_csv("t.tsv", index=False, sep="\t")
    frame.to_parquet("t.parquet")
    frame.to_json("t.jsonl", orient="records", lines=True)
    sheet = frame.assign(label=frame.label.str.join("| ")).rename(columns=str.title)
    sheet.to_csv("sheet.csv", index=False, sep=";", encoding="utf-16", lineterminator="\r\n")
    keys = {"text": "text", "label": "label", "tokenizer": "bytes"}
    first, *others = (Table(f"t.{suffix}", **keys) for suffix in ("jsonl", "csv", "tsv", "parquet"))
    assert first.default_task == "multi_label"
    assert classes(first) == {"all": 0, "bad": 1, "fair": 2, "good": 3}
    assert whole(first)["labels"][2:4].tolist() == [[1, 0, 0, 1], [1, 1, 0, 0]]
    for other in [*others, Table("sheet.csv", **keys, label_separator="|")]:
        assert_same_bits(whole(other), whole(first))


def test_numbers_are_classes_unless_the_task_is_a_regression():
    stars = table("text,label\na,10\nb,2.0\nc, 2\nd,1\n")
    assert (classes(stars), whole(stars)["labels"].tolist()) == ({"1": 0, "2": 1, "10": 2}, [2, 1, 1, 0])
    assert stars.default_task is None
    scores = table("text;label\na;3,8\nb;-1.5e1\n").for_task(Regression())
    assert_same_bits(whole(scores)["labels"], np.float32([3.8, -15]))
    assert scores.read(True).facts["num_classes"] == 1
    assert whole(table("text,label\na,\nb,x\n").for_task(MultiLabel()))["labels"].tolist() == [[0], [1]]


def test_a_class_index_names_the_numbers_in_a_table():
    named = table("text,label\na,2\nb,0\n", class_index={"bad": 0, "fair": 1, "good": 2})
    assert (list(classes(named)), whole(named)["labels"].tolist()) == (["bad", "fair", "good"], [2, 0])


@pytest.mark.parametrize(
    ("text", "settings", "problem"),
    [
        ("txt,label\na,x\n", {}, r"t.csv, line 2: there is no column 'text'. Did you mean 'txt'"),
        ("text,label\na,x\n\nb,\n", {}, "line 4: the label is empty"),
        ("text,label\na,x\n ,y\n", {}, "line 3: the text is empty"),
        ("text,label\na,1\nb,3.8\n", {}, "line 3: the label '3.8' is not a whole number. Set task: regression"),
        ("text,label\na,Good\nb,good\n", {}, "line 3: the label 'good' is nearly the same as 'Good'"),
        ("text,label\na,good\nb,good.\n", {}, "line 3: the label 'good.' is nearly the same"),
        ("text,label\na,x\nb,x; y\n", {}, "line 3: .* Set label_separator: ';'"),
        ("text,label\na,x\nb,['x']\n", {}, "line 3: the label is a list, unlike the first"),
        ("text,label\na,['x' 'y']\n", {}, "line 2: .* cannot be read as a list"),
        ('text,label\na,"[0, 1, 0]"\n', {}, "line 2: the label names a class twice"),
        ('text,label\na,"1,234"\n', {"label_type": "number"}, "line 2: the label is '1,234', but a regression"),
        ("text,label\na,nan\n", {"label_type": "number"}, "line 2: the label is 'nan'"),
        ("text,label\na,cat\nb,dgo\n", {"class_index": {"cat": 0, "dog": 1}}, "line 3: .* Did you mean 'dog'"),
        ("text,label\na,x\nb,x\n", {}, "Every row has the same label"),
        ("w,t\na b,O\n", {"text": None, "label": None, "words": "w", "tags": "t"}, "line 2: .*2 words, but 1 tags"),
        ("p,label\na.png,x\n", {"text": None, "tokenizer": None, "image": "p"}, "line 2: there is no file .*a.png"),
        ("text,label\na,x\n", {"name": "t.txt"}, "t.txt is not named as a table"),
        ("", {"label": None}, "names text. Name the columns of one of these: text with label"),
        ("", {"crop_size": 32}, "crop_size: is only for a table of images"),
        ("", {"text": None, "image": "p"}, "tokenizer: is only for a table of texts"),
    ],
)
def test_what_cannot_be_used_is_named(text, settings, problem):
    with pytest.raises(JComposerError, match=problem):
        table(text, **settings).loader(1, 0, training=True)


def test_val_fraction_splits_each_class_and_keeps_repeats_on_one_side():
    def texts(rows, train):
        dataset = Table(write_rows("t.jsonl", rows), text="text", label="label", tokenizer="bytes", val_fraction=0.2)
        batch = whole(dataset, train)
        return [load_tokenizer("bytes").decode(row) for row in batch["input_ids"]], np.bincount(batch["labels"])

    (trained, _), (held, counts) = texts(reviews(), True), texts(reviews(), False)
    assert counts.tolist() == [4, 2, 6]
    assert sorted(trained + held) == sorted(row["text"] for row in reviews())
    assert sorted(texts(reviews()[::-1], False)[0]) == sorted(held)
    repeated = 3 * reviews(42)
    assert not {*texts(repeated, True)[0]} & {*texts(repeated, False)[0]}


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_tag_is_on_the_first_sub_word(kind):
    words, tags = (
        ["Über", "cats", "\u200b" if kind == "bert" else "sat", "123456789", "."],
        ["B-X", "I-X", "O", "B-Y", "O"],
    )
    rows = [{"w": words, "t": tags}, {"w": "the mat", "t": "O B-Y"}]
    dataset = Table(write_rows("t.jsonl", rows), words="w", tags="t", tokenizer=tokenizer_folder(kind))
    batch, numbers = whole(dataset), classes(dataset)
    spaced = [words[0], *(f" {word}" for word in words[1:])]
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{kind}/tokenizer.json")(
        spaced, is_split_into_words=True
    )
    owners, size = theirs.word_ids(), len(theirs.input_ids)
    expected = [-100 if x is None or owners.index(x) < place else numbers[tags[x]] for place, x in enumerate(owners)]
    assert batch["input_ids"][0, :size].tolist() == theirs.input_ids
    assert batch["labels"][0].tolist() == expected + [-100] * (batch["labels"].shape[1] - size)
    assert (dataset.default_task, list(numbers)) == ("token_classification", ["B-X", "B-Y", "I-X", "O"])


@pytest.mark.parametrize(("key", "entry", "padding"), [("target", "labels", -100), ("positive", "positive_ids", 253)])
def test_buckets_cut_neither_of_two_texts_short(key, entry, padding):
    rng = np.random.default_rng(0)
    rows = [{"a": "a" * rng.choice([3, 20, 39]), "b": "b" * rng.choice([2, 5, 60])} for _ in range(1600)]
    loader = Table(write_rows("t.jsonl", rows), text="a", tokenizer="bytes", **{key: "b"}).loader(4, 0, training=True)
    batches = [item.batch for item in loader.epoch()]
    seen = [(x["input_ids"] == ord("a")).sum(1) * 100 + (x[entry] == ord("b")).sum(1) for x in batches]
    assert sorted(np.concatenate(seen)) == sorted(100 * len(row["a"]) + len(row["b"]) for row in rows)
    assert {*np.concatenate([x[entry].ravel() for x in batches])} == {ord("b"), padding, *[255] * (key == "target")}
    shapes = {(x["input_ids"].shape, x[entry].shape) for x in batches}
    assert 1 < len(shapes) <= 4
    assert shapes <= {(x["input_ids"].shape, x[entry].shape) for x in loader.shapes()}


def test_buckets_leave_lists_of_labels_whole():
    rows = [{"text": "a" * (3 if row % 4 else 32), "label": [row % 32]} for row in range(512)]
    loader = Table(write_rows("t.jsonl", rows), text="text", label="label", tokenizer="bytes").loader(
        4, 0, training=True
    )
    assert {(x.batch["input_ids"].shape[1], x.batch["labels"].shape[1]) for x in loader.epoch()} == {(8, 32), (32, 32)}


def photos():
    rng, lines = np.random.default_rng(0), ["path,species"]
    for species, index in ((species, index) for species in ("cat", "dog") for index in range(5)):
        Path("set", species).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(20, 24, 3), dtype=np.uint8)).save(f"set/{species}/{index}{species}.png")
        lines.append(f"{species}\\{index}{species}.png,{species}")
    Path("set/t.csv").write_text("\n".join(lines))
    return {"image": "path", "label": "species"}


@pytest.mark.parametrize("training", [True, False])
def test_listed_images_are_those_of_their_folders(training):
    keys, settings = photos(), {"crop_size": 8, "split": "train"}
    trained = {"mean": [0.5] * 3, "std": [0.2] * 3, "classes": {"Dog": 0, "cat": 1}}
    ours, theirs = (
        dataset.following(trained, training=training)
        for dataset in (Table("set/t.csv", **keys, **settings), ImageFolder("set", **settings))
    )
    a, b = (dataset.source(3, training=training) for dataset in (ours, theirs))
    assert_same_bits(a.take(np.arange(a.size), 1), b.take(np.arange(b.size), 1))
    assert (a.prepare, ours.conventions(a, training=training)) == (b.prepare, theirs.conventions(b, training=training))
    shutil.copytree("set", "moved")
    assert Table("moved/t.csv", **keys).read(True).fingerprint() == Table("set/t.csv", **keys).read(True).fingerprint()


def test_a_damaged_image_is_left_out_with_its_label():
    keys = photos()
    Path("set/cat/1cat.png").write_text("no picture")
    with pytest.warns(match="Skipped 1 of 10"):
        batch = whole(Table("set/t.csv", **keys, crop_size=8, skip_damaged=True))
    assert batch["label"].tolist() == [0] * 4 + [1] * 5


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": [user("the cat")], "chosen": [reply("sat")], "rejected": [reply("on a mat")]}, {}),
        ({"prompt": json.dumps([user("the cat")]), "chosen": "sat", "rejected": "on a mat"}, {}),
        ({"chosen": [user("the cat"), reply("sat")], "rejected": [user("the cat"), reply("on a mat")]}, {}),
        ({"prompt": "the cat", "chosen": "sat", "rejected": "on a mat"}, {"chat": True}),
        ({"prompt": "the cat", "chosen": "sat", "rejected": "on a mat"}, {}),
    ],
)
def test_only_the_responses_of_a_preference_have_labels(row, settings):
    folder = tokenizer_folder("llama3", chat_template=CHATML, eos_token="</s>")
    batch = whole(Preference(write_rows("p.jsonl", [row]), tokenizer=folder, **settings))
    tokenizer, is_chat = load_tokenizer(folder), settings or row.get("prompt") != "the cat"
    for names, text in (
        (("input_ids", "attention_mask", "labels"), "sat"),
        (("rejected_ids", "rejected_mask", "rejected_labels"), "on a mat"),
    ):
        ids, mask, labels = (batch[name][0] for name in names)
        expected = tokenizer.render_chat([user("the cat"), reply(text)]) if is_chat else f"<s>the cat{text}</s>"
        assert tokenizer.decode(ids[mask == 1], special=True) == expected
        assert tokenizer.decode(labels[labels != -100], special=True) == f"{text}</s>"
        assert (labels == ids)[labels != -100].all()


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": " "}, "line 1: the rejected is empty"),
        ({"prompt": "a" * 40, "chosen": "b", "rejected": "c"}, "line 1: the prompt leaves no room"),
        ({"chosen": [user("a"), reply("b")], "rejected": [user("c"), reply("d")]}, "line 1: .* differ in message 1"),
    ],
)
def test_a_preference_that_cannot_be_used_is_named(row, problem):
    with pytest.raises(JComposerError, match=problem):
        Preference(write_rows("p.jsonl", [row]), tokenizer="bytes", max_seq_length=32).read(True)


@pytest.mark.long
def test_a_run_keeps_the_classes_and_scores_other_files_by_them():
    data = {"table": {"files": write_rows("t.jsonl", reviews()), "text": "text", "label": "label", "buckets": 1}}
    task = {"classification": {"class_weights": {"fair": 3}, "metrics": ["accuracy", "recall_by_class"]}}
    config = tiny(model=BERT, tokenizer="bytes", task=task, train_dataset=data, max_duration="2ba", save_interval="1ep")
    with pytest.raises(JComposerError, match="has rows that are also trained on"):
        jcomposer.train(config, val_dataset=data)
    some = {"table": data["table"] | {"files": write_rows("v.jsonl", [x for x in reviews(12) if x["label"] != "bad"])}}
    result = jcomposer.train(config, val_dataset=some)
    scores = jcomposer.evaluate(result)
    assert scores == pytest.approx({key: result.metrics[key] for key in scores})
    bad, fair, good = (scores[f"metrics/eval/recall_by_class/{name}"] for name in ("bad", "fair", "good"))
    assert (bad, scores["metrics/eval/accuracy"]) == (0, pytest.approx((2 * fair + 6 * good) / 8))


@pytest.mark.long
def test_a_regression_trains_and_is_scored_on_a_share_of_its_file():
    rows = [row | {"label": index / 7} for index, row in enumerate(reviews())]
    data = {"table": {"files": write_rows("t.jsonl", rows), "text": "text", "label": "label", "val_fraction": 0.2}}
    config = tiny(model=BERT, tokenizer="bytes", task="regression", train_dataset=data, val_dataset=data)
    assert jcomposer.train(config, max_duration="1ba").metrics["metrics/eval/mean_squared_error"] > 1


def test_images_of_one_name_in_other_folders_are_held_out_apart():
    rows = [{"path": f"patient{index}/front.png", "ill": "ny"[index % 2]} for index in range(40)]
    for row in rows:
        Path(row["path"]).parent.mkdir()
        Image.new("RGB", (8, 8)).save(row["path"])
    assert Table(write_rows("t.jsonl", rows), image="path", label="ill", val_fraction=0.1).read(False).size == 4


def test_columns_without_a_name_keep_their_cells():
    Path("t.csv").write_text("review,,,note,\nsoup,first,second,x,\n")
    ((_, row),) = records_of(["t.csv"], ["review"], Cache(), ())
    assert row == {"review": "soup", "": "first", "column 3": "second", "note": "x"}
