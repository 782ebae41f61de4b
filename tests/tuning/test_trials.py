"""Real trials, in processes of their own."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import jcomposer
from jcomposer.compare.processes import Abandoned
from jcomposer.tuning.watching import Referee, Surveyor, noted
from tests.support import ConvNet, finish, images, points, python, tiny

pytestmark = pytest.mark.long

JOB = """\
model: {mlp: {hidden: [32]}}
train_dataset: digits
val_dataset: digits
batch_size: 16
max_duration: 150ep
optimizer: {sgd: {lr: 1e-6}}
"""


@dataclass(frozen=True)
class Noise(jcomposer.Method):
    std: float = 0.1

    @classmethod
    def search_space(cls, job):
        return {"std": (0.3, 0.03)} if "image" in job.batch else None


@pytest.mark.optimized  # only so that it starts early
def test_two_processes_share_a_search_that_was_killed_and_its_winner_trains(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
    Path("job.yaml").write_text(JOB)
    space = ["--only-space", "--space", "optimizer.lr=1e30,0.2", "--space", "max_duration=3ep"]
    command = ["-m", "jcomposer", "tune", "job.yaml", "--budget=3h", "--goal=quality", "--out=search", "--json", *space]
    killed = python(*command)
    while not Path("search/trials/001").exists():
        assert killed.poll() is None, killed.communicate()
        time.sleep(0.1)
    killed.kill()
    killed.communicate()

    processes = [python(*command), python(*command)]
    first, second = (json.loads(out[out.index("{\n") :]) for out in map(finish, processes))
    assert first["is_confirmed"] and first["quality"] == second["quality"]
    assert first["changes"]["optimizer"]["sgd"]["lr"] == 0.2
    assert "diverged" in Path("search/report.html").read_text()
    assert [path.parent for path in Path("search").absolute().glob("trials/*/checkpoints")] == [Path(first["best_run"])]
    assert jcomposer.load_model(first["best_run"])(np.zeros((1, 8, 8, 1))).shape == (1, 10)
    with pytest.raises(jcomposer.JComposerError, match="the run has none"):  # and not the rows that it trained on
        jcomposer.evaluate(first["best_run"])
    assert jcomposer.train("search/tuned.yaml").metrics["metrics/eval/accuracy"] > 0.8


def test_objects_reach_a_trial_and_a_small_budget_is_refused_with_one_that_would_do():
    job = tiny(model=ConvNet(), train_dataset=images(200), max_duration="10000ep")
    with pytest.raises(jcomposer.JComposerError, match=r"A budget of 30s is too small.* It needs \d+[hm]"):
        jcomposer.tune(job, budget=30)


@pytest.mark.parametrize(
    ("changes", "methods"),
    [
        ({}, {"label_smoothing"}),
        ({"max_duration": "20ep"}, {"label_smoothing", "mixup", "selective_backprop"}),
        ({"model": ConvNet, "train_dataset": images(16, size=32)}, {"label_smoothing", "progressive_resizing"}),
    ],
)
def test_the_survey_finds_the_methods_that_suit_a_job(changes, methods):
    changes = {key: x() if x is ConvNet else x for key, x in changes.items()}
    result = jcomposer.train(tiny(**changes), callbacks=[Surveyor([Noise()], False)])
    found = noted(result.run_dir)["survey"]["methods"]
    assert found.pop("noise") == ({"std": [0.3, 0.03]} if "model" in changes else {})
    assert set(found) == methods


def test_a_pretrained_model_s_first_layers_can_be_frozen():
    gpt2 = {"gpt2": {"n_layer": 4, "n_head": 1, "n_embd": 8, "n_positions": 8, "vocab_size": 9}}
    job = tiny(model=gpt2, train_dataset={"input_ids": np.ones((8, 8), int)})
    globs = noted(jcomposer.train(job, callbacks=[Surveyor([], True)]).run_dir)["survey"]["methods"]["freeze"][
        "weights"
    ]
    trained = jcomposer.Trainer(job, freeze=globs[0]).state.params
    assert "transformer.h.0" in globs[0] and not any(".h.0." in name for name in trained)
    assert any(".h.2." in name for name in trained)


def test_a_trial_that_is_far_behind_is_stopped_when_it_is_half_done():
    job = tiny(val_dataset=points(seed=1), eval_interval="0.5dur")
    halfway = noted(jcomposer.train(job, callbacks=[Referee(None, floor=0)]).run_dir)["halfway"]
    with pytest.raises(Abandoned, match="far behind"):
        jcomposer.train(job, callbacks=[Referee(None, floor=halfway + 0.01)], run_name="other")
