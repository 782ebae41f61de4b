"""The main job, on real data."""

import numpy as np
import pytest

import jcomposer
from jcomposer.config import with_datadir
from tests.support import ONE_DEVICE, losses

pytestmark = pytest.mark.optimized


@pytest.mark.long
def test_the_digits_recipe_reaches_97_percent():
    assert jcomposer.train("digits", parallelism=ONE_DEVICE).metrics["metrics/eval/accuracy"] >= 0.97


@pytest.mark.slow
def test_the_mnist_recipe_learns_in_a_short_run(shared_data):
    config = with_datadir(jcomposer.load("mnist"), str(shared_data / "mnist"))
    result = jcomposer.train(config, max_duration="300ba", parallelism=ONE_DEVICE, eval_subset_num_batches=2)
    assert result.metrics["metrics/eval/accuracy"] >= 0.95


@pytest.mark.slow
def test_the_mnist_recipe_reaches_99_percent(shared_data):
    config = with_datadir(jcomposer.load("mnist"), str(shared_data / "mnist"))
    config.parallelism = ONE_DEVICE
    assert jcomposer.train(config).metrics["metrics/eval/accuracy"] >= 0.99


@pytest.mark.slow
def test_resnet20_learns_cifar_with_eight_methods(shared_data):
    cifar = {"cifar10": {"datadir": shared_data / "cifar10" / "cifar-10-binary-subset.tar.gz"}}
    result = jcomposer.train(
        model="resnet20_cifar10",
        train_dataset=cifar,
        val_dataset=cifar,
        batch_size=32,
        eval_batch_size=250,
        max_duration="3ep",
        eval_interval="1dur",
        optimizer={"decoupled_sgdw": {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 1e-4}},
        schedulers={"linear": {"t_warmup": "0.1dur"}},
        methods=[
            "blurpool",
            "mixup",
            "label_smoothing",
            {"progressive_resizing": {"buckets": 2, "delay_fraction": 0.7, "finetune_fraction": 0.3}},
            {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 2.0}},
            {"ema": {"half_life": "5ba"}},
            {"sam": {"interval": 10}},
            {"layer_freezing": {"freeze_start": 0.4, "buckets": 2}},
        ],
        parallelism=ONE_DEVICE,
    )
    assert result.metrics["layer_freezing/layers_frozen"] > 0
    assert result.metrics["metrics/eval/accuracy"] > 0.3


@pytest.mark.long
def test_a_small_gpt2_learns_shakespeare(shared_data):
    path = shared_data / "text" / "tinyshakespeare" / "input.txt"
    text = {"lm": {"files": path, "seq_len": 64, "val_fraction": 0.02}}
    result = jcomposer.train(
        model={"gpt2": {"n_layer": 2, "n_head": 4, "n_embd": 64, "n_positions": 64, "dropout": 0.0}},
        train_dataset=text,
        val_dataset=text,
        batch_size=16,
        max_duration="7e5tok",
        optimizer={"adamw": {"lr": 8e-3, "betas": [0.9, 0.95]}},
        schedulers={"linear": {"t_warmup": "0.1dur"}},
        methods=["gradient_clipping"],
        parallelism=ONE_DEVICE,
    )
    # To beat the entropy of a byte given the one before it, attention must work.
    data = np.fromfile(path, np.uint8).astype(int)
    pairs = np.bincount(256 * data[:-1] + data[1:], minlength=256**2).reshape(256, 256)
    bigram = -np.mean(np.log(pairs[data[:-1], data[1:]] / pairs.sum(1)[data[:-1]]))
    assert result.metrics["metrics/eval/cross_entropy"] < bigram - 0.1 < losses(result)[0]
    assert result.metrics["metrics/eval/perplexity"] == pytest.approx(np.exp(result.metrics["loss/eval/total"]), 1e-5)
    assert 7e5 <= result.metrics["time/token"] < 7e5 + 16 * 64
