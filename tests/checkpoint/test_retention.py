"""When a run saves, what it keeps, and who may write to its folder."""

import json
import math
import shutil
import threading
import time
from pathlib import Path

import pytest

import jcomposer
from jcomposer import JComposerError
from jcomposer.checkpoint import Best, CheckpointDirectory, lease, open_checkpoint
from jcomposer.checkpoint.lease import Lease
from jcomposer.storage import locate
from tests.support import StopAt, assert_same_bits, points, saved_steps, tiny


def config(**changes):
    return tiny(save_interval="1ep", run_dir="run") | changes


class Scores(jcomposer.Callback):
    def batch_end(self, run):
        if run.step % 2 == 0:
            run.log({"quality": [0.1, 0.8, 0.5, math.nan, math.nan][run.step // 2 - 1]})


def test_the_best_and_the_newest_survive_a_resume_and_nan_never_wins():
    job = config(keep_best="quality", keep_last=1)
    jcomposer.train(job, callbacks=[Scores(), StopAt(5)])
    jcomposer.train(job, callbacks=[Scores()])
    assert saved_steps("run") == [4, 10]
    assert open_checkpoint("run/best").manifest.step == 4


def test_a_loss_is_best_when_lowest():
    result = jcomposer.train(
        config(
            keep_best={"metric": "cross_entropy", "count": 2}, keep_last=1, val_dataset=points(), eval_interval="3ba"
        )
    )
    best = sorted(result.history["metrics/eval/cross_entropy"], key=lambda pair: pair[1])[:2]
    assert saved_steps("run") == sorted({10, *dict(best)}) == [9, 10]


def test_an_unknown_metric_is_an_error():
    with pytest.raises(JComposerError, match="keep_best: the run logs no 'acuracy'. Did you mean 'accuracy'"):
        jcomposer.Trainer(config(keep_best="acuracy", val_dataset=points()))
    assert not Path("run").exists()
    with pytest.raises(JComposerError, match="Did you mean 'quality'"):
        jcomposer.train(config(keep_best="qualty", callbacks=[Scores()]))
    assert saved_steps("run") == [5]


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"save_interval": "2ba", "keep_every": 2, "keep_last": 1}, [4, 8, 10]),
        ({"keep_every": "7ba", "keep_last": 1}, [7, 10]),
        ({"save_interval": ["36sp", "0.7dur"], "keep_last": None}, [5, 7, 9, 10]),
    ],
)
def test_intervals(settings, steps):
    jcomposer.train(config(**settings))
    assert saved_steps("run") == steps


def test_a_wall_clock_interval_counts_training_only(monkeypatch):
    now = [0.0]

    class Slow(jcomposer.Callback):
        def batch_start(self, run):
            now[0] += 500

        def eval_start(self, run):
            now[0] += 9000

    monkeypatch.setattr("jcomposer.trainer.loop.time", type("Time", (), {"perf_counter": lambda: now[0]}))
    jcomposer.train(config(save_interval="30m", keep_last=None, val_dataset=points(8), callbacks=[Slow()]))
    assert saved_steps("run") == [4, 8, 10]


def test_only_what_the_run_wrote_is_deleted():
    jcomposer.train(config(run_dir="other", callbacks=[StopAt(1)]))
    folder = jcomposer.train(config(callbacks=[StopAt(2)], keep_last=1)).run_dir / "checkpoints"
    shutil.copytree("other/checkpoints/1", folder / "1")
    for name in (".unfinished-7/state", "3", "notes"):
        (folder / name).mkdir(parents=True)
    (folder / "2" / "export.pt").write_text("mine")
    jcomposer.train(config(keep_last=1))
    assert sorted(path.name for path in folder.iterdir()) == ["1", "10", "2", "3", "notes"]
    assert [path.name for path in (folder / "2").iterdir()] == ["export.pt"]


def test_the_empty_folders_of_a_deleted_checkpoint_are_no_checkpoint():
    directory = jcomposer.train(tiny(save_interval="1ep")).run_dir / "checkpoints"
    steps = CheckpointDirectory(locate(directory, "directory")).steps()
    (directory / "1/state123/0").mkdir(parents=True)
    assert CheckpointDirectory(locate(directory, "directory")).steps() == steps
    (directory / "1/state123/0/array").touch()
    assert CheckpointDirectory(locate(directory, "directory")).steps() == [1, *steps]


def test_a_step_that_is_saved_again_is_never_without_a_checkpoint():
    class Stop(jcomposer.Callback):
        def epoch_end(self, run):
            run.stop()

    result = jcomposer.train(config(callbacks=[Stop()], keep_last=1))
    assert (contents := open_checkpoint("run").manifest.contents) != "state"
    assert sorted(path.name for path in Path("run/checkpoints/5").iterdir()) == ["manifest.json", contents]
    assert open_checkpoint("run").manifest.stopped
    assert_same_bits(open_checkpoint("run").weights(), result.state.params)


@pytest.fixture
def quick_leases(monkeypatch):
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_BEATS", 0.02)
    monkeypatch.setattr(lease, "SECONDS_UNTIL_STALE", 1)


def test_a_live_run_keeps_another_out_of_its_folder():
    class Second(jcomposer.Callback):
        def epoch_end(self, run):
            for changes in ({}, {"restart": True}, {"run_dir": "other", "save_folder": "run/checkpoints"}):
                with pytest.raises(JComposerError, match="in use by a live run"):
                    jcomposer.train(config(), **changes)

    early = jcomposer.Trainer(config())
    assert jcomposer.train(config(callbacks=[Second()])).state.step == 10
    with pytest.raises(JComposerError, match="Another run has changed"):
        early.fit()
    assert not list(Path("run").rglob(".owner.json"))


def test_a_holder_on_another_host_is_respected_while_it_beats_and_taken_over_after(quick_leases):
    folder, alive = locate("run", "run_dir"), threading.Event()

    def beat():
        while alive.is_set():
            (folder / ".owner.json").write(
                json.dumps({"token": "t", "host": "node7", "pid": 1, "time": time.time()}).encode()
            )
            time.sleep(0.01)

    alive.set()
    (thread := threading.Thread(target=beat)).start()
    while not (folder / ".owner.json").exists():
        time.sleep(0.01)
    try:
        with pytest.raises(JComposerError, match="process 1 on node7"), Lease(folder):
            pass
    finally:
        alive.clear()
        thread.join()
    with Lease(folder):
        assert b"node7" not in (folder / ".owner.json").read()


def test_a_run_that_was_taken_over_stops_before_it_writes():
    class TakeOver(jcomposer.Callback):
        def batch_end(self, run):
            if run.step == 2:
                Path("run/checkpoints/.owner.json").write_text('{"token": "theirs"}')

    with pytest.raises(JComposerError, match="Another run has taken over"):
        jcomposer.train(config(callbacks=[TakeOver()]))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [".owner.json"]


def test_loss_is_the_evaluator_s_or_else_the_training_s():
    assert Best("loss").among(["loss/train/total", "loss/a/b/total"]) == Best("loss/a/b/total", mode="min")
    assert Best("loss").among(["loss/train/total", "lr"]).metric == "loss/train/total"
