import threading
import time
import types
import uuid
import warnings

import jax
import pytest

import jcomposer
from jcomposer import ConfigError, JComposerWarning
from jcomposer.callbacks import RunDirectoryUploader
from jcomposer.storage import Location, StorageError, locate
from tests.support import tiny


@pytest.fixture
def run(tmp_path):
    return types.SimpleNamespace(name="a/b", folder=tmp_path / "run")


def started(run, *files, **options):
    """An uploader that is at work every 10 ms, and its target."""
    uploader = RunDirectoryUploader(run.folder.parent / "copy" / "{run_name}", **options)
    uploader._interval = 0.01
    uploader.init(run)
    for name in files:
        (locate(run.folder, "key") / name).write(b"1")
    uploader.fit_start(run)
    return uploader, locate(run.folder.parent / "copy" / "a_b", "key")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_run_ends_with_its_folder_in_the_store():
    bucket = f"memory://{uuid.uuid4().hex}"
    callbacks = [{"run_directory_uploader": {"destination": f"{bucket}/{{run_name}}", "interval": "1h"}}]
    result = jcomposer.train(tiny(run_name="first", max_duration="2ba", callbacks=callbacks))
    copy = locate(bucket, "key") / "first"
    assert {"config.yaml", "metrics.jsonl"} <= copy.files().keys()
    assert (copy / "metrics.jsonl").read() == (result.run_dir / "metrics.jsonl").read_bytes()


def test_only_changed_files_are_sent_and_no_checkpoints_or_hidden_ones(run, monkeypatch):
    sent, upload = [], Location.upload
    monkeypatch.setattr(Location, "upload", lambda self, file: (upload(self, file), sent.append(self.name)))
    uploader, copy = started(run, "log", "plots/checkpoints/a", "checkpoints/1/b", ".lock", ".hidden/c")
    wait_until(lambda: len(sent) == 2)
    (locate(run.folder, "key") / "log").write(b"12")
    uploader.close(run)
    copies = {name: size for name, size in copy.files().items() if name != ".jcomposer-files.json"}
    assert (copies, sent) == ({"log": 2, "plots/checkpoints/a": 1}, ["log", "a", "log"])


@pytest.mark.parametrize("recovers", [True, False])
def test_failures_warn_once_and_a_last_one_is_reported(run, recovers, monkeypatch):
    attempts = []

    def fail(self, file):
        attempts.append(file)
        raise StorageError("It is down.")

    with warnings.catch_warnings(record=True) as caught, monkeypatch.context() as patch:
        warnings.simplefilter("always", JComposerWarning)
        patch.setattr(Location, "upload", fail)
        uploader, copy = started(run, "log")
        wait_until(lambda: len(attempts) > 1)
        uploader.batch_end(run)
        uploader.batch_end(run)
        if recovers:
            patch.undo()
        uploader.close(run)
    behind, *last = (str(each.message) for each in caught if each.category is JComposerWarning)
    assert behind.endswith("training continues. It is down.")
    assert last == ([] if recovers else [f"{copy} is not a full copy of {run.folder}. It is down."])
    assert (copy / "log").exists() == recovers


def test_the_end_waits_only_so_long(run, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(Location, "upload", lambda self, file: release.wait())
    uploader, _ = started(run, "log")
    uploader._timeout = 0.05
    with pytest.warns(JComposerWarning, match="took over 0.05 seconds"):
        uploader.close(run)
    release.set()


def test_other_processes_send_nothing(run, monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    uploader, copy = started(run, "log")
    uploader.batch_end(run)
    uploader.close(run)
    assert not copy.local.exists()


def test_mistakes_show_before_training(run, tmp_path):
    (tmp_path / "file").touch()
    for arguments, message in [
        ((tmp_path / "file" / "copy",), "destination: Could not write .* is not a folder"),
        ((run.folder / "copy",), "destination: .* lies in the run folder"),
        (("s4://bucket",), "destination: has the unknown scheme"),
        (("copy", "10ba"), "interval: must be a wall-clock time"),
    ]:
        with pytest.raises(ConfigError, match=message):
            RunDirectoryUploader(*arguments).init(run)
