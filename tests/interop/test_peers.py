"""Against timm, Composer and sentence-transformers, which `make test-peers` installs in an environment of their own."""

import functools
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import jcomposer
from jcomposer.interop import export
from tests.interop.architectures import ARCHITECTURES
from tests.interop.test_any_pretrained import photos, run, run_on_photos
from tests.interop.test_torch_modules import assert_trains_as_in_pytorch
from tests.interop.test_torch_rewrites import pictures, plain_network
from tests.support import assert_close, losses

pytestmark = [pytest.mark.peers, pytest.mark.slow]

SMALL = {
    "test_vit": {"img_size": 32},
    "test_efficientnet": {"drop_path_rate": 0.1},
    "test_convnext": {},
    "test_nfnet": {},
    "test_byobnet": {},
    "swin_tiny_patch4_window7_224": {
        "img_size": 32,
        "window_size": 4,
        "embed_dim": 8,
        "depths": (2, 2),
        "num_heads": (1, 2),
    },
    "mixer_s32_224": {"img_size": 32},
}


@pytest.fixture
def timm():
    torch.manual_seed(0)
    return __import__("timm")


@pytest.mark.parametrize("name", SMALL)
def test_three_steps_of_sgd_end_where_pytorch_s_do(name, timm):
    assert_trains_as_in_pytorch(
        timm.create_model(name, num_classes=5, **SMALL[name]), (torch.randn(4, 3, 32, 32),), 1e-3
    )


@pytest.mark.parametrize(("name", "methods"), [("test_vit", ["lora"]), ("test_efficientnet", [])])
def test_a_pretrained_one_gets_a_new_head_and_timm_loads_the_result(name, methods, timm):
    module = timm.create_model(name, num_classes=7, **SMALL[name], pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    timm.models._hub.save_for_hf(module, "base", model_args=SMALL[name], safe_serialization=True)
    (files, labels), result = photos(), run_on_photos({"pretrained": {"name": "base"}}, methods=methods)
    assert export(result.run_dir, "tuned", format="hf").difference < 1e-5
    tuned = timm.create_model("local-dir:tuned", pretrained=True).eval()
    assert tuned.pretrained_cfg["label_names"] == ["cat", "dog"]
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(tuned.pretrained_cfg))
    logits = tuned(torch.stack([prepare(Image.open(file)) for file in files]))
    assert_close(torch.nn.functional.cross_entropy(logits, labels).item(), result.metrics["loss/eval/total"], 1e-3)


def test_one_by_name_is_sized_by_the_data():
    result = run(
        {"timm": {"name": "test_resnet", "arguments": {"in_chans": 1}}}, "digits", batch_size=64, max_duration="2ep"
    )
    assert result.state.params["fc.bias"].shape == (10,)
    assert losses(result)[-1] < losses(result)[0] / 2


def test_the_manual_s_script_has_the_same_losses_before_and_after(monkeypatch):
    import composer

    page = (Path(__file__).parents[2] / "docs" / "composer.md").read_text()
    before, changes = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("py", "diff"))
    after = before
    for old, new in zip(*(re.findall(f"^[{sign}](.*)", changes, re.MULTILINE) for sign in "-+"), strict=True):
        after = after.replace(old, new)
    logger, theirs, ours = composer.loggers.InMemoryLogger(), {}, {}
    monkeypatch.setattr(composer, "Trainer", functools.partial(composer.Trainer, loggers=logger, progress_bar=False))
    monkeypatch.setattr(jcomposer, "Trainer", functools.partial(jcomposer.Trainer, log_interval="1ba", loggers=[]))
    exec(before, theirs)
    exec(after, ours)
    assert_close(losses(ours["trainer"].fit()), [loss for _, loss in logger.data["loss/train/total"]], 1e-4)
    assert_close(*(jax.tree.map(np.asarray, dict(side["model"].state_dict())) for side in (ours, theirs)), 1e-4)


def composer_losses(model, loader):
    import composer

    logger, optimizer = composer.loggers.InMemoryLogger(), composer.optim.DecoupledSGDW(model.parameters(), 0.05)
    settings = {"train_dataloader": loader, "max_duration": "2ep", "optimizers": optimizer}
    ours = jcomposer.train(model=model, **settings, eval_dataloader=loader, log_interval="1ba", loggers=[])
    composer.Trainer(model=model, **settings, loggers=logger, progress_bar=False).fit()
    assert_close(losses(ours), [loss for _, loss in logger.data["loss/train/total"]], 1e-4)
    return ours


def test_composer_s_classifier_has_its_losses_and_takes_methods_on_labels():
    from composer.models import ComposerClassifier

    model, loader = ComposerClassifier(plain_network(), 4), DataLoader(pictures(), 16)
    mixed = jcomposer.train(
        model=model, train_dataloader=loader, max_duration="1ep", methods=["cutmix", "label_smoothing"]
    )
    assert np.isfinite(losses(mixed)).all()
    assert "metrics/eval/accuracy" in composer_losses(model, loader).metrics


def test_a_loss_that_reads_the_model_trains_it():
    from composer.models import ComposerModel

    class Model(ComposerModel):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(6, 4)

        def forward(self, batch):
            return self.layer(batch[0])

        def loss(self, outputs, batch):
            return {"labels": nn.functional.cross_entropy(outputs, batch[1]), "size": self.layer.weight.square().sum()}

    result = composer_losses(Model(), DataLoader(TensorDataset(torch.randn(32, 6), torch.arange(32) % 4), 16))
    assert "loss/train/size" in result.history


def test_composer_s_wrapper_of_a_transformers_model_has_its_losses():
    from composer.models import HuggingFaceModel

    module, inputs = ARCHITECTURES["gpt_neox"]()
    rows = [{key: x[row] for key, x in inputs.items()} | {"labels": inputs["input_ids"][row]} for row in range(4)]
    composer_losses(HuggingFaceModel(module), DataLoader(rows, 2))


def test_sentence_transformers_loads_an_embedding_model(monkeypatch):
    from sentence_transformers import SentenceTransformer

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    pairs = [("a cat", "the kitten sleeps"), ("rain", "a wet day"), ("bread", "fresh from the baker"), ("sea", "waves")]
    Path("pairs.csv").write_text("".join(f"{text},{match}\n" for text, match in [("text", "match"), *pairs]))
    data = {"table": {"files": "pairs.csv", "text": "text", "positive": "match", "split": "train"}}
    result = run(
        {"pretrained": {"name": "sentence-transformers/all-MiniLM-L6-v2"}}, data, optimizer={"sgd": {"lr": 1e-4}}
    )
    export(result.run_dir, "tuned", format="hf")
    texts, matches = (
        SentenceTransformer("tuned").encode(side, convert_to_tensor=True) for side in zip(*pairs, strict=True)
    )
    loss = nn.functional.cross_entropy(20 * texts @ matches.T, torch.arange(4))
    assert_close(loss.item(), result.metrics["loss/eval/total"], 1e-4)
