import errno
import json
from pathlib import Path

import pytest

import jcomposer
from jcomposer import JComposerError
from jcomposer.checkpoint import FORMAT_VERSION, Checkpoint, saved_steps
from tests.support import StopAt, assert_same_bits, points, tiny


def config(**changes):
    return tiny(save_interval="1ep", run_dir="run") | changes


def test_a_checkpoint_is_complete_without_its_run_and_stores_an_average_once(tmp_path):
    result = jcomposer.train(config(methods=[{"ema": {"half_life": "1ba"}}]))
    checkpoint = Checkpoint.open((result.run_dir / "checkpoints" / "10").rename(tmp_path / "moved [1]"))
    assert checkpoint.manifest.format_version == FORMAT_VERSION
    assert checkpoint.manifest.weights["fc1.kernel"] == "methods.ema.params.fc1.kernel"
    assert_same_bits(jcomposer.load_model(checkpoint.folder)(points()["x"]), result.model(points()["x"]))
    assert (result.model.fc1.kernel[...] != result.state.params["fc1.kernel"]).any()


def test_an_unfinished_save_is_ignored_and_cleared_but_others_files_stay():
    folder = jcomposer.train(config(callbacks=[StopAt(2)], keep_last=1)).run_dir / "checkpoints"
    for name in (".unfinished-7/arrays", "1", "notes"):
        (folder / name).mkdir(parents=True)
    assert Checkpoint.open("run").folder.name == "2"
    jcomposer.train(config(keep_last=1))
    assert sorted(path.name for path in folder.iterdir()) == ["1", "10", "notes"]


def test_a_failed_last_save_is_raised_and_the_one_before_survives(monkeypatch):
    jcomposer.train(config(callbacks=[StopAt(5)], keep_last=1))

    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("jcomposer.checkpoint.writer._sync", full)
    with pytest.raises(JComposerError, match="No space left"):
        jcomposer.train(config(keep_last=1))
    assert [path.name for path in saved_steps(Path("run/checkpoints"))] == ["5"]


def test_damage_and_newer_formats_are_named():
    folder = jcomposer.train(config()).run_dir / "checkpoints" / "10"
    for file in (path for path in (folder / "arrays").rglob("d/*")):
        file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(JComposerError, match="10 cannot be read"):
        jcomposer.train(config())
    manifest = json.loads((folder / "manifest.json").read_text())
    for text, message in ((json.dumps(manifest | {"format_version": 99}), "Upgrade"), ("{", "is damaged")):
        (folder / "manifest.json").write_text(text)
        with pytest.raises(JComposerError, match=message):
            jcomposer.load_model("run")
