"""`load_path` in all its forms, packed copies, and changes that the user allows on a resume."""

import functools
import http.server
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import jcomposer
from jcomposer import JComposerError, JComposerWarning
from jcomposer.checkpoint import open_checkpoint
from tests.support import StopAt, assert_close, assert_same_bits, losses, points, tiny


def config(**changes):
    return tiny(save_interval="1ep", run_dir="run", optimizer={"adam": {"lr": 0.1}}) | changes


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    name = "{run_name}/ep{epoch}-ba{batch:03}-rank{rank}.tar.gz"
    return jcomposer.train(config(run_dir=tmp_path_factory.mktemp("source"), run_name="a", save_filename=name))


@pytest.fixture
def served(source):
    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Quiet, directory=source.run_dir)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_load_path_with_other_settings_points_to_loading_only_its_weights(source):
    with pytest.raises(JComposerError, match=r"batch_size: was 8, is now 4\n.*load_weights_only: true"):
        jcomposer.Trainer(config(load_path=source.run_dir, batch_size=4))


@pytest.mark.long
@pytest.mark.parametrize("name", ["5", "a/ep1-ba005-rank0.tar.gz"])
def test_a_folder_or_an_archive_on_the_web_continues_the_run_and_its_secret_is_not_kept(source, served, name, capsys):
    result = jcomposer.train(config(load_path=f"{served}/checkpoints/{name}?signature=hunter2"))
    assert losses(result) == losses(source)[5:]
    said = capsys.readouterr().err
    assert f"Loading {served}" in said
    assert "hunter2" not in said
    assert not [file for file in Path("run").rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def test_an_archive_loads_like_a_folder_and_expires_with_its_checkpoint(source):
    archive = source.run_dir / "checkpoints/a/ep2-ba010-rank0.tar.gz"
    assert_same_bits(jcomposer.load_model(archive).fc1.kernel[...], source.state.params["fc1.kernel"])
    Path("cut.tar.gz").write_bytes(archive.read_bytes()[:-300])
    with pytest.raises(JComposerError, match=r"cut\.tar\.gz"):
        open_checkpoint("cut.tar.gz")

    job = config(save_filename="ba{batch}.pt", keep_last=1)
    jcomposer.train(job)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["10", "ba10.pt"]
    Path("run/checkpoints/ba10.pt").unlink()  # as after a kill between the commit and the packing
    jcomposer.train(job)
    assert open_checkpoint("run/checkpoints/ba10.pt").manifest.step == 10


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{epoc}.tar", "Did you mean 'epoch'"),
        ("../x.tar", "within save_folder"),
        ("{batch}", "bare number"),
        ("{", "pattern"),
        ("{run_name.title}", "unknown"),
    ],
)
def test_bad_file_names(pattern, message):
    with pytest.raises(JComposerError, match=f"save_filename: .*{message}"):
        jcomposer.Trainer(config(save_filename=pattern))


@pytest.mark.long
def test_a_new_head_needs_ignore_keys_and_another_depth_a_load_that_is_not_strict(source):
    tuning = config(model={"mlp": {"hidden": [8], "num_classes": 5}}, load_path=source.run_dir, load_weights_only=True)
    with pytest.raises(
        JComposerError,
        match=r"(?s)Wrong shape.*fc2.kernel \(found float32\[8,3\], expected float32\[8,5\]\).*load_ignore_keys",
    ):
        jcomposer.Trainer(tuning, load_strict_model_weights=False)
    with pytest.raises(JComposerError, match="'fc22' matches no array. Did you mean 'fc2'"):
        jcomposer.Trainer(tuning, load_ignore_keys="fc22")
    params = jcomposer.Trainer(tuning, load_ignore_keys="fc2").state.params
    fresh = jcomposer.Trainer(tuning, load_path=None, load_weights_only=False).state.params
    assert_same_bits(
        (params["fc1.kernel"], params["fc2.kernel"]), (source.state.params["fc1.kernel"], fresh["fc2.kernel"])
    )

    deeper = tuning | {"model": {"mlp": {"hidden": [8, 3]}}}
    with pytest.raises(JComposerError, match="Missing: fc3.bias, fc3.kernel"):
        jcomposer.Trainer(deeper)
    with pytest.warns(JComposerWarning, match="(?s)loaded in part.*fc3.bias"):
        params = jcomposer.Trainer(deeper, load_strict_model_weights=False).state.params
    assert_same_bits(params["fc2.kernel"], source.state.params["fc2.kernel"])


@pytest.mark.long
def test_an_ignored_weight_takes_its_moments_along_and_the_clock_stays(source):
    state = jcomposer.Trainer(config(load_path=source.run_dir, max_duration="3ep", load_ignore_keys=["fc2.*"])).state
    moments = jcomposer.checkpoint.pieces.named_leaves(state.opt_state)
    assert {name.split("mu.")[1] for name, x in moments.items() if "mu." in name and not x.any()} == {
        "fc2.bias",
        "fc2.kernel",
    }
    assert state.step == 10
    assert_same_bits(state.params["fc1.kernel"], source.state.params["fc1.kernel"])


def test_weights_only_saves_hold_no_moments_and_never_pass_for_a_resume(source):
    job = config(save_weights_only=True, keep_last=None)
    result = jcomposer.train(job)
    assert set(open_checkpoint("run").manifest.arrays) == {f"eval.{name}" for name in result.state.params}
    assert_same_bits(jcomposer.train(job).model.fc1.kernel[...], source.state.params["fc1.kernel"])
    with pytest.raises(JComposerError, match="left no optimizer state"):
        jcomposer.train(job, max_duration="3ep")
    with pytest.raises(JComposerError, match="holds only weights"):
        jcomposer.train(config(run_dir="other", load_path="run/checkpoints/5"))


@pytest.fixture
def halfway(source):
    shutil.copytree(source.run_dir / "checkpoints/5", "run/checkpoints/5")


def test_harmless_changes_go_on_and_are_shown(source, halfway, capsys):
    result = jcomposer.train(config(log_interval="5ba", keep_last=7))
    assert_same_bits(result.state, source.state)
    said = capsys.readouterr().err
    assert "log_interval: was 1ba, is now 5ba" in said
    assert "keep_last: was 2, is now 7" in said


def test_an_allowed_rate_and_new_methods_keep_the_moments(source, halfway, capsys):
    job = config(optimizer={"adam": {"lr": 0.01}}, methods=["gradient_clipping", {"ema": {"half_life": "1ba"}}])
    with pytest.raises(JComposerError, match=r"(?s)methods.ema: was absent.*allow_changes: \[methods\]"):
        jcomposer.Trainer(job, allow_changes="optimizer")
    with pytest.warns(JComposerWarning, match="Missing: methods.ema"):
        trainer = jcomposer.Trainer(job, allow_changes=["optimizer.*.lr", "methods"])
    assert "optimizer.adam.lr: was 0.1, is now 0.01" in capsys.readouterr().err
    assert_same_bits(trainer.state.methods["ema"].params, open_checkpoint("run").weights())
    assert all(x.any() for x in jcomposer.checkpoint.pieces.named_leaves(trainer.state.opt_state).values())
    assert_close(trainer.fit().history["lr"][4:6], [(5, 0.1), (6, 0.01)])


@pytest.mark.long
def test_an_allowed_batch_size_or_data_set_needs_a_duration_in_batches():
    class Rows(StopAt):
        def batch_start(self, run):
            seen.append(np.asarray(run.batch["x"]))

    seen, order = [], {"shuffle": False}
    job = config(train_dataset=points() | order, max_duration="6ba", allow_changes=True)
    jcomposer.train(job, callbacks=[Rows(2)])
    with pytest.raises(JComposerError, match="max_duration: must be given in batches.*6ba"):
        jcomposer.train(job, batch_size=4, max_duration="2ep")
    jcomposer.train(job, batch_size=4, callbacks=[Rows(3)])
    jcomposer.train(job, batch_size=4, callbacks=[Rows(4)], allow_changes=False)
    jcomposer.train(job, batch_size=4, train_dataset=points(12, seed=1) | order, callbacks=[Rows()])
    assert_same_bits(np.concatenate(seen), np.concatenate([points()["x"][:24], points(12, seed=1)["x"][:8]]))
