"""Scores mean something only with the classes and the normalisation that the model was trained with."""

import json
import shutil
from pathlib import Path

import pytest

import jcomposer
from jcomposer import JComposerError, JComposerWarning
from tests.data.pictures import write_set
from tests.support import losses, tiny

pytestmark = [pytest.mark.filterwarnings("error::jcomposer.JComposerWarning"), pytest.mark.xdist_group("conventions")]

MODEL = {"mlp": {"hidden": [8], "num_classes": 3}}


def folder(datadir, **settings):
    return {"image_folder": {"datadir": str(datadir), "crop_size": 8, "mean": [0, 0, 0]} | settings}


def bare(datadir):
    return {"image_folder": {"datadir": str(datadir)}}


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
    index = {"bus": 0, "car": 1, "train": 2}
    assert scores(bare("fewer")) == scores(folder("fewer", class_index=index))
    with pytest.raises(JComposerError, match="'car' as 0, but the model .* as 1.*{'bus': 0, 'car': 1, 'tr"):
        scores(folder("fewer", class_index={"car": 0}))
    with pytest.raises(JComposerError, match="the class 'cab', which the model lacks.*Did you mean 'car'"):
        scores(folder("new"))
    assert len(trainer.predict(folder("new"))) == 2
    with pytest.raises(JComposerError, match=r"the model was trained with mean \[0.0, 0.0, 0.0\]"):
        scores(folder(root, mean=[0.5] * 3))


def test_a_run_s_own_follow_its_training(root):
    settings = {"interpolation": "nearest", "crop_pct": 0.5, "std": [1] * 3}
    run = planned(folder(root, **settings), val_dataset=bare(root))
    assert run.eval() == run.eval(folder(root, **settings)) != run.eval(folder(root, **settings | {"crop_pct": 1}))
    with pytest.raises(JComposerError, match="val_dataset: is normalised with"):
        planned(folder(root), val_dataset=folder(root, std=[1] * 3))


def test_fine_tuning_follows_the_weights_unless_it_is_told_otherwise(trainer, root):
    start = {"load_path": trainer.run_dir, "load_weights_only": True}
    planned(folder(root, mean=[0.01] * 3), **start)
    with pytest.warns(JComposerWarning, match=r"trained on images with mean \[0.0, 0.0, 0.0\]"):
        planned(folder(root, mean=[0.5] * 3), **start)
    shutil.copytree(root / "train" / "car", "fewer/train/car")
    told = planned(folder("fewer", class_index={"car": 1}), **start).fit()
    assert losses(planned(bare("fewer"), **start).fit()) == losses(told)
    with pytest.warns(JComposerWarning, match="'car' as 0, but the loaded weights as 1"):
        planned(folder("fewer", class_index={"car": 0}), **start)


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
    with pytest.raises(JComposerError, match="has 3 classes, and hf has 7"):
        jcomposer.evaluate("hf", val_dataset=images)
    with pytest.raises(JComposerError, match="has 3 classes, and .*hf has 7"):
        jcomposer.Trainer(model=model, val_dataset=images).eval()
    numbered = folder("gone", std=[1] * 3, class_index={"bus": 5, "car": 1, "train": 2})
    assert jcomposer.evaluate("hf", val_dataset=numbered, datadir=root)
    with pytest.warns(JComposerWarning, match=r"trained on images with mean \[0.0, 0.0, 0.0\]"):
        planned(folder(root, mean=[0.5] * 3), model=model)


def test_a_class_without_training_images_keeps_its_number(root):
    copy, index = shutil.copytree(root, "copy"), {"bus": 2, "car": 0, "train": 1}
    shutil.rmtree("copy/train/bus")
    run = planned(folder(copy, class_index=index), val_dataset=bare(copy))
    assert run.eval() == run.eval(folder(copy, class_index=index))


def test_a_later_evaluation_cannot_hold_out_what_was_trained_on(trainer, root):
    with pytest.raises(JComposerError, match="has images that are also trained on"):
        jcomposer.evaluate(trainer.run_dir, val_dataset=folder(root, val_fraction=0.5))
    assert jcomposer.evaluate(trainer.run_dir, val_dataset=folder(root, split="train"))


def test_an_exported_file_brings_them_along_and_one_without_is_not_guessed_at(trainer, root):
    def scores(file, dataset):
        written = jcomposer.interop.export(trainer.run_dir, file, verify=False).path
        return jcomposer.Trainer(model=MODEL, load_path=written).eval(dataset)

    shutil.copytree(root / "val" / "car", "fewer/val/car")
    assert scores("model.safetensors", bare("fewer")) == pytest.approx(trainer.eval(bare("fewer")))
    with pytest.raises(JComposerError, match="has 1 classes, but the model has 3, and their names are not known"):
        scores("model.pt", folder("fewer"))
