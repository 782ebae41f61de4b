import functools
import json
import signal
import sys
import time
from pathlib import Path

import pytest

import jcomposer
from jcomposer.compare import plan_trials, plan_variants
from jcomposer.compare.inputs import digest_of_inputs
from jcomposer.compare.worker import fill_caches
from jcomposer.config import load, with_overrides
from jcomposer.config.kinds import name_of
from jcomposer.config.resolve import resolve
from jcomposer.trainer.plan import plan_run
from tests import support
from tests.support import long

JOB = """\
model: {"own_net:Net": {}}
train_dataset: digits
val_dataset: digits
batch_size: 64
max_duration: 2ep
optimizer: {sgd: {lr: 0.01}}
methods: [{label_smoothing: {smoothing: 0.2}}, mixup, sam]
parallelism: {fsdp: 1}
"""
NET = """
from flax import nnx
class Net(nnx.Linear):
    def __init__(self, *, rngs):
        super().__init__(64, 10, rngs=rngs)
    def __call__(self, x):
        return super().__call__(x.reshape(len(x), -1))
"""


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr("jax.config.update", lambda *setting: None)
    monkeypatch.delitem(sys.modules, "own_net", raising=False)
    Path("jobs").mkdir()
    Path("jobs/job.yaml").write_text(JOB)
    Path("jobs/own_net.py").write_text(NET)
    return functools.partial(support.command, capsys, "compare", "jobs/job.yaml")


def planned(**options):
    variants = plan_variants(load("jobs/job.yaml"), **options)
    return {name: [name_of(spec) for spec in config.methods] for name, config, _ in variants}


def test_the_config_s_methods_are_tried_together_alone_and_left_out(command):
    assert planned(each=True, leave_out=True) == {
        "baseline": [],
        **{name: [name] for name in ("label_smoothing", "mixup", "sam")},
        "all 3 methods": ["label_smoothing", "mixup", "sam"],
        "without label_smoothing": ["mixup", "sam"],
        "without mixup": ["label_smoothing", "sam"],
        "without sam": ["label_smoothing", "mixup"],
    }
    assert planned(methods=["sam", "ema"]) == {
        "baseline": ["label_smoothing", "mixup"],
        "sam + ema": ["label_smoothing", "mixup", "sam", "ema"],
    }


def test_a_grid_has_every_combination_but_the_baseline_s(command):
    with pytest.warns(UserWarning, match="'optimizer.lr=0.01 batch_size=64' is the same as 'baseline'"):
        names = planned(grid=["optimizer.lr=1e-2,1", "batch_size=64,8"], given=["ema"])
    assert list(names)[1:] == ["ema", *(f"optimizer.lr={x} batch_size={y}" for x, y in ((0.01, 8), (1, 64), (1, 8)))]


def test_variants_take_turns_and_a_change_gets_new_folders(command):
    def trials(config):
        return plan_trials(plan_variants(config), [1, 0.5], 2, Path("out"))

    first = trials(load("jobs/job.yaml"))
    assert [trial.variant.name == "baseline" for trial in first] == [True, False, False, True] * 2
    assert {(trial.config.seed, trial.config.scale_schedule_ratio) for trial in first} == {
        (17, 0.5),
        (17, 1),
        (18, 0.5),
        (18, 1),
    }
    changed = trials(load({"inherits": "jobs/job.yaml", "batch_size": 32}))
    assert len({trial.folder for trial in [*first, *changed]}) == 16


def test_a_trial_keeps_the_overrides_and_a_stoppers_evaluations(command):
    def own_settings(*overridden, **changes):
        config = load({"inherits": "jobs/job.yaml", **changes})
        return plan_trials(plan_variants(config, overridden=frozenset(overridden)), [1], 1, Path("out"))[0].settings

    assert {"keep_best", "eval_interval"} <= own_settings().keys()
    assert not {"keep_best", "eval_interval"} & own_settings("keep_best", keep_best="accuracy").keys()
    assert not {"keep_best", "eval_interval"} & own_settings(keep_best="accuracy").keys()
    assert "eval_interval" not in own_settings(callbacks=[{"early_stopper": {"monitor": "accuracy"}}])


@pytest.mark.long
def test_a_job_that_keeps_its_best_checkpoint_is_scored_by_that():
    x, y = support.points().values()
    opposite = {"x": x, "y": (y + 1) % (y.max() + 1)}  # on which training only does harm
    job = support.tiny(val_dataset=opposite, keep_best="cross_entropy", eval_interval="2ba", optimizer="adam")
    trial = plan_trials(plan_variants(load(job | {"methods": ["mixup"]})), [1], 1, Path("out"))[0]
    key, scores = "metrics/eval/cross_entropy", trial.run().metrics
    best, last = (jcomposer.evaluate(path, val_dataset=opposite)[key] for path in (trial.folder / "best", trial.folder))
    assert scores[key] == pytest.approx(best) and best < last - 1e-3


@pytest.mark.long
def test_a_dry_run_knows_the_metrics(command):
    assert [command("--dry-run", "--metric", name)[0] for name in ("accuracy", "acuracy")] == [0, 2]


def test_a_dry_run_names_the_baseline(command):
    assert "is jobs/job.yaml with label_smoothing and sam." in command("--dry-run", "--methods", "mixup")[2]


@pytest.mark.long
def test_a_trial_is_not_kept_once_the_users_code_has_changed(command):
    def is_done():
        digest_of_inputs.cache_clear()
        return "(done)" in command("--dry-run")[1]

    assert command("--index", "0")[0] == 0 and is_done()
    Path(sys.modules["own_net"].__file__).write_text(NET.replace("(x.reshape", "(2 * x.reshape"))
    assert not is_done()
    assert command("--index", "0")[0] == 0 and is_done()


@pytest.mark.long
def test_it_runs_by_index_goes_on_and_writes_a_winner_that_trains(command):
    options = ["--grid", "optimizer.lr=0.5,1e38", "--seeds", "1", "--lengths", "1", "--out", "a b", "methods=[]"]
    options.append("run_name=mine")
    assert command(*options, "--index", "1")[:2] == (0, "")
    assert [line.endswith("(done)") for line in command(*options, "--dry-run")[1].splitlines()] == [False, True, False]
    status, out, err = command(*options, "--json")
    assert (status, "[1/3]" in err, "[2/3]" in err) == (0, True, False)
    found = json.loads(out)["variants"]
    assert [each["verdict"] for each in found.values()] == ["baseline", "no clear difference", "diverged"]
    assert "No variant is clearly faster" in command(*options)[1]
    assert "Quality against time" in Path("a b/report.html").read_text()
    assert load("a b/winner.yaml").run_name is None
    accuracy = jcomposer.train("a b/winner.yaml").metrics["metrics/eval/accuracy"]
    assert [[accuracy]] == found["baseline"]["runs"]["quality"] < found["optimizer.lr=0.5"]["runs"]["quality"]
    status, _, err = command(*options, "--metric", "acuracy")
    assert (status, "--metric: the run logs no 'acuracy'. Did you mean 'accuracy'?" in err) == (2, True)
    assert command(*options, "--restart", "--metric", "acuracy")[0] == 2  # which cuts it short after one trial
    assert command(*options, "--dry-run")[1].count("(done)") == 1


@pytest.mark.long
def test_a_signal_stops_the_trial_too(command):
    process = support.python("-m", "jcomposer", "compare", "jobs/job.yaml", "max_duration=1e9ba", "--out", "out")
    while not list(Path("out").glob("trials/*/metrics.jsonl")) and process.poll() is None:
        time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    assert "run the same command again" in process.communicate(timeout=120)[1]
    assert process.returncode == 143
    assert not list(Path("out").glob("trials/*/outcome.json"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["methods=[]"], "nothing to compare"),
        (["val_dataset=null"], "has no val_dataset"),
        (["--methods", "mixpu"], "Did you mean 'mixup'"),
        (["--grid", "optimizer.lr"], "Cannot read --grid"),
        (["--lengths", "0,1"], "Cannot read --lengths"),
        (["--target", "nan"], "must be a finite number"),
        (["--grid", "seed=1,2"], "changes only seed"),
        (["--index", "18"], "goes from 0 to 17"),
        long(
            ["--methods", "blurpool", "--index", "1"], "blurpool, length 0.5, seed 17: methods.blurpool: found nothing"
        ),
    ],
)
def test_bad_input_exits_2(command, options, message):
    status, _, err = command(*options)
    assert (status, message in err) == (2, True), err


def test_a_method_is_the_same_under_its_alias():
    job = jcomposer.Config(
        **support.tiny(val_dataset=support.points(8), methods=[{"curriculum_learning": {"duration": 0.5}}])
    )
    baseline, variant = plan_variants(job, methods=["seq_length_warmup"])
    assert (baseline.config.methods, variant.config.methods) == ([], job.methods)


@pytest.mark.long
def test_text_is_tokenised_before_a_trial_s_clock_starts():
    Path("a.txt").write_text("To be, or not to be. " * 20)
    text = {"lm": {"files": "a.txt", "seq_len": 8, "val_fraction": 0.2, "cache_dir": "cache"}}
    job = load("gpt2_tiny")
    job = with_overrides(job, {"train_dataset": text, "val_dataset": text, "parallelism": {"fsdp": 1}})
    fill_caches(job)
    entries = set(Path("cache").glob("*.entry"))
    plan_run(resolve(job), "run")
    assert entries == set(Path("cache").glob("*.entry")) != set()
