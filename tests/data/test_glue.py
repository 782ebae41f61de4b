import zipfile
from pathlib import Path

import numpy as np
import pytest

from jcomposer import JComposerError
from jcomposer.data import GLUE
from jcomposer.data.datasets import as_dataset
from jcomposer.data.language.glue_files import read_glue

BERT = "google-bert/bert-base-uncased"
FIRST, SECOND = 'He said "yes', "Caf\u00e9\u2028s \x85close."
MNLI = "index promptID pairID genre sentence1_binary_parse sentence2_binary_parse sentence1_parse sentence2_parse"
# Of each task: its folder, its labelled files' columns, and its labels in the order of their numbers.
LAYOUTS = {
    "qqp": ("QQP", "id qid1 qid2 question1 question2 is_duplicate", ["0", "1"]),
    "qnli": ("QNLI", "index question sentence label", ["entailment", "not_entailment"]),
    "rte": ("RTE", "index sentence1 sentence2 label", ["entailment", "not_entailment"]),
    "mnli": ("MNLI", f"{MNLI} sentence1 sentence2 label1 gold_label", ["entailment", "neutral", "contradiction"]),
}


def write(task, split="train", first=FIRST):
    folder, header, labels = LAYOUTS[task]
    columns = header.split()
    texts = [name for name in columns if name.rstrip("12") in ("question", "sentence")]
    columns = columns[: columns.index(texts[1]) + 1] if split.startswith("test") else columns
    cells = [{columns[-1]: label, texts[0]: first, texts[1]: SECOND} for label in labels]
    lines = ["\t".join(columns), *("\t".join(row.get(name, "7") for name in columns) for row in cells)]
    path = Path("glue", folder, f"{split}.tsv")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return path


def batch_of(task, training=False, **settings):
    dataset = as_dataset({"glue": {"task": task, "datadir": "glue", "tokenizer_name": "bytes", **settings}})
    loader = dataset.loader(2, 0, training=training)
    return loader.source.known(), loader.source.facts


@pytest.mark.parametrize("task", LAYOUTS)
def test_the_original_layouts(task):
    write(task)
    count = len(LAYOUTS[task][2])
    texts, labels, *_ = read_glue(Path("glue"), task, "train")
    assert (texts, labels.tolist()) == ([[FIRST] * count, [SECOND] * count], list(range(count)))
    assert batch_of(task, training=True)[1] == {"num_classes": count, "vocab_size": 256}


def test_labels_take_the_numbers_that_the_model_has_for_them():
    write("mnli", "dev_matched")
    trained = {"classes": {"CONTRADICTION": 0, "NEUTRAL": 1, "ENTAILMENT": 2}}
    source = GLUE("mnli", "glue", "bytes").following(trained, training=False).read(False)
    assert source.known()["label"].tolist() == [2, 1, 0]
    with pytest.raises(JComposerError, match="class_index: must number each of entailment, neutral"):
        batch_of("mnli", class_index={"entailment": 0})


@pytest.mark.parametrize(
    ("task", "split", "rows", "total"),
    [
        ("sst2", "dev", 872, 444),
        ("mrpc", "train", 3668, 2474),
        ("mrpc", "dev", 408, 279),
        ("cola", "train", 8551, 6023),
        ("cola", "dev", 1043, 719),
    ],
)
def test_real_files_have_their_published_counts(shared_data, task, split, rows, total):
    labels = read_glue(shared_data / "glue", task, split).labels
    assert (len(labels), labels.sum()) == (rows, total)


def test_sts_b_has_one_score_a_pair(shared_data):
    source = GLUE("stsb", shared_data / "glue" / "STS-B", "bytes").read(False)
    assert (source.size, source.facts["num_classes"]) == (1500, 1)
    assert source.known()["label"][:2].tolist() == [5.0, 4.75]


@pytest.mark.parametrize(
    ("split", "file"),
    [
        (None, "dev_matched"),
        ("validation_matched", "dev_matched"),
        ("validation_mismatched", "dev_mismatched"),
        ("test", "test_matched"),
        ("test_mismatched", "test_mismatched"),
    ],
)
def test_mnli_s_splits(split, file):
    for name in ("dev_matched", "dev_mismatched", "test_matched", "test_mismatched"):
        write("mnli", name, first=name)
    batch, _ = batch_of("mnli", split=split)
    assert bytes(batch["input_ids"][0].tolist()).startswith(file.encode())
    assert ("label" in batch) == file.startswith("dev")


def test_cola_s_test_file_has_a_header():
    Path("CoLA").mkdir()
    Path("CoLA/test.tsv").write_text("index\tsentence\n0\tBill whistled.\n")
    assert read_glue(Path(), "cola", "test")[:2] == ([["Bill whistled."]], None)


def test_labels_and_line_ends_as_a_spreadsheet_writes_them():
    Path("dev.tsv").write_text("gj04\t1.0\t\tBill whistled.\t\n")
    texts, labels, *_ = read_glue(Path(), "cola", "dev")
    assert (texts, labels.tolist()) == ([["Bill whistled."]], [1])


def test_a_zip_of_a_file_that_windows_saved():
    saved = write("rte").read_text().replace("label", "Label").replace("\n", "\r\n\r\n").encode("utf-16")
    with zipfile.ZipFile("RTE.zip", "w") as archive:
        archive.writestr("RTE/Train.TSV", saved)
    texts, labels, *_ = read_glue(Path("RTE.zip"), "rte", "train")
    assert (texts, labels.tolist()) == ([[FIRST] * 2, [SECOND] * 2], [0, 1])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\tnot_entailment", "", r"RTE/train.tsv, line 3: found 3 columns"),
        ("said", "\t", "line 2: found 5 columns"),
        ("not_entailment", "neutral", "line 3: label is 'neutral'. RTE has entailment or not_entailment"),
        (f"{FIRST}\t{SECOND}", "\t", "line 2: found no text"),
        ("sentence2", "text", "no column 'sentence2'"),
    ],
)
def test_a_malformed_file_is_named_with_its_line(old, new, message):
    path = write("rte")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(JComposerError, match=message):
        batch_of("rte", training=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split": "validation"}, "holds no RTE/dev.tsv"),
        ({"split": "test"}, "test has no labels to train on"),
        ({"split": "validation_matched"}, "only for MNLI"),
        ({"tokenizer_name": None}, "tokenizer: is needed"),
    ],
)
def test_refusals(settings, message):
    write("rte", "test")
    with pytest.raises(JComposerError, match=message):
        batch_of("rte", training=True, **settings)


def test_evaluating_on_another_task_warns():
    write("rte"), write("qqp")
    rte, qqp = (GLUE(task, "glue", "bytes").read(True) for task in ("rte", "qqp"))
    with pytest.warns(UserWarning, match="trains on rte and evaluates on qqp"):
        rte.check_held_out(qqp)


def test_a_change_to_any_row_changes_the_fingerprint(shared_data):
    Path("dev.tsv").write_bytes(text := (shared_data / "glue/SST-2/dev.tsv").read_bytes())
    before = GLUE("sst2", ".", "bytes").read(False).fingerprint()
    Path("dev.tsv").write_bytes(text[:-10] + b"?" + text[-9:])
    assert GLUE("sst2", ".", "bytes").read(False).fingerprint() != before


@pytest.mark.slow
@pytest.mark.parametrize("task", ["sst2", "mrpc"])
def test_batches_are_those_of_transformers_tokenizer(shared_data, monkeypatch, task):
    import huggingface_hub
    import transformers

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    texts = read_glue(shared_data / "glue", task, "dev").texts
    loader = GLUE(task, shared_data / "glue", max_seq_length=60).for_model(BERT, False).loader(4, 0, training=False)
    for index, item in enumerate(loader.epoch()):
        rows = (column[4 * index : 4 * index + 4] for column in texts)
        theirs = tokenizer(*rows, truncation=True, max_length=60)
        theirs = tokenizer.pad(theirs, padding="max_length", max_length=item.batch["input_ids"].shape[1])
        for name, expected in theirs.items():
            np.testing.assert_array_equal(item.batch[name], expected)


@pytest.mark.filterwarnings("ignore:.*skipped as a title")
@pytest.mark.parametrize(
    "content",
    [
        'sentence\tlabel\n"Yes," he said\t1\n',
        'sentence\tlabel\n"""Yes,"" he said"\t1\n',
        '"sentence"\t"label"\n"""Yes,"" he said"\t"1"\n',
        'sentence,label\n"""Yes,"" he said",1\n',
        'SST-2\n\nsentence;label;\n"""Yes,"" he said";1\n',
    ],
)
def test_a_file_that_was_saved_again(content):
    Path("dev.tsv").write_text(content)
    texts, labels, *_ = read_glue(Path(), "sst2", "dev")
    assert (texts, labels.tolist()) == ([['"Yes," he said']], [1])


def test_quotes_around_speech_are_kept():
    Path("dev.tsv").write_text('sentence\tlabel\n"Yes."\t1\n')
    assert read_glue(Path(), "sst2", "dev").texts == [['"Yes."']]


@pytest.mark.parametrize(("task", "label"), [("sst2", "0.9999999"), ("stsb", "38"), ("stsb", "nan")])
def test_a_number_that_is_no_label(task, label):
    Path("dev.tsv").write_text(f"sentence\tsentence1\tsentence2\tlabel\tscore\na\tb\tc\t{label}\t{label}\n")
    with pytest.raises(JComposerError, match=f"line 2: .* is '{label}'"):
        read_glue(Path(), task, "dev")


def test_the_quotes_that_excel_puts_around_commas_are_no_text():
    Path("dev.tsv").write_text('sentence\tlabel\r\n"slow , but moving"\t1\r\ndull\t0\r\n')
    assert read_glue(Path(), "sst2", "dev").texts == [["slow , but moving", "dull"]]
    Path("dev.tsv").write_text('sentence\tlabel\n"Yes , I do."\t1\ndull , too\t0\n')
    assert read_glue(Path(), "sst2", "dev").texts == [['"Yes , I do."', "dull , too"]]


def test_the_held_out_split_is_not_trained_on():
    Path("dev.tsv").write_text("sentence\tlabel\ndull\t0\n")
    trained_on = GLUE("sst2", ".", "bytes", split="validation").source(0, training=True)
    with pytest.raises(JComposerError, match="the split that train_dataset reads"):
        trained_on.check_held_out(GLUE("sst2", ".", "bytes").source(0, training=False))
