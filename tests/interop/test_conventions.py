"""A hub model's labels, preprocessing and config keys are honoured, and exported again."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import jcomposer
from jcomposer import JComposerError, interop
from jcomposer.data import ImageFolder
from jcomposer.interop.families import Unsupported, classes_in, find_language_model
from jcomposer.interop.families.preprocessing import of_timm, of_transformers, to_transformers
from jcomposer.interop.pretrained import Pretrained
from tests.data.pictures import CLASSES, encoded, everything, noise, write, write_set
from tests.interop.hub_models import FAMILIES, padded_tokens, saved
from tests.support import StopAt, assert_same_bits, losses, tiny

pytestmark = pytest.mark.filterwarnings("error::jcomposer.JComposerWarning", "ignore:No tokenizer is written")

SCALE = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.4, 0.3]}
PROCESSORS = {
    "cropped": ("ConvNext", {"size": {"shortest_edge": 20}, "crop_pct": 0.9, "resample": 1, **SCALE}),
    "squashed from 384": ("ConvNext", {"size": {"shortest_edge": 384}}),
    "not normalised": ("ConvNext", {"size": {"shortest_edge": 20}, "do_normalize": False}),
    "two sizes": ("Bit", {"size": {"shortest_edge": 27}, "crop_size": {"height": 20, "width": 20}, **SCALE}),
    "squashed": ("ViT", {"size": {"height": 20, "width": 20}, "resample": 0}),
}


def pixels(trained):
    """What evaluation makes of the one picture in the folder `one`, for a model that was trained so."""
    dataset = ImageFolder("one").following(trained, training=False)
    return dataset.read(False).prepare(everything(dataset), None)["image"][0]


def their_pixels(settings, image):
    Path("preprocessor_config.json").write_text(json.dumps(settings))
    processor = getattr(transformers, f"{settings['image_processor_type']}Pil").from_pretrained(".")
    return np.moveaxis(processor(image, return_tensors="np")["pixel_values"][0], 0, -1)


@pytest.mark.parametrize("name", PROCESSORS)
def test_an_image_is_prepared_as_its_processor_does_before_and_after_an_export(name):
    write(Path("one/val/a/0.png"), encoded(image := noise(47, 30)))
    kind, settings = PROCESSORS[name]
    settings = json.loads(getattr(transformers, f"{kind}ImageProcessorPil")(**settings).to_json_string())
    settings["image_processor_type"] = f"{kind}ImageProcessor"
    ours = pixels(trained := of_transformers(settings))
    np.testing.assert_allclose(ours, their_pixels(settings, image), atol=1e-5)
    np.testing.assert_allclose(ours, their_pixels(to_transformers(trained), image), atol=1e-5)


def test_timm_s_crop_is_followed_and_one_without_a_counterpart_is_refused():
    write(Path("one/val/a/0.png"), encoded(image := noise(60, 30)))
    said = {"input_size": [3, 16, 16], "crop_pct": 0.8, "interpolation": "bicubic", "mean": [0] * 3, "std": [1] * 3}
    expected = np.asarray(image.resize((40, 20), Image.Resampling.BICUBIC).crop((12, 2, 28, 18))) / 255
    np.testing.assert_allclose(pixels(of_timm({"pretrained_cfg": said})), expected, atol=1e-6)
    for key, value in {"crop_mode": "border", "input_size": [3, 16, 32]}.items():
        with pytest.raises(JComposerError, match="crop_(mode|size): .*This value came with the model"):
            pixels(of_timm({"pretrained_cfg": said | {key: value}}))


@pytest.mark.parametrize(
    ("config", "classes"),
    [
        ({"id2label": {"1": "no", "0": "yes"}}, {"yes": 0, "no": 1}),
        ({"id2label": {"0": "LABEL_0", "1": "LABEL_1"}, "label2id": {"yes": "0", "no": "1"}}, {"yes": 0, "no": 1}),
        ({"id2label": {"0": "LABEL_0", "1": "LABEL_1"}}, {}),
        ({"id2label": {"0": "crane", "1": "crane"}}, {"crane (0)": 0, "crane (1)": 1}),
        ({"architecture": "resnet18", "label_names": ["yes", "no"]}, {"yes": 0, "no": 1}),
    ],
)
def test_label_maps(config, classes):
    assert classes_in({"architectures": ["BertForSequenceClassification"]} | config) == classes


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_that_may_change_the_function_is_refused_and_a_note_is_not(family):
    name, settings = FAMILIES[family]
    config = json.loads(getattr(transformers, name).config_class(**settings).to_json_string(use_diff=False))

    def find(**changes):
        return find_language_model(config | changes, lambda: ["cls.predictions."], None)

    assert find(finetuning_task="chat", use_flash_attn=True, attn_logit_softcapping=None) == find()
    for key, value in {"is_causal": "bert" in family, "attn_logit_softcapping": 50, "use_qk_norm": True}.items():
        with pytest.raises(Unsupported, match=f"has {key}: {value}"):
            find(**{key: value})


def test_a_setting_that_no_shape_shows_cannot_be_left_out_beside_load_path():
    saved("gpt2")
    sizes = {key: x for key, x in FAMILIES["gpt2"][1].items() if key != "n_head"}
    with pytest.raises(JComposerError, match="model.gpt2.n_head: is 12 by default, .* trained with 4"):
        jcomposer.Trainer(tiny(model={"gpt2": sizes}, train_dataset=padded_tokens(8), load_path="gpt2"))


@pytest.mark.long
def test_a_text_classifier_keeps_its_labels_unless_its_head_is_new():
    saved("bert_classification", "base", id2label=(names := dict(enumerate("cba"))))
    for count, expected in (3, names), (2, {0: "LABEL_0", 1: "LABEL_1"}):
        rows = padded_tokens(8) | {"label": np.arange(8) % count}
        run = jcomposer.train(tiny(model={"pretrained": {"name": "base"}}, train_dataset=rows, max_duration="1ba"))
        for source in run, run.model, interop.from_pretrained("base", count):
            interop.export(source, f"out{count}", format="hf", verify=False)
            assert transformers.AutoConfig.from_pretrained(f"out{count}").id2label == expected


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """Its classes are those of `write_set`, in another order and letter case."""
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate(["Train", "Bus", "Car"])))
    torch.manual_seed(0)
    transformers.ResNetForImageClassification(config).save_pretrained(folder := tmp_path_factory.mktemp("resnet"))
    transformers.ConvNextImageProcessorPil(**PROCESSORS["cropped"][1]).save_pretrained(folder)
    return str(folder)


def their_loss(folder):
    module, files = (
        transformers.ResNetForImageClassification.from_pretrained(folder),
        sorted(Path().glob("set/val/*/*")),
    )
    numbers = {name.lower(): number for number, name in module.config.id2label.items()}
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(folder)
    batch = processor(list(map(Image.open, files)), return_tensors="pt")
    return module(**batch, labels=torch.tensor([numbers[file.parent.name] for file in files])).loss.item()


@pytest.mark.long
def test_a_resnet_is_scored_resumed_and_exported_as_transformers_would_have_it(resnet):
    photos = {"image_folder": {"datadir": str(write_set(Path("set")))}}
    scores = jcomposer.evaluate(resnet, val_dataset=photos, precision="fp32")
    assert scores["loss/eval/total"] == pytest.approx(their_loss(resnet), rel=1e-4)

    config = tiny(model={"pretrained": {"name": resnet}}, train_dataset=photos, val_dataset=photos, batch_size=6)
    config |= {"max_duration": "2ba", "save_interval": "1dur", "optimizer": {"sgd": {"lr": 1e-3}}}
    whole = jcomposer.train(config, run_name="whole")
    jcomposer.train(config, run_name="parts", callbacks=[StopAt(1)])
    assert losses(parts := jcomposer.train(config, run_name="parts")) == losses(whole)
    assert interop.export(parts.run_dir, "out", format="hf").difference < 1e-4
    assert whole.metrics["loss/eval/total"] == pytest.approx(their_loss("out"), rel=1e-4)
    assert Pretrained("out").told["classes"] == {"train": 0, "bus": 1, "car": 2}


@pytest.mark.long
def test_a_resnet_from_scratch_goes_into_timm_s_folder_with_what_it_was_trained_on():
    settings = {"crop_size": 20, "crop_pct": 0.9, "interpolation": "box", "mean": [0.5] * 3}
    photos = {"image_folder": {"datadir": str(write_set(Path("set"))), **settings}}
    run = jcomposer.train(tiny(model="resnet18", train_dataset=photos, batch_size=6, max_duration="1ba"))
    interop.export(run, "out", format="hf", verify=False)
    config = json.loads(Path("out/config.json").read_text())
    assert (config["architecture"], config["label_names"]) == ("resnet18", [*CLASSES])
    assert config["pretrained_cfg"]["input_size"] == [3, 20, 20]
    assert Pretrained("out").told.items() >= settings.items()
    assert_same_bits(interop.to_numpy(interop.from_pretrained("out")), interop.to_numpy(run))


@pytest.mark.long
@pytest.mark.parametrize("resizing", [{"resize_size": 41}, {"crop_pct": 0.5}], ids=str)
def test_an_export_resizes_images_as_its_run_s_evaluation_did(resizing):
    photos = {"datadir": str(write_set(Path("set"))), "crop_size": 20}
    data = {"train_dataset": ImageFolder(**photos), "val_dataset": ImageFolder(**photos, **resizing)}
    run = jcomposer.train(tiny(model="resnet18", **data, batch_size=6, max_duration="1ba", save_interval="1dur"))
    for source in (run, run.run_dir):
        interop.export(source, "out", format="hf", verify=False)
        assert int(20 / Pretrained("out").told["crop_pct"]) == resizing.get("resize_size", 40)
    scores = jcomposer.evaluate("out", val_dataset=ImageFolder(photos["datadir"]))
    assert scores["loss/eval/total"] == pytest.approx(run.metrics["loss/eval/total"], rel=1e-4)


@pytest.mark.long
def test_a_torch_data_set_gets_a_head_for_its_classes_or_is_asked_for_their_number(resnet):
    def planned(dataset):
        return jcomposer.Trainer(tiny(model={"pretrained": {"name": resnet}}, train_dataset=dataset))

    pairs = torch.utils.data.TensorDataset(torch.zeros(16, 8, 8, 3), torch.arange(16) // 3)
    assert planned(pairs).state.params["fc.bias"].shape == (6,)  # its first rows show only three
    with pytest.raises(JComposerError, match="num_classes: is needed"):
        planned(torch.utils.data.ConcatDataset([pairs]))
