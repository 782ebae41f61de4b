"""Scores mean something only with the classes and the normalisation that the model was trained with."""

import json
import shutil
from pathlib import Path

import pytest

import jcomposer
from jcomposer import JComposerError, JComposerWarning
from tests.data.pictures import write_set
from tests.support import tiny

pytestmark = [pytest.mark.filterwarnings("error::jcomposer.JComposerWarning"), pytest.mark.xdist_group("conventions")]

MODEL = {"mlp": {"hidden": [8], "num_classes": 3}}


def folder(datadir, **settings):
    return {"image_folder": {"datadir": str(datadir), "crop_size": 8, "mean": [0, 0, 0]} | settings}


def planned(dataset, **changes):
    return jcomposer.Trainer(tiny(model=MODEL, train_dataset=dataset, batch_size=4) | changes)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("images") / "set")


@pytest.fixture(scope="module")
def trainer(root):
    trainer = planned(folder(root), save_interval="1dur", run_dir=root.with_name("run"))
    trainer.fit()
    return trainer


@pytest.mark.parametrize("way", ["trainer", "untaught", "run"])
def test_later_evaluations_are_held_against_those_of_training(way, trainer, root):
    scores = {
        "trainer": trainer.eval,
        "untaught": jcomposer.Trainer(model=MODEL, load_path=trainer.run_dir).eval,
        "run": lambda dataset: jcomposer.evaluate(trainer.run_dir, val_dataset=dataset),
    }[way]
    shutil.copytree(root / "val" / "car", "fewer/val/car")
    shutil.copytree(root / "val" / "car", "new/val/cab")
    with pytest.raises(JComposerError, match="'car' 0, but train_dataset 1.*{'bus': 0, 'car': 1, 'train': 2}"):
        scores(folder("fewer"))
    assert scores(folder("fewer", class_index={"bus": 0, "car": 1, "train": 2}))
    assert len(trainer.predict(folder("fewer"))) == 2
    with pytest.warns(JComposerWarning, match="'cab', which is scored as 'bus'"):
        scores(folder("new"))
    with pytest.warns(JComposerWarning, match=r"training's own: mean: \[0.0, 0.0, 0.0\]"):
        scores(folder(root, mean=[0.5] * 3))


def test_so_are_a_run_s_own(root):
    with pytest.warns(JComposerWarning, match="training's own"):
        planned(folder(root), val_dataset=folder(root, std=[1] * 3))


def test_fine_tuning_with_others_warns(trainer, root):
    start = {"load_path": trainer.run_dir, "load_weights_only": True}
    planned(folder(root, mean=[0.01] * 3), **start)
    with pytest.warns(JComposerWarning, match=r"trained on images with mean \[0.0, 0.0, 0.0\]"):
        planned(folder(root, mean=[0.5] * 3), **start)
    shutil.copytree(root / "train" / "car", "fewer/train/car")
    with pytest.warns(JComposerWarning, match="'car' 0, and the loaded weights 1"):
        planned(folder("fewer"), **start)


def test_evaluation_follows_datadir_and_tells_when_it_scores_only_a_part(trainer, root):
    run, moved = trainer.fit(), shutil.copytree(root, "moved")
    scores = jcomposer.evaluate(run, eval_dataloader=folder("gone"), datadir=moved)
    assert scores == pytest.approx(trainer.eval(folder(root)), rel=1e-5)
    with pytest.raises(JComposerError, match="datadir: changes no data set"):
        jcomposer.evaluate(run, val_dataset="digits", datadir=moved)
    with pytest.raises(JComposerError, match=r"For a model, use Trainer"):
        jcomposer.evaluate(run.model)

    part = folder(root, val_fraction=0.25)
    carved = planned(part, val_dataset=part, max_duration="1ba", save_interval="1dur").fit()
    with pytest.warns(JComposerWarning, match="only 0.25 of the data is scored"):
        jcomposer.evaluate(carved, datadir=moved)
    whole = jcomposer.evaluate(carved, datadir=moved, **{"val_dataset.val_fraction": None})
    assert whole == jcomposer.evaluate(carved, val_dataset=folder(moved))


@pytest.mark.long
def test_a_pretrained_model_tells_when_the_classes_cannot_be_its_own(root):
    import transformers

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", "num_labels": 7}
    transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).save_pretrained("hf")
    Path("hf/preprocessor_config.json").write_text(json.dumps({"image_mean": [0] * 3, "image_std": [1] * 3}))
    images, model = folder(root, std=[1] * 3), {"pretrained": {"name": "hf"}}
    with pytest.warns(JComposerWarning, match="has 7 classes, and the data 3"):
        jcomposer.evaluate("hf", val_dataset=images)
    with pytest.warns(JComposerWarning, match="no weights for fc.*so they are random"):
        assert jcomposer.Trainer(model=model, val_dataset=images).state
    numbered = folder("gone", std=[1] * 3, class_index={"bus": 5, "car": 1, "train": 2})
    assert jcomposer.evaluate("hf", val_dataset=numbered, datadir=root)
    with pytest.warns(JComposerWarning, match=r"trained on images with mean \[0, 0, 0\]"):
        planned(folder(root), model=model)
