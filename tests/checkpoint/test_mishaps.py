"""Ways in which a run could lose its checkpoints, or hand back a stale one, without a word."""

import errno
import shutil
import signal
from pathlib import Path

import optax
import pytest

import jcomposer
from jcomposer import JComposerError
from jcomposer.checkpoint import CheckpointDirectory, archives, lease, open_checkpoint
from jcomposer.cli import main
from jcomposer.storage import locate, retries
from tests.support import StopAt, assert_same_bits, points, python, saved_steps, tiny


def config(**changes):
    return tiny(save_interval="1ep", run_name="run") | changes


@pytest.mark.parametrize("folder", ["mlp[256,128]", "a\\b"])
def test_a_path_that_orbax_would_misread(folder):
    result = jcomposer.train(config(run_dir=folder))
    assert_same_bits(open_checkpoint(folder).weights(), result.state.params)
    assert [path.name for path in Path().iterdir()] == [folder]


def test_checkpoints_that_are_elsewhere_or_gone_do_not_restart_the_run():
    jcomposer.train(config(callbacks=[StopAt(7)]))
    with pytest.raises(JComposerError, match="last saved step 7 in checkpoints, but save_folder is now"):
        jcomposer.train(config(save_folder="big"))
    shutil.move("runs/run/checkpoints", "big")
    with pytest.raises(JComposerError, match="no longer there"):
        jcomposer.train(config())
    assert jcomposer.Trainer(config(save_folder="big")).state.step == 7
    assert jcomposer.Trainer(config(), restart=True).state.step == 0


def test_default_names_do_not_take_each_other_s_checkpoints():
    job = tiny(train_dataset={"digits": {"limit": 16}}, save_interval="1ep", save_folder="shared")
    jcomposer.train(job)
    with pytest.raises(JComposerError, match="holds the checkpoints of the run"):
        jcomposer.train(job, max_duration="3ep")


def test_two_saves_of_one_step_never_share_a_name():
    for directory in (CheckpointDirectory(locate("here", "")), CheckpointDirectory(locate("memory://mishaps/run", ""))):
        assert directory.begin(5) != directory.begin(5)


def test_a_run_that_was_taken_over_leaves_the_metrics_alone(monkeypatch):
    class TakeOver(jcomposer.Callback):
        def batch_start(self, run):
            if run.step == 3:
                (run.folder / ".owner.json").write_text('{"token": "other"}')
                (run.folder / "metrics.jsonl").write_text("theirs")
                monkeypatch.setattr(lease, "SECONDS_UNTIL_STALE", 0)

    with pytest.raises(JComposerError, match="taken over"):
        jcomposer.train(config(callbacks=[TakeOver()]))
    assert Path("runs/run/metrics.jsonl").read_text() == "theirs"


def test_an_archive_that_could_not_be_written_is_not_left_stale(monkeypatch):
    job, attempts = config(save_filename="last.tar"), []
    jcomposer.train(job, callbacks=[StopAt(5)])

    def full(*args):
        attempts.append(args)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(JComposerError, match="No space left"):
        patch.setattr(retries, "DELAYS", (0,))
        patch.setattr(archives.tars, "write_member", full)
        jcomposer.train(job)
    assert len(attempts) == 2
    jcomposer.train(job)
    assert open_checkpoint("runs/run/checkpoints/last.tar").manifest.step == 10


def test_scores_on_other_data_are_not_compared():
    job = config(keep_best="cross_entropy", keep_last=1, max_duration="4ep")
    jcomposer.train(job, val_dataset=points(), callbacks=[StopAt(10)])
    jcomposer.train(job, val_dataset=points() | {"y": (points()["y"] + 1) % 3})
    assert (saved_steps("runs/run"), open_checkpoint("runs/run/best").manifest.step) == ([10, 15, 20], 15)


def test_callbacks_see_the_end_once_even_if_it_was_cut_short():
    class End(jcomposer.Callback):
        calls = 0

        def fit_end(self, run):
            self.calls += 1
            if self.calls == 1:
                raise KeyboardInterrupt

    job = config(callbacks=[end := End()])
    with pytest.raises(KeyboardInterrupt):
        jcomposer.train(job)
    for _ in range(2):
        jcomposer.train(job)
    assert end.calls == 2


def test_a_changed_optimizer_is_noticed_under_a_new_plan():
    jcomposer.train(config(optimizer=optax.sgd(0.1)))
    with pytest.raises(JComposerError, match="your optimizer now computes"):
        jcomposer.Trainer(config(optimizer=optax.sgd(0.2), max_duration="3ep", replan=True))


def test_another_seed_cannot_go_on_in_the_middle_of_an_epoch():
    jcomposer.train(config(seed=1, callbacks=[StopAt(7)]))
    with pytest.raises(JComposerError, match="seed: was 1, is now 17"):
        jcomposer.Trainer(tiny(load_path="runs/run"))
    assert jcomposer.Trainer(tiny(load_path="runs/run/checkpoints/5")).state.step == 5


def test_changes_are_allowed_under_the_paths_that_overrides_take():
    jcomposer.train(config(callbacks=[StopAt(7)]))
    changes = {"methods": ["label_smoothing"], "optimizer": {"decoupled_sgdw": {"lr": 0.2}}}
    assert (
        jcomposer.Trainer(config(**changes, allow_changes=["methods.label_smoothing", "optimizer.lr"])).state.step == 7
    )


def test_a_signal_saves_the_whole_state_of_a_run_that_saves_only_weights():
    class Preempt(jcomposer.Callback):
        def batch_end(self, run):
            if run.step == 5:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        jcomposer.train(config(save_weights_only=True, callbacks=[Preempt()]))
    assert jcomposer.train(config(save_weights_only=True)).state.step == 10


def test_an_error_shows_no_password(capsys):
    with pytest.raises(SystemExit):
        main(["train", "digits", "callbacks=[{run_directory_uploader: {destination: http://me:SECRET@127.0.0.1/{x}}}]"])
    assert "SECRET" not in capsys.readouterr().err


@pytest.mark.long
def test_a_save_that_finds_no_room_ends_in_one_message():
    """A limit on the size of files stands in for a full disk. It would also cut Python's own .pyc files short."""
    pytest.importorskip("resource")
    script = "import resource as r; from jcomposer.cli import main; r.setrlimit(r.RLIMIT_FSIZE, (10**5, 10**5)); main()"
    job = ["digits", "model=resnet20_cifar10", "max_duration=1ba", "val_dataset=null", "compile_cache=false"]
    said = python("-B", "-c", script, "train", *job).communicate(timeout=300)[1]
    assert "Saving step 1" in said
    assert "Traceback" not in said
