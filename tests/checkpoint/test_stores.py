"""Checkpoints in an object store: S3, through its real client, against a server on loopback."""

import signal
import threading
from pathlib import Path

import pytest

import jcomposer
from jcomposer import JComposerError, JComposerWarning
from jcomposer.checkpoint import open_checkpoint, pieces, writer
from jcomposer.storage import locate, retries
from jcomposer.trainer import Terminated
from tests.stores import SECRET, s3_bucket, s3_server  # noqa: F401
from tests.support import StopAt, assert_same_bits, counting_compiles, saved_steps, tiny


@pytest.fixture
def job(s3_bucket, monkeypatch):  # noqa: F811
    monkeypatch.setattr(retries, "DELAYS", (0,))
    return tiny(save_interval="1ep", run_name="run", save_folder=s3_bucket + "/{run_name}", keep_last=1)


def folder_of(job):
    return locate(job["save_folder"], "save_folder", run_name="run")


@pytest.mark.long
def test_a_store_that_fails_halfway_leaves_the_last_commit_and_an_empty_disk_resumes(job):
    jcomposer.train(job, callbacks=[StopAt(3)])
    s3_server().fault = lambda request: (
        request.startswith("PUT") and "/5/" in request and "/d/" in request and (403, "AccessDenied")
    )
    with pytest.raises(JComposerError, match=r"(?s)Saving step 5 in s3://.*failed.*Step 3 is safe") as failure:
        jcomposer.train(job, run_dir="second")
    assert SECRET not in str(failure.value)
    s3_server().fault = None
    assert (folder_of(job) / "5").files()
    assert open_checkpoint("second").manifest.step == 3

    resumed, unbroken = jcomposer.train(job, run_dir="third"), jcomposer.train(job, save_folder=None, run_dir="local")
    assert_same_bits(resumed.state, unbroken.state)
    assert Path("third/metrics.jsonl").read_text() == Path("local/metrics.jsonl").read_text()
    assert {name.partition("/")[0] for name in folder_of(job).files()} == {"10"}
    assert sorted(path.name for path in Path("third").iterdir()) == [
        ".progress.json",
        "config.yaml",
        "logs",
        "metrics.jsonl",
        "save_folder.txt",
    ]
    with pytest.raises(JComposerError, match="store cannot move aside"):
        jcomposer.train(job, restart=True)


@pytest.mark.long
def test_the_marker_is_written_last_and_the_disk_holds_one_part_at_a_time(job, monkeypatch):
    on_disk, write = [], writer.write_arrays
    monkeypatch.setattr(pieces, "_SMALLEST_PART", 200)
    monkeypatch.setattr(
        writer,
        "write_arrays",
        lambda folder, arrays: (write(folder, arrays), on_disk.append(len(list(folder.parent.iterdir())))),
    )
    result = jcomposer.train(job, save_interval="1dur", save_filename="last.tar.xz")
    assert len(on_disk) > 1 == max(on_disk)
    assert "/10/manifest.json" in [r for r in s3_server().requests if r.startswith("PUT") and "/10/" in r][-1]
    assert_same_bits(open_checkpoint(folder_of(job) / "last.tar.xz").weights(), result.state.params)


@pytest.mark.long
def test_damage_is_skipped_but_a_store_that_refuses_is_no_damage(job):
    finished = jcomposer.train(job, keep_last=2)
    s3_server().fault = lambda request: request.startswith("GET") and "/10/state" in request and (403, "AccessDenied")
    with pytest.raises(JComposerError, match="Could not"):
        jcomposer.train(job)
    s3_server().fault = None
    assert saved_steps(folder_of(job)) == [5, 10]
    (folder_of(job) / "10" / open_checkpoint(folder_of(job)).manifest.contents / "00-0/_METADATA").write(b"{}")
    with pytest.warns(JComposerWarning, match="10 is damaged"):
        assert_same_bits(jcomposer.train(job).state, finished.state)
    open_checkpoint(folder_of(job) / "10").verify()


def test_write_access_is_checked_before_anything_compiles(job):
    s3_server().fault = lambda request: request.startswith("PUT") and (403, "AccessDenied")
    with counting_compiles() as compiles, pytest.raises(JComposerError, match="save_folder: cannot write there"):
        jcomposer.Trainer(job)
    assert not compiles


@pytest.mark.long
@pytest.mark.parametrize(
    ("stalls", "message"), [(False, "step 7. Saved a checkpoint"), (True, "The last saved step is 5")]
)
def test_on_sigterm_the_upload_finishes_or_the_run_names_the_last_committed_step(job, capsys, stalls, message):
    class Preempt(jcomposer.Callback):
        def batch_end(self, run):
            if run.step == 7:
                signal.raise_signal(signal.SIGTERM)

    jcomposer.train(job, callbacks=[StopAt(5)])
    released = threading.Event()
    s3_server().fault = lambda request: stalls and "/7/state" in request and released.wait(60) and (403, "AccessDenied")
    try:
        with pytest.raises(Terminated, match="143"):
            jcomposer.train(job, callbacks=[Preempt()], save_grace_period="1s" if stalls else "2m")
    finally:
        released.set()
        for thread in threading.enumerate():
            thread.join() if thread.name == "checkpoint" else None
    assert message in capsys.readouterr().err.partition("Stopped by SIGTERM")[2].partition("\n")[0]
    assert saved_steps(folder_of(job)) == [5 if stalls else 7]
