"""A small BERT on GLUE: in buckets, and from a checkpoint of its pre-training or of another task."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import sklearn.metrics

import jcomposer
from jcomposer.config import load, recipes, with_datadir, with_overrides
from jcomposer.config.resolve import resolve
from jcomposer.data import GLUE
from jcomposer.data.language.glue_files import GLUE_TASKS, read_glue
from jcomposer.models import MODELS
from jcomposer.trainer.plan import plan_run
from tests.data.test_glue import write
from tests.parallel.test_processes import start_two
from tests.stores import s3_bucket  # noqa: F401
from tests.support import ONE_DEVICE, StopAt, assert_close, assert_same_bits, counting_compiles, finish, losses

pytestmark = pytest.mark.long

SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16, "max_position_embeddings": 64}
QUIET = {"parallelism": ONE_DEVICE, "loggers": [], "log_interval": "1ba"}


def small(task, datadir, **changes):
    data = {"train_dataset.limit": 64, "val_dataset.limit": 16}
    data |= {"train_dataset.max_seq_length": 64, "val_dataset.max_seq_length": 64}
    run = {"model": {"bert_classification": SIZES}, "batch_size": 8, "max_duration": "1ep", "save_interval": None}
    return with_overrides(with_datadir(load(f"glue_{task}"), str(datadir)), QUIET | data | run | changes)


def from_scratch(task, datadir, **changes):
    return small(task, datadir, **{"train_dataset.tokenizer": "bytes", "train_dataset.buckets": 2} | changes)


def encoder(state):
    return {name: x for name, x in state.params.items() if name.startswith("bert.") and "pooler" not in name}


@pytest.fixture(scope="module")
def glue(shared_data):
    return shared_data / "glue"


@pytest.fixture(scope="module")
def pretraining(shared_data, tmp_path_factory):
    text = {"files": shared_data / "text/tinyshakespeare/input.txt", "tokenizer": "bytes", "seq_len": 64, "limit": 64}
    changes = {"model": {"bert": SIZES}, "train_dataset": {"lm": text}, "val_dataset": [], "batch_size": 8}
    changes |= {"max_duration": "2ep", "optimizer.lr": 0.02, "run_dir": tmp_path_factory.mktemp("bert") / "run"}
    return jcomposer.train("bert_base", **QUIET | changes)


def start_from(path, **changes):
    return {"load_path": str(path), "load_weights_only": True, "load_strict_model_weights": False} | changes


def test_every_task_and_size_has_a_recipe():
    assert {resolve(load(f"glue_{task}")).train_dataset.task for task in GLUE_TASKS} == set(GLUE_TASKS)
    sizes = {name for name in MODELS.entries if name.startswith("gpt2_")}
    assert {name for name in recipes() if name.startswith("gpt2")} == sizes | {"gpt2_tiny", "gpt2_tiny_fast"}
    for name in sizes:
        assert resolve(load(name)).model.name == name
    assert resolve(load("gpt2_1,3b")).model.name == "gpt2_1_3b"


def test_mnli_has_three_classes_and_two_evaluators():
    for split in ("train", "dev_matched", "dev_mismatched"):
        write("mnli", split, first=split)
    plan = plan_run(resolve(from_scratch("mnli", "glue", batch_size=2)), "mnli")
    assert plan.step.job.outputs.shape == (2, 3)
    assert [each.keys[-1] for each in plan.eval_runners] == [
        f"metrics/{label}/matthews_correlation" for label in ("matched", "mismatched")
    ]
    assert plan.eval_runners[0].loader.content != plan.eval_runners[1].loader.content


def test_a_pre_trained_bert_is_fine_tuned_and_then_gets_a_new_head(pretraining, glue):
    assert losses(pretraining)[-1] < 0.75 * losses(pretraining)[0]
    changes = {"optimizer.lr": 0.01, "save_interval": "1ep", "train_dataset.buckets": 2}
    with pytest.warns(UserWarning, match="Missing: .*classifier"):
        trainer = jcomposer.Trainer(small("sst2", glue, **start_from(pretraining.run_dir, **changes)))
    assert_same_bits(encoder(trainer.state), encoder(pretraining.state))
    with counting_compiles() as names:
        first = trainer.fit()
    assert names.count("train_step") == 2
    labels, predicted = read_glue(glue, "sst2", "dev", 16).labels, trainer.predict().argmax(-1)
    assert first.metrics["metrics/eval/f1"] == pytest.approx(sklearn.metrics.f1_score(labels, predicted))
    assert trainer.predict(GLUE("sst2", glue, max_seq_length=64, split="test", limit=8)).shape == (8, 2)

    new_head = {"load_path": str(first.run_dir), "load_weights_only": True, "load_ignore_keys": ["classifier"]}
    trainer = jcomposer.Trainer(small("stsb", glue, **new_head))
    assert_same_bits(encoder(trainer.state), encoder(first.state))
    expected = scipy.stats.spearmanr(trainer.predict()[:, 0], read_glue(glue, "stsb", "dev", 16).labels).statistic
    assert trainer.eval()["metrics/eval/spearman_correlation"] == pytest.approx(expected)


def test_fine_tuning_starts_from_an_object_store(pretraining, glue, s3_bucket):  # noqa: F811
    import s3fs

    s3fs.S3FileSystem(skip_instance_cache=True).put(str(pretraining.run_dir / "checkpoints"), f"{s3_bucket}/bert", True)
    with pytest.warns(UserWarning, match="loaded in part"):
        trainer = jcomposer.Trainer(small("sst2", glue, **start_from(f"{s3_bucket}/bert")))
    assert_same_bits(encoder(trainer.state), encoder(pretraining.state))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"methods": [{"seq_length_warmup": {"duration": 0.5, "buckets": 2}}]},
        {"methods": [{"batch_size_warmup": {"doublings": 1, "duration": "2ba"}}]},
        {"microbatches": 2, "parallelism": {"fsdp": 2, "sequence": 2}},
        {"memory_limit": "1GiB"},
    ],
    ids=str,
)
def test_buckets_change_no_result(glue, changes):
    changes = changes | {"model.dropout": 0.0, "optimizer.lr": 0.01, "train_dataset.shuffle": False, "batch_size": 4}
    results = [
        jcomposer.train(from_scratch("cola", glue, **changes, **{"train_dataset.buckets": count})) for count in (1, 3)
    ]
    assert len(plan_run(resolve(from_scratch("cola", glue, **changes)), "run").loader.shapes()) > 1
    assert_close(*(np.array(losses(result)) for result in results), 1e-4)


@pytest.mark.slow
def test_grouped_batches_resume_exactly_and_are_the_same_in_two_processes(glue):
    config = from_scratch("sst2", glue, save_interval="1ep", max_duration="3000tok", **{"optimizer.lr": 0.01})
    whole = jcomposer.train(config, run_name="whole")
    jcomposer.train(config, run_name="cut", callbacks=[StopAt(3)])
    assert_same_bits(jcomposer.train(config, run_name="cut").state.params, whole.state.params)

    def variables(rank):
        return {"RANK": rank, "WORLD_SIZE": "2", "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2"}

    shutil.copy(whole.run_dir / "config.yaml", "job.yaml")
    command = "-m", "jcomposer", "train", "job.yaml", "run_name=two", "run_dir=two", "parallelism.fsdp=2"
    list(map(finish, start_two(variables, *command)))
    lines = map(json.loads, Path("two/metrics.jsonl").read_text().splitlines())
    two = [(line["loss/train/total"], line["time/token"]) for line in lines if "loss/train/total" in line]
    tokens = [count for _, count in whole.history["time/token"]]
    np.testing.assert_allclose(two, list(zip(losses(whole), tokens, strict=True)), rtol=1e-4)
