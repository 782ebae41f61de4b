"""`Trainer` as Composer's users call it."""

import asyncio
import concurrent.futures
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from flax import nnx
from torch.utils.data import DataLoader, TensorDataset

import jcomposer
from jcomposer import JComposerError, JComposerWarning, Trainer, algorithms, methods, trainer
from jcomposer.config.resolve import resolve
from tests.support import ONE_DEVICE, assert_same_bits, losses, points, saved_steps, tiny

NAMES = """
classify_mnist classify_mnist_cpu resnet9_cifar10 resnet20_cifar10 resnet56_cifar10 efficientnetb0 unet
resnet18 resnet34 resnet50 resnet101 resnet152 gpt2_38m gpt2_52m gpt2_83m gpt2_85m gpt2_114m gpt2_125m
gpt2_350m gpt2_760m gpt2_1,3b gpt2_2,7b gpt2_6,7b gpt2_13b
bert-base glue/cola glue/sst-2 glue/mrpc glue/qqp glue/stsb glue/mnli glue/qnli glue/rte
"""
AVERAGED = {"ema": {"half_life": "2ba"}}


def linear():
    return nnx.Linear(6, 3, rngs=nnx.Rngs(0))


def loader(size=8, **options):
    return DataLoader(TensorDataset(*map(torch.from_numpy, points().values())), size, **options)


def accuracy(model):
    return np.mean(model(points()["x"]).argmax(-1) == points()["y"])


@pytest.mark.parametrize("name", NAMES.split())
def test_every_recipe_takes_algorithms_and_a_datadir(name):
    hparams = trainer.load(name)
    hparams.algorithms = algorithms.load_multiple("squeeze_excite", "scale_schedule")
    hparams.set_datadir("your/dataset/path/")
    native = resolve(hparams).written
    assert isinstance(hparams, trainer.TrainerHparams)
    assert [next(iter(spec)) for spec in native["methods"]][2:] == ["gradient_clipping"] * name.startswith("gpt2")
    assert all("your/dataset/path" in str(spec) for spec in (native["train_dataset"], *native["val_dataset"]))


@pytest.mark.long
def test_the_hparams_lines_train(shared_data):
    hparams = trainer.load("classify_mnist_cpu")
    hparams.algorithms = algorithms.load_multiple("label_smoothing", "scale_schedule/0.50")
    hparams.set_datadir(shared_data / "mnist")
    hparams.max_epochs, hparams.total_batch_size, hparams.parallelism = 2, 16, ONE_DEVICE
    hparams.train_subset_num_batches, hparams.eval_subset_num_batches, hparams.validate_every_n_batches = 4, 1, 3
    result = Trainer.create_from_hparams(hparams=hparams).fit()
    assert [step for step, _ in result.history["metrics/eval/accuracy"]] == [3, 4]


def test_presets_and_their_errors():
    assert trainer.TrainerHparams(model="mlp", max_epochs=3).max_duration == 3
    assert algorithms.load("ghost_batchnorm") == methods.GhostBatchNorm(16) != algorithms.GhostBatchNorm()
    assert all(
        isinstance(method, jcomposer.Method) for method in algorithms.load_multiple(*algorithms.list_algorithms())
    )
    for name in ("mixpu", "mixup/1", "scale_schedule/half"):
        with pytest.raises(JComposerError):
            algorithms.load(name)
    with pytest.raises(JComposerError, match="reads no folder"):
        trainer.load("digits").set_datadir("anywhere")


@pytest.mark.long
def test_composer_s_names_give_the_same_run_as_ours():
    shared = {"model": linear(), "schedulers": "cosine_decay", "log_interval": "1ba"}
    with pytest.warns(JComposerWarning, match="python_log_level has no effect"):
        theirs = Trainer(
            **shared,
            train_dataloader=loader(),
            eval_dataloader=loader(20),
            max_duration="2ep",
            optimizers=[{"sgd": {"lr": 0.1}}],
            algorithms=[methods.LabelSmoothing()],
            device_train_microbatch_size=2,
            parallelism_config={"fsdp": {"data_parallel_shard_degree": 2}},
            save_folder="saved",
            save_num_checkpoints_to_keep=1,
            progress_bar=False,
            python_log_level="debug",
            device="cpu",
            seed=None,
        ).fit()
    data = points()
    ours = jcomposer.train(
        **shared,
        train_dataset=data | {"shuffle": False},
        val_dataset=data,
        batch_size=8,
        eval_batch_size=20,
        max_duration="2ep",
        optimizer={"sgd": {"lr": 0.1}},
        methods="label_smoothing",
        microbatches=2,
        parallelism={"fsdp": 2},
    )
    assert theirs.history == ours.history
    assert saved_steps("saved") == [10]


@pytest.mark.long
def test_the_old_names_and_a_list_of_batches():
    batches = [(points()["x"][start : start + 16], points()["y"][start : start + 16]) for start in (0, 16, 32)]
    saving = {"checkpoint_interval_unit": "it", "checkpoint_interval": 2, "checkpoint_folder": "saved"}
    common = {"model": linear(), "train_dataloader": batches, "parallelism": ONE_DEVICE}
    first = Trainer(**common, **saving, max_epochs=2, train_batch_size=16).fit()
    assert (first.metrics["time/sample"], saved_steps("saved")) == (80, [2, 4, 6])
    resumed = Trainer(**common, max_epochs=2, checkpoint_filepath="saved/2").fit()
    assert_same_bits(resumed.state.params, first.state.params)
    assert Trainer(**common, load_path="saved/6").fit("1ep").state.step == 9


@pytest.mark.long
@pytest.mark.parametrize(("further", "steps"), [("1ep", 15), ("3ba", 13), ("16sp", 12)])
def test_fit_goes_on_for_a_further_duration(further, steps):
    fitter = Trainer(tiny(methods=AVERAGED))
    first, second = fitter.fit(), fitter.fit(further)
    whole = jcomposer.train(tiny(methods=AVERAGED, max_duration=f"{steps}ba"))
    assert (second.run_dir, losses(second)) == (first.run_dir, losses(whole))
    assert_same_bits(second.state, whole.state)
    assert first.state.step == 10


def test_a_further_duration_stretches_the_schedule_and_other_settings_may_change():
    fitter = Trainer(tiny(schedulers="linear", max_duration=None))
    fitter.fit("1ep")
    rates = [rate for _, rate in fitter.fit("1ep", optimizers={"decoupled_sgdw": {"lr": 1}}).history["lr"]]
    assert rates == pytest.approx([0.1, 0.08, 0.06, 0.04, 0.02, 0.5, 0.4, 0.3, 0.2, 0.1])


def test_reset_time_starts_a_new_run_from_the_weights():
    fitter = Trainer(tiny(train_dataset=points() | {"shuffle": False}))
    first, second = fitter.fit(), fitter.fit("1ep", reset_time=True)
    assert len(losses(second)) == 5
    assert losses(second)[0] < losses(first)[5] < losses(first)[0]
    fitter.config.max_duration = "2ep"
    with warnings.catch_warnings(action="error", category=JComposerWarning):
        assert len(losses(fitter.fit())) == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_epochs": 1, "max_duration": "3ep"}, "max_duration: and max_epochs set the same thing"),
    ],
)
def test_a_composer_user_s_likely_mistakes(arguments, message):
    with pytest.raises(JComposerError, match=message):
        Trainer(tiny(), **arguments)


@pytest.mark.long
def test_eval_predict_and_save_work_without_training():
    model = linear()
    alone = Trainer(model=model, eval_dataloader=loader(20), parallelism=ONE_DEVICE)
    assert alone.eval()["metrics/eval/accuracy"] == pytest.approx(accuracy(model))
    np.testing.assert_allclose(alone.predict(loader(7)), model(points()["x"]), atol=1e-6)
    with_held_out = Trainer(model=model, val_dataset=points(), parallelism=ONE_DEVICE)
    np.testing.assert_allclose(with_held_out.predict(points()["x"]), model(points()["x"]), atol=1e-6)
    assert len(alone.predict(subset_num_batches=1)) == 20
    np.testing.assert_allclose(Trainer(model=model).predict(points()["x"]), model(points()["x"]), atol=1e-6)
    assert alone.save_checkpoint("ba{batch}.pt", weights_only=True) == str(Path("ba0.pt").absolute())
    assert [path.name for path in Path().iterdir()] == ["ba0.pt"]
    assert_same_bits(jcomposer.load_model("ba0.pt", model=linear()).kernel[...], model.kernel[...])
    with pytest.raises(JComposerError, match="train_dataset: is required"):
        alone.fit("1ep")
    assert alone.fit("1ep", train_dataloader=loader()).state.step == 5


@pytest.mark.long
def test_a_trainer_without_data_evaluates_the_run_or_the_file_that_it_names():
    fitter = Trainer(tiny(model=linear(), run_name="named"))
    expected = accuracy(fitter.fit().model)
    assert expected > accuracy(linear())
    assert (saved_steps("runs/named"), Path(fitter.save_checkpoint("a b/end.tar.gz")).exists()) == ([], True)
    assert Path(fitter.save_checkpoint()) == Path("runs/named/checkpoints/10").absolute()
    for source in ({"run_name": "named"}, {"save_folder": "runs/named/checkpoints"}, {"load_path": "a b/end.tar.gz"}):
        results = Trainer(model=linear(), parallelism=ONE_DEVICE, **source).eval(points())
        assert results["metrics/eval/accuracy"] == pytest.approx(expected)
    assert saved_steps("runs/named") == [10]
    with pytest.raises(jcomposer.ConfigError, match="holds no checkpoint"):
        Trainer(model=linear(), run_name="misspelt", parallelism=ONE_DEVICE).eval(points())


@pytest.mark.long
@pytest.mark.parametrize("place", ["event loop", "thread"])
def test_it_trains_and_saves_where_a_notebook_runs_it(place):
    def cell():
        fitter = Trainer(tiny(save_interval="1ep"))
        fitter.fit()
        return fitter.fit("1ep")

    async def in_a_loop():
        return cell()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        result = pool.submit(cell).result() if place == "thread" else asyncio.run(in_a_loop())
    assert saved_steps(result.run_dir) == [10, 15]
