"""What a run needs of its peers, its disk and XLA."""

import errno
import os
from pathlib import Path

import jax
import pytest

import jcomposer
from jcomposer import JComposerError
from tests.parallel.test_processes import on_one_host, start_two
from tests.support import finish, tiny


@pytest.mark.long
def test_no_process_leaves_before_the_first_one_s_loggers_have_ended():
    script = """
import pathlib, time, jcomposer.trainer.session
from tests.support import tiny
class Slow(jcomposer.Logger):
    def end(self, outcome):
        time.sleep(5)
        pathlib.Path("uploaded").touch()
jcomposer.parallel.initialize()
jcomposer.trainer.session._MOST_BYTES_GATHERED = 0
jcomposer.train(tiny(max_duration="1ba", parallelism={}, loggers=[Slow()]))
assert pathlib.Path("uploaded").exists()
"""
    for process in start_two(on_one_host, "-c", script):
        finish(process)


def test_a_disk_that_renames_no_folder_is_refused_before_the_first_step(monkeypatch):
    def as_under_gcsfuse(source, target, rename=os.rename):
        if Path(source).is_dir() and any(Path(source).iterdir()):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        rename(source, target)

    monkeypatch.setattr(os, "rename", as_under_gcsfuse)
    trainer = jcomposer.Trainer(tiny(save_interval="1ep", save_folder="bucket"))
    with pytest.raises(JComposerError, match="save_folder.*cannot rename a folder.*gs://"):
        trainer.fit()
    assert trainer.state.step == 0
    assert not list(Path().glob("bucket/.*"))


def test_a_full_pool_for_offloading_is_named():
    class Offloads(jcomposer.Callback):
        def batch_start(self, run):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of host memory while trying to allocate 2GiB.")

    with pytest.raises(JComposerError, match="host's memory near step 0.*raise XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"):
        jcomposer.train(tiny(microbatches=1, callbacks=[Offloads()]))
