"""What a classifier's run keeps for the report, against scikit-learn on the trained model's own outputs."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from PIL import Image
from scipy.special import log_softmax
from sklearn.metrics import confusion_matrix

import jcomposer
from jcomposer.data import Examples
from jcomposer.report import read_runs
from tests.support import points, tiny


def kept(result):
    (record,) = read_runs([result.run_dir])
    assert not record.notes
    return record.mistakes


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_matrix_and_the_worst_rows_are_those_of_the_last_pass(shuffle):
    held_out = points(99, seed=1)
    held_out["y"][::10] = -100
    result = jcomposer.train(tiny(val_dataset=Examples(held_out, shuffle=shuffle), optimizer={"sgd": {"lr": 0.01}}))
    logs, counted = log_softmax(result.model(held_out["x"]), axis=1), held_out["y"] >= 0
    labels, predicted = held_out["y"], logs.argmax(1)
    wrong = sorted(np.flatnonzero(counted & (labels != predicted)), key=lambda row: logs[row, labels[row]])

    (mistakes,) = kept(result)
    assert (mistakes.step, mistakes.rows, mistakes.wrong) == (10, 89, len(wrong))
    np.testing.assert_array_equal(mistakes.matrix[:, :-1], confusion_matrix(labels[counted], predicted[counted]))
    assert len(wrong) > 24
    assert [each["place"] for each in mistakes.worst] == [f"row {row}" for row in wrong[:24]]
    worst, row = mistakes.worst[0], wrong[0]
    assert (worst["label"], worst["predicted"]) == (str(labels[row]), str(predicted[row]))
    assert worst["confidence"] == pytest.approx(np.exp(logs[row].max()), abs=1e-4)
    assert worst["text"].startswith(f"[{held_out['x'][row, 0]:.4g} ")
    assert not any("choices" in key for key in result.metrics)


def test_many_classes_and_large_images_take_little_room():
    random = np.random.default_rng(0)
    images = np.broadcast_to(random.integers(256, size=(1000, 1, 1, 1), dtype=np.uint8), (1000, 300, 8, 1))
    data = {"image": images, "label": np.arange(1000)}
    result = jcomposer.train(tiny(train_dataset=data, val_dataset=data, max_duration="1ba", eval_batch_size=500))
    (mistakes,) = kept(result)
    assert (mistakes.classes, mistakes.matrix.shape) == (1000, (24, 25))
    assert mistakes.matrix.sum(1).tolist() == [1] * 24
    picture = Image.open(io.BytesIO(mistakes.worst[0]["image"])).convert("L")
    assert (picture.height, picture.getpixel((0, 0))) == (100, images[int(mistakes.worst[0]["label"]), 0, 0, 0])
    assert (result.run_dir / "logs/mistakes.json").stat().st_size < 20_000


@pytest.mark.long
def test_a_table_s_mistakes_have_their_names_texts_and_lines():
    Path("rows.csv").write_text("text,mood\n" + "".join(f"same,{mood}\n" for mood in ["bad", "good"] * 4))
    table = {"table": {"files": "rows.csv", "text": "text", "label": "mood", "tokenizer": "bytes"}}
    model = {"bert_classification": {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 1}}
    Path("held.csv").write_text("text,mood\nalike,bad\nalike,good\n")
    held_out = {"table": table["table"] | {"files": "held.csv"}}
    (mistakes,) = kept(jcomposer.train(tiny(model=model, train_dataset=table, val_dataset=held_out)))
    (worst,) = mistakes.worst
    assert mistakes.names == ["bad", "good"]
    assert "alike" in worst["text"]
    assert worst["place"] == f"held.csv, line {2 + mistakes.names.index(worst['label'])}"


def test_a_regression_keeps_none_and_a_restart_moves_them_aside():
    data = points()
    first = jcomposer.train(tiny(val_dataset=data, run_dir="run", max_duration="1ba"))
    assert json.loads((first.run_dir / "logs/mistakes.json").read_text())
    data = {"x": data["x"], "y": data["x"][:, :2]}
    config = tiny(train_dataset=data, val_dataset=data, task="regression", run_dir="run", max_duration="1ba")
    assert not kept(jcomposer.train(config, restart=True))


@pytest.mark.long
def test_the_rows_of_a_contrastive_batch_are_no_classes():
    ids, mask = np.arange(16).reshape(8, 2), np.ones((8, 2), int)
    data = {"input_ids": ids, "attention_mask": mask, "positive_ids": ids[::-1], "positive_mask": mask}
    model = nnx.Embed(16, 4, rngs=nnx.Rngs(0))
    result = jcomposer.train(tiny(model=model, task="contrastive", train_dataset=data, val_dataset=data))
    assert "metrics/eval/accuracy" in result.metrics
    assert not kept(result)


def test_built_in_images_are_shown_on_their_own_scale():
    (mistakes,) = kept(jcomposer.train(tiny(train_dataset="digits", val_dataset="digits", max_duration="1ba")))
    assert max(Image.open(io.BytesIO(each["image"])).convert("L").getextrema()[1] for each in mistakes.worst) == 255
